"""What a deployment loses against the model that was imported, measured on the user's data."""

from vaikit.evaluate.evaluation import Subject, approximation_sqnr, evaluate, judge, task_layout
from vaikit.evaluate.layouts import TASKS, describe_task

__all__ = ["TASKS", "Subject", "approximation_sqnr", "describe_task", "evaluate", "judge", "task_layout"]
