"""Runs a deployment on the files that a command line names, and says which row of the outputs is which file."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from .data.arrays import write_arrays
from .data.folders import kind_of
from .data.inputs import is_one_batch, read_inputs, read_samples, shapes_of, stacked
from .data.reader import Sample
from .errors import DataError
from .files import refuse_overwriting
from .frames.drawing import draw
from .frames.predictor import task_of
from .frames.results import Thresholds, one_sample, result_of
from .manifest import Arrays, Json
from .messages import printable, shape_text
from .runner import Runner

_BATCH = 16


def describe_outputs(outputs: Arrays) -> list[str]:
    lines = []
    for name, array in outputs.items():
        line = f"{printable(name)}: {array.dtype} {shape_text(array.shape)}"
        if array.ndim == 2 and array.dtype.kind == "f" and array.shape[1] > 1:
            line += f", largest at {array.argmax(1)[:16].tolist()}" + (" ..." if len(array) > 16 else "")
        lines.append(line)
    return lines


def run_files(
    runner: Runner,
    paths: Sequence[str | os.PathLike[str]],
    *,
    output: str | os.PathLike[str] | None = None,
    drawings: str | os.PathLike[str] | None = None,
    score: float = Thresholds.score,
    pad: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> list[str]:
    """Writes the outputs to `output` and pictures of the results into `drawings`. Returns the lines to print."""
    refuse_overwriting(output, *paths)
    manifest, thresholds = runner.manifest, Thresholds(score)
    task = task_of(manifest) if drawings else manifest.get("task")
    pieces, lines = [], list[str]()
    if is_one_batch(paths) and not drawings:
        pieces.append(runner.run(read_inputs(manifest, paths), pad=pad, progress=progress))
    else:
        sketchbook = _Sketchbook(Path(drawings), paths) if drawings else None
        for samples in _batches(manifest, read_samples(manifest, paths)):
            refuse_overwriting(output, *{sample.file for sample in samples})  # It may lie in a folder of inputs.
            outputs = runner.run(stacked(manifest, samples), pad=pad)
            for index, sample in enumerate(samples):
                lines.append(f"row {len(lines)}: {printable(sample.file)}")
                if task and sample.fit and sample.file:
                    result = result_of(task, one_sample(outputs, index, len(samples)), sample.fit, thresholds)
                    lines[-1] += f": {result}"
                    if sketchbook:
                        draw(sample.file, result, sketchbook.target(sample.file))
                elif sketchbook:
                    raise DataError(f"{sample.file} is no picture, so nothing can be drawn on it. Leave out --draw.")
            if output or not (task and samples[0].fit):  # A detector's raw outputs are megabytes a picture.
                pieces.append(outputs)
            if progress:
                progress(len(lines), len(lines) + 1)
    outputs = {port["name"]: _joined(port, pieces) for port in manifest["variants"][-1]["outputs"] if pieces}
    if output:
        write_arrays(output, outputs)
    return lines + describe_outputs(outputs)


def _batches(manifest: Json, samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    """Groups samples of one shape. A model that may mix a batch's samples gets each picture or clip alone."""
    variant = manifest["variants"][-1]
    compiled = (variant["inputs"][0]["shape"] or [1])[0] or 1
    is_free = manifest["independent_samples"] and all(port["batched"] for port in variant["outputs"])
    size = None if variant["states"] or not is_free else _BATCH * compiled

    def key(numbered: tuple[int, Sample]) -> object:
        number, sample = numbered
        if is_free or compiled > 1:
            return shapes_of(sample)
        # An array file's own batch stays whole, to be refused if it cannot be run so.
        return sample.file if sample.file and kind_of(sample.file) == "array" else number

    for _, group in itertools.groupby(enumerate(samples), key):
        alike = (sample for _, sample in group)
        while batch := list(itertools.islice(alike, size)):
            yield batch


def _joined(port: Json, pieces: list[Arrays]) -> np.ndarray:
    """An output with no batch axis gets one, so that its rows are still the files."""
    arrays = [piece[port["name"]] for piece in pieces]
    if len(arrays) == 1:
        return arrays[0]
    arrays = [array if port["batched"] or array.shape[:1] == (1,) else array[np.newaxis] for array in arrays]
    if len({array.shape[1:] for array in arrays}) > 1:
        raise DataError(f"Output {port['name']!r} has another shape for each sample. Run the files one at a time.")
    return np.concatenate(arrays)


class _Sketchbook:
    """A Sketchbook names the drawings, so that none replaces another or one of the user's pictures."""

    def __init__(self, folder: Path, inputs: Sequence[str | os.PathLike[str]]) -> None:
        if any(Path(path).resolve() in (folder.resolve(), *folder.resolve().parents) for path in inputs):
            raise DataError(f"The drawings in {folder} would be read as inputs next time. Give --draw another folder.")
        self._folder, self._taken = folder, {Path(path).resolve() for path in inputs}

    def target(self, picture: Path) -> Path:
        names = (f"{picture.stem}.drawn{count or ''}.png" for count in itertools.count())
        target = next(path for name in names if (path := self._folder / name).resolve() not in self._taken)
        self._taken.add(target.resolve())
        return target
