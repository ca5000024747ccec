"""What a deployment loses against the model that was imported, measured on the user's data."""

from vaikit.evaluate.evaluation import approximation_sqnr, evaluate

__all__ = ["approximation_sqnr", "evaluate"]
