"""What speed.py times. Each measurement is `python -m timed`, in a process of its own."""
