"""What study.py trains: the plans, and a script for each peer."""
