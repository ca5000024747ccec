"""Runs a deployment: its steps in order, for each piece of a batch."""

from __future__ import annotations

import functools
import os
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from .batches import choose_variant, graph_inputs, join, split
from .board import Vart
from .data.arrays import read_arrays
from .data.inputs import arrays_by_name, range_warning, read_inputs
from .dpu import Dpu, check_tensors
from .errors import DataError, DeploymentError
from .frames.predictor import Predictor
from .frames.results import Result, Thresholds
from .int8 import real
from .integrity import check_files
from .manifest import SELFTEST, Arrays, Json, read_manifest, selftest_key
from .messages import DeploymentWarning, RangeWarning
from .steps import StepRunner


class Runner(StepRunner):
    """A Runner holds a deployment that is ready to run. It is handed the executor of the DPU subgraphs."""

    def __init__(self, folder: Path, manifest: Json, dpu: Dpu | None) -> None:
        super().__init__(folder, manifest, dpu)
        self._states: list[Arrays] = []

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

    def predict(self, frame: Any, *, opencv: bool = False, **thresholds: Any) -> Result:
        """Gives the task's result for a frame: uint8 of height x width x RGB, a Pillow image or a picture's path.

        A detector takes the thresholds `score`, `iou` and `max_detections`. `opencv` resizes faster than Pillow does.
        """
        return self._predictor.predict(self, frame, Thresholds(**thresholds), opencv)

    def stream(self, frames: Iterable[Any], *, opencv: bool = False, **thresholds: Any) -> Iterator[Result]:
        """Yields what `predict` gives for each frame, in order, while the CPU and the DPU work at the same time."""
        return self._predictor.stream(self, frames, Thresholds(**thresholds), opencv)

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.folder, self.manifest, self._dpu is not None)

    def prepare(self) -> None:
        super().prepare()
        if self.manifest.get("shortcuts"):
            self._predictor  # noqa: B018  (It reads its tables now.)

    def read_inputs(self, paths: Sequence[str | os.PathLike[str]]) -> Any:
        """Reads the inputs in one .npz or .npy file, or in images or folders of them, prepared as for calibration."""
        return read_inputs(self.manifest, paths)

    def selftest(self) -> dict[str, int]:
        """Counts the output bytes of each DPU subgraph that differ from the stored ones, on every core."""
        if self._dpu is None:
            return {}
        stored, wrong = read_arrays(self.folder / SELFTEST), {}
        for step in self.dpu_steps():
            inputs, expected = (_selftest_arrays(stored, step, side) for side in ("tensors_in", "tensors_out"))
            check_tensors(step, self._dpu, self.manifest["xmodel"])
            results = self._dpu.run(step["subgraph"], {name: x.repeat(self.cores, 0) for name, x in inputs.items()})
            wrong[step["name"]] = sum(
                int((results[name].reshape(self.cores, -1) != want.ravel()).sum()) for name, want in expected.items()
            )
        return wrong

    def profile(self, inputs: Any, repeats: int, *, pad: bool = False) -> dict[str, float]:
        """Returns the median seconds that each subgraph takes each time that it runs."""
        self.run(inputs, pad=pad)
        self._seconds = {}
        try:
            for _ in range(repeats):
                self.run(inputs, pad=pad)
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
        keep = [port["name"] for port in variant["outputs"]] + [state["output"] for state in variant["states"]]
        return {name: real(value) for name, value in self.execute(variant["steps"], feeds, keep).items()}


def _selftest_arrays(stored: Arrays, step: Json, side: str) -> Arrays:
    """Returns the stored inputs or outputs of a DPU step, under their names in the xmodel."""
    try:
        return {each["name"]: stored[selftest_key(step["name"], side, index)] for index, each in enumerate(step[side])}
    except KeyError as error:
        raise DeploymentError(f"{SELFTEST} lacks {error}, which the manifest names. Compile again.") from None


def open_deployment(folder: Path, manifest: Json, executor: Callable[[Path], Dpu]) -> Runner:
    """Checks a deployment's files, and opens it on the Dpu that `executor` makes from the xmodel."""
    is_replaced = check_files(folder, manifest)
    runner = Runner(folder, manifest, executor(folder / manifest["xmodel"]) if manifest["xmodel"] else None)
    # An xmodel that was rebuilt for another DPU gives the same bytes. One of other weights does not.
    if is_replaced and any(runner.selftest().values()):
        warnings.warn(
            f"{folder / manifest['xmodel']} was replaced, and fails the self-test: it holds another network. "
            "Copy the whole folder that it came with.",
            DeploymentWarning,
            stacklevel=3,
        )
    return runner


def load(folder: str | os.PathLike[str]) -> Runner:
    """Opens the deployment in `folder` on the board's DPU."""
    folder = Path(folder).resolve()
    manifest = read_manifest(folder)
    return open_deployment(folder, manifest, lambda xmodel: Vart(xmodel, manifest["target"]["cores"]))
