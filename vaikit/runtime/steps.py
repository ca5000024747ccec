"""This module runs the steps of a manifest in order, each on its own device."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .control import control_step
from .cpu import numpy_step, onnx_step, python_step
from .dpu import Dpu, dpu_step
from .errors import DeploymentError, VaikitError
from .int8 import StepFunction, Values
from .manifest import Json, nested_steps


class StepRunner:
    """A StepRunner loads each step at its first use. Several threads may use it at once."""

    def __init__(self, folder: Path, manifest: Json, dpu: Dpu | None) -> None:
        self.folder, self.manifest, self._dpu = folder, manifest, dpu
        self._functions: dict[str, StepFunction] = {}
        self._preparing = threading.Lock()
        self._seconds: dict[str, list[float]] | None = None

    @property
    def cores(self) -> int:
        return self._dpu.cores if self._dpu else 1

    def all_steps(self) -> list[Json]:
        return [step for variant in self.manifest["variants"] for step in nested_steps(variant["steps"])]

    def dpu_steps(self) -> list[Json]:
        return [step for step in self.all_steps() if step["kind"] == "dpu"]

    def prepare(self) -> None:
        """Loads every CPU subgraph now, and not at its first use."""
        for step in self.all_steps():
            try:
                self._prepared(step)
            except Exception as error:
                _blame(step, error)

    def call(self, step: Json, values: Values) -> Values:
        """Runs one step on the `values` that it names, and returns its outputs."""
        try:
            function, start = self._functions.get(step["name"]) or self._prepared(step), time.perf_counter()
            results = function({name: values[name] for name in step["inputs"]})
        except Exception as error:
            _blame(step, error)
        if self._seconds is not None:
            self._seconds.setdefault(step["name"], []).append(time.perf_counter() - start)
        return results

    def execute(self, steps: Sequence[Json], values: Values, keep: Sequence[str]) -> Values:
        """Runs `steps` in order, starting from `values`, and returns the values named in `keep`."""
        values = dict(values)
        last_reader = {name: step for step in steps for name in step["inputs"] if name not in keep}
        for step in steps:
            values.update(self.call(step, values))
            # Memory that is freed now is used again while it is still in the cache.
            for name in step["inputs"]:
                if last_reader.get(name) is step:
                    values.pop(name, None)
        return {name: values[name] for name in keep}

    def _prepared(self, step: Json) -> StepFunction:
        with self._preparing:
            if step["name"] not in self._functions:
                self._functions[step["name"]] = self._load(step)
            return self._functions[step["name"]]

    def _load(self, step: Json) -> StepFunction:
        if step["kind"] == "dpu" and self._dpu:
            return dpu_step(step, self._dpu, self.manifest["xmodel"])
        if step["kind"] == "python":
            return python_step(step, self.folder)
        if step["kind"] in ("loop", "branch"):
            return control_step(step, self.folder, self.execute)
        return numpy_step(step) if step["numpy"] else onnx_step(step, self.folder)


def _blame(step: Json, error: Exception) -> NoReturn:
    """onnxruntime's errors share no base class, and a user's code may raise any."""
    if isinstance(error, VaikitError):
        raise error
    raise DeploymentError(f"Subgraph {step['name']} failed: {type(error).__name__}: {error}") from error
