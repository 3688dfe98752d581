"""Decides every setting of a job, in one place."""
