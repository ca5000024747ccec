"""Runs a deployment on frames, one at a time or as a stream."""

from __future__ import annotations

import collections
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from ..data.arrays import read_arrays
from ..data.images import LETTERBOX_GREY, FrameFit, ImageInput, letterbox
from ..data.inputs import range_warning
from ..data.pictures import MODES, pixels_of
from ..data.ports import sample_shape, stacks_samples
from ..errors import DataError, DeploymentError
from ..int8 import Fixed, Values
from ..manifest import Arrays, Json
from ..messages import RangeWarning
from .decoder import SparseDecoder
from .entry import EntryTable
from .results import Result, Thresholds, result_of, select

PARTS = ("boxes", "scores", "objectness", "classes")


class FrameRunner(Protocol):
    """This is what a Predictor needs of a Runner."""

    @property
    def cores(self) -> int: ...

    def run(self, inputs: Any) -> Arrays: ...

    def execute(self, steps: Sequence[Json], values: Values, keep: Sequence[str]) -> Values: ...


def task_of(manifest: Json) -> Json:
    if not manifest.get("task"):
        raise DeploymentError(
            "The deployment has no task, so its outputs cannot be read as results. "
            "Compile with --task classify, detect or segment."
        )
    return manifest["task"]


class Predictor:
    """A Predictor takes frames to results, by the shortcuts that the compiler found around the CPU's steps.

    Without them, or without a DPU, it goes through the runner's `run`. It keeps no reference to the runner, which keeps
    one to it, so that a runner that is dropped gives back the DPU's memory at once.
    """

    def __init__(self, folder: Path, manifest: Json, has_dpu: bool) -> None:
        self._task, self._variant = task_of(manifest), manifest["variants"][-1]
        self._port = port = self._variant["inputs"][0]
        self._image = ImageInput(manifest["preprocessing"], sample_shape(port) or (), port["dtype"])
        self._shortcuts = shortcuts = manifest.get("shortcuts") if has_dpu else None
        self._entry, self._decoder, self._warning = None, None, None
        if not shortcuts:
            return
        tables = read_arrays(folder / shortcuts["file"])
        if shortcuts["entry"]:
            self._entry = shortcuts["entry"]
            self._table = EntryTable(tables[self._entry["table"]], self._entry["channels"])
        if shortcuts["decoder"]:
            self._decoder = SparseDecoder(shortcuts["decoder"], tables)
        outputs = [self._task[key]["output"] for key in PARTS if self._task[key]]
        self._wanted = self._decoder.reads if self._decoder else outputs
        self._steps = needed_steps(self._variant["steps"], self._wanted, self._entry and self._entry["value"])
        # Frames can give only the table's values, so it is enough to compare those with the calibrated range.
        possible = float(self._image.levels.min()), float(self._image.levels.max())
        if calibrated := manifest["ranges"].get(port["name"]):
            self._warning = range_warning(port["name"], calibrated, possible)

    def predict(self, runner: FrameRunner, frame: Any, thresholds: Thresholds, opencv: bool) -> Result:
        return self._finish(runner, *self._start(frame, opencv), thresholds)

    def stream(
        self, runner: FrameRunner, frames: Iterable[Any], thresholds: Thresholds, opencv: bool
    ) -> Iterator[Result]:
        """Prepares frames on the caller's thread, while workers wait for the DPU and decode."""
        # With one worker more than cores, the DPU has its next frame while the last one is decoded.
        workers = 1 if self._variant["states"] else runner.cores + 1
        pending: collections.deque[Future[Result]] = collections.deque()
        with ThreadPoolExecutor(workers) as threads:

            def submit(frame: Any) -> Future[Result]:
                # `_start` copies the frame, so a camera may fill the same buffer again.
                return threads.submit(self._finish, runner, *self._start(frame, opencv), thresholds)

            for future in _futures(submit, frames):
                pending.append(future)
                while pending and (len(pending) > workers or pending[0].done()):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _start(self, frame: Any, opencv: bool) -> tuple[Values, FrameFit]:
        pixels = pixels_of(frame, self._image.channels)
        if self._warning:
            warnings.warn(self._warning, RangeWarning, stacklevel=4)
            self._warning = None
        if not self._entry:
            image, fit = self._image.prepare(pixels, opencv)
            image = image[np.newaxis] if stacks_samples(self._port) else image
            return {self._port["name"]: image.astype(self._port["graph_dtype"], copy=False)}, fit
        pixels, fit = self._image.fit(pixels, opencv)
        integers, inside = letterbox(fit, pixels.shape, self._table.levels[LETTERBOX_GREY])
        self._table.write(pixels, inside)
        return {self._entry["value"]: Fixed(integers.reshape(self._entry["shape"]), self._entry["position"])}, fit

    def _finish(self, runner: FrameRunner, feeds: Values, fit: FrameFit, thresholds: Thresholds) -> Result:
        if not self._shortcuts:
            return result_of(self._task, runner.run(feeds), fit, thresholds)
        values = runner.execute(self._steps, feeds, self._wanted)
        if not self._decoder:
            return result_of(self._task, values, fit, thresholds)
        numbers, boxes, scores = self._decoder.candidates(values, thresholds.score)
        return select(self._task, numbers, boxes, scores, fit, thresholds)


def _futures(submit: Callable[[Any], Future[Result]], frames: Iterable[Any]) -> Iterator[Future[Result]]:
    """Submits each frame. An error becomes the last future, so it is raised after the results of the earlier frames."""
    try:
        # The rows of one colour frame would pass for narrow grey frames, and the letters of a path for paths.
        is_one_frame = isinstance(frames, np.ndarray) and frames.ndim == 3 and frames.shape[2] in MODES
        if is_one_frame or isinstance(frames, (str, os.PathLike)):
            raise DataError("`stream` takes an iterable of frames. Give one frame, or a picture's path, to `predict`.")
        yield from map(submit, frames)
    except Exception as error:
        failed: Future[Result] = Future()
        failed.set_exception(error)
        yield failed


def needed_steps(steps: Sequence[Json], wanted: Iterable[str], given: str | None) -> list[Json]:
    """Returns the steps that lead to the `wanted` values, if the value `given` is at hand."""
    missing, needed = set(wanted), []
    for step in reversed(steps):
        if missing.intersection(step["outputs"]) - {given}:
            needed.append(step)
            missing.update(step["inputs"])
    return needed[::-1]
