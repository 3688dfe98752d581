"""Decides every setting of a job. Start at `resolve`; `prepare` reads what it needs."""

from .draft import Request, Resolved
from .prepare import Plan, planned_input, prepare_evaluation, prepare_program, prepare_training
from .resolve import Machine, Purpose, resolve
from .schedule import describe_schedule
from .summary import Summary

__all__ = [
    "Machine",
    "Plan",
    "Purpose",
    "Request",
    "Resolved",
    "Summary",
    "describe_schedule",
    "planned_input",
    "prepare_evaluation",
    "prepare_program",
    "prepare_training",
    "resolve",
]
