"""Runs a deployment: its steps in order, for each piece of a batch."""

from __future__ import annotations

import contextlib
import os
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from .batches import choose_variant, graph_inputs, join, split
from .board import Vart
from .cpu import numpy_step, onnx_step, python_step
from .data.arrays import read_arrays
from .data.inputs import arrays_by_name, range_warning, read_inputs
from .dpu import Dpu, check_tensors, dpu_step
from .errors import DataError, DeploymentError, VaikitError
from .manifest import SELFTEST, Arrays, Json, read_manifest, selftest_key
from .messages import RangeWarning


class Runner:
    """A Runner holds a deployment that is ready to run. It is handed the executor of the DPU subgraphs."""

    def __init__(self, folder: Path, manifest: Json, dpu: Dpu | None) -> None:
        self.folder, self.manifest, self._dpu = folder, manifest, dpu
        self._steps: dict[str, Callable[[Arrays], Arrays]] = {}
        self._preparing = threading.Lock()
        self._states: list[Arrays] = []
        self._seconds: dict[str, list[float]] | None = None
        if dpu:
            for step in self.dpu_steps():
                check_tensors(step, dpu, manifest["xmodel"])

    @property
    def cores(self) -> int:
        return self._dpu.cores if self._dpu else 1

    def prepare(self) -> None:
        """Load every subgraph now, and not at its first use."""
        for variant in self.manifest["variants"]:
            for step in variant["steps"]:
                with _blaming(step):
                    self._prepared(step)

    def reset(self) -> None:
        """Forget the state that recurrent layers carry from one call to the next."""
        self._states = []

    def run(self, inputs: Any, *, pad: bool = False, progress: Callable[[int, int], None] | None = None) -> Arrays:
        """Run a batch of any size: arrays by input name, in a list, or just the one. Outputs are in the model's order.

        With `pad`, an input shorter than a compiled length gets zeros at its end. `progress` is told the calls done
        and the calls in all.
        """
        arrays = arrays_by_name(self.manifest, inputs)
        variant = choose_variant(self.manifest, arrays, pad or self.manifest["pad"])
        self._warn_of_ranges(arrays)
        pieces, samples = split(self.manifest, variant, graph_inputs(variant, arrays))
        self._add_states(variant, pieces)
        results = []
        with ThreadPoolExecutor(self.cores + 1) as threads:  # One more, for the CPU's share.
            mapping: Any = threads.map if len(pieces) > 1 and self.cores > 1 else map
            for result in mapping(lambda piece: self._execute(variant, piece), pieces):
                results.append(result)
                if progress:
                    progress(len(results), len(pieces))
        if variant["states"]:
            self._states = [{each["input"]: result[each["output"]] for each in variant["states"]} for result in results]
        return {port["name"]: join(port, results, samples) for port in variant["outputs"]}

    def read_inputs(self, paths: Sequence[str | os.PathLike[str]]) -> Any:
        """Reads the inputs in one .npz or .npy file, or in images or folders of them, prepared as for calibration."""
        return read_inputs(self.manifest, paths)

    def selftest(self) -> dict[str, int]:
        """Counts the output bytes of each DPU subgraph that differ from the stored ones, on every core."""
        if self._dpu is None:
            return {}
        stored, wrong = read_arrays(self.folder / SELFTEST), {}
        for step in self.dpu_steps():
            try:
                inputs, expected = (
                    {
                        tensor["name"]: stored[selftest_key(step["name"], side, index)]
                        for index, tensor in enumerate(step[side])
                    }
                    for side in ("tensors_in", "tensors_out")
                )
            except KeyError as error:
                raise DeploymentError(f"{SELFTEST} lacks {error}, which the manifest names. Compile again.") from None
            results = self._dpu.run(step["subgraph"], {name: x.repeat(self.cores, 0) for name, x in inputs.items()})
            wrong[step["name"]] = sum(
                int((results[name].reshape(self.cores, -1) != want.ravel()).sum()) for name, want in expected.items()
            )
        return wrong

    def dpu_steps(self) -> list[Json]:
        return [step for variant in self.manifest["variants"] for step in variant["steps"] if step["kind"] == "dpu"]

    def profile(self, inputs: Any, repeats: int) -> dict[str, float]:
        """Returns the median seconds that each subgraph takes for one call of the model."""
        self.run(inputs)
        self._seconds = {}
        try:
            for _ in range(repeats):
                self.run(inputs)
            return {name: statistics.median(times) for name, times in self._seconds.items()}
        finally:
            self._seconds = None
            self.reset()

    def example_inputs(self) -> Arrays:
        """Makes seeded noise in the calibrated range, and zeros for inputs that are not real numbers."""
        random, arrays = np.random.RandomState(0), {}
        for port in self.manifest["variants"][-1]["inputs"]:
            if port["shape"] is None or None in port["shape"]:
                raise DataError(f"Input '{port['name']}' has no fixed shape to make up data for. Give an input file.")
            is_float = np.dtype(port["dtype"]).kind in "fc"
            low, high = self.manifest["ranges"].get(port["name"], (0, 1)) if is_float else (0, 0)
            arrays[port["name"]] = np.asarray(random.uniform(low, high, port["shape"])).astype(port["dtype"])
        return arrays

    def _warn_of_ranges(self, arrays: Arrays) -> None:
        for name, calibrated in self.manifest["ranges"].items():
            array = arrays[name]
            if array.size and (text := range_warning(name, calibrated, (float(array.min()), float(array.max())))):
                warnings.warn(text, RangeWarning, stacklevel=3)

    def _add_states(self, variant: Json, pieces: list[Arrays]) -> None:
        if self._states and len(self._states) != len(pieces):
            raise DataError("The batch size changed, but each sample has a state from the last call. Call reset().")
        zeros = {each["input"]: np.zeros(each["shape"], each["dtype"]) for each in variant["states"]}
        for index, piece in enumerate(pieces):
            piece.update(self._states[index] if self._states else zeros)

    def _execute(self, variant: Json, feeds: Arrays) -> Arrays:
        """Makes one call of the model at its compiled batch size."""
        values = dict(feeds)
        for step in variant["steps"]:
            with _blaming(step):
                run, start = self._prepared(step), time.perf_counter()
                values.update(run({name: values[name] for name in step["inputs"]}))
            if self._seconds is not None:
                self._seconds.setdefault(step["name"], []).append(time.perf_counter() - start)
        kept = [port["name"] for port in variant["outputs"]] + [state["output"] for state in variant["states"]]
        return {name: values[name] for name in kept}

    def _prepared(self, step: Json) -> Callable[[Arrays], Arrays]:
        with self._preparing:
            if step["name"] not in self._steps:
                if step["kind"] == "dpu" and self._dpu:
                    run = dpu_step(step, self._dpu)
                elif step["kind"] == "python":
                    run = python_step(step, self.folder)
                else:
                    run = numpy_step(step) if step["numpy"] else onnx_step(step, self.folder)
                self._steps[step["name"]] = run
            return self._steps[step["name"]]


@contextlib.contextmanager
def _blaming(step: Json) -> Iterator[None]:
    try:
        yield
    except VaikitError:
        raise
    except Exception as error:  # onnxruntime's errors share no base class, and a user's code may raise any.
        raise DeploymentError(f"Subgraph {step['name']} failed: {type(error).__name__}: {error}") from error


def load(folder: str | os.PathLike[str]) -> Runner:
    """Opens the deployment in `folder` on the board's DPU."""
    folder = Path(folder).resolve()
    manifest = read_manifest(folder)
    dpu = Vart(folder / manifest["xmodel"], manifest["target"]["cores"]) if manifest["xmodel"] else None
    return Runner(folder, manifest, dpu)
