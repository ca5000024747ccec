"""Loads and calls the Python functions that `--bind` names, for the runtime and for the compiler alike."""

from __future__ import annotations

import hashlib
import os
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .errors import DeploymentError


def run_source(source: str | bytes, filename: str) -> dict[str, Any]:
    """Runs the text of a Python file as a module, and returns the names that it defines."""
    # The module is registered because dataclasses look theirs up. Two deployments may each have a python_0.py.
    module = types.ModuleType(f"vaikit_binding_{hashlib.sha256(os.fsencode(filename)).hexdigest()[:12]}")
    module.__file__ = filename
    sys.modules[module.__name__] = module
    exec(compile(source, filename, "exec"), vars(module))
    return vars(module)


def call_function(
    function: Callable[..., Any], arrays: Iterable[np.ndarray], dtypes: Sequence[Any]
) -> list[np.ndarray]:
    """Calls a bound function on copies, which it may change, and returns one array for each of `dtypes`."""
    results = function(*(np.array(array) for array in arrays))
    if not isinstance(results, tuple) and not (isinstance(results, list) and len(results) == len(dtypes)):
        results = (results,)
    if len(results) != len(dtypes):
        raise DeploymentError(f"{function.__name__} returned {len(results)} arrays instead of {len(dtypes)}.")
    return [np.asarray(result, dtypes[index]) for index, result in enumerate(results)]
