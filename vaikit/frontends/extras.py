"""Some readers need a framework that only an extra of vaikit installs."""

import contextlib
import importlib
import logging
import warnings
from collections.abc import Iterator
from types import ModuleType

from vaikit.errors import ModelError


def import_extra(package: str, extra: str, purpose: str) -> ModuleType:
    """Imports the package. If it is missing, `purpose` starts the message."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ModelError(
            f"{purpose} needs {package}, which cannot be imported ({error}). "
            f'Install it from vaikit\'s folder with: pip install ".[{extra}]"'
        ) from error


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Inside, Python's log and warnings are off. The frameworks fill both with what the user can do nothing about."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
