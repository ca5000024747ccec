"""Helps to word what the runtime tells its user."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from typing import Any

from .errors import DeploymentError


class DeploymentWarning(UserWarning):
    """The deployment runs, but its files or its board are not those that it was compiled with."""


class RangeWarning(UserWarning):
    """An input lies far from the range that the model was calibrated on."""


def require(module: str, purpose: str, remedy: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DeploymentError(f"{purpose} needs {module}, which cannot be imported ({error}). {remedy}") from error


def printable(text: object) -> str:
    """Spells out the control characters in text from a model, so that a terminal shows them as text."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in str(text))


def shape_text(shape: Iterable[int | None]) -> str:
    return "(" + ", ".join("?" if size is None else str(size) for size in shape) + ")"
