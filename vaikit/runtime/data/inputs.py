"""Turns the user's files and arrays into the batch that a deployment runs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from ..manifest import Arrays, Json
from ..messages import printable
from .arrays import read_arrays
from .folders import Folder, kind_of
from .ports import any_size, as_batch, columns_of
from .reader import Sample, SampleReader


class DataWarning(UserWarning):
    """Some of the data was passed over, or changed to fit the model."""


def is_one_batch(paths: Sequence[str | os.PathLike[str]]) -> bool:
    """A single array file is taken whole, with its own batch and sizes."""
    return len(paths) == 1 and not os.path.isdir(paths[0]) and kind_of(Path(paths[0])) in ("array", None)


def read_inputs(manifest: Json, paths: Sequence[str | os.PathLike[str]]) -> Arrays:
    """Reads files and folders as calibration reads them, into one batch."""
    if is_one_batch(paths):
        return read_arrays(paths[0])
    samples = list(read_samples(manifest, paths))
    if len(set(map(shapes_of, samples))) > 1:
        raise DataError("The samples differ in size, and the model fixes none. Run them one at a time.")
    return stacked(manifest, samples)


def read_samples(manifest: Json, paths: Sequence[str | os.PathLike[str]]) -> Iterator[Sample]:
    """Yields the samples in files and folders, and warns of whatever was passed over or changed."""
    ports, first = manifest["variants"][-1]["inputs"], Path(paths[0])
    kind = Folder(first).kind if first.is_dir() else kind_of(first)
    if kind == "array":  # The choice of a variant, and whether to pad, are left to `run`.
        ports = [any_size(port) for port in ports]
    elif kind == "image":  # Pictures fill axis 0 even where the model does not treat it as a batch.
        ports = [{**port, "batched": port["batched"] or len(port["shape"] or ()) == 4} for port in ports]
    reader = SampleReader(ports, manifest["preprocessing"], manifest.get("sample_rate"))
    for path in paths:
        yield from reader.read(path)
    for text in (*reader.warnings, *(reader.remarks if kind == "sound" else ()), *map(unknown_rate, reader.rates)):
        warnings.warn(text, DataWarning, stacklevel=2)


def unknown_rate(rate: int) -> str:
    return (
        f"The deployment records no sample rate, so the sound was taken at its own {rate} Hz. "
        "Compile with --sample-rate to have it checked and resampled."
    )


def shapes_of(sample: Sample) -> tuple[tuple[int, ...], ...]:
    return tuple(array.shape for array in sample.arrays.values())


def stacked(manifest: Json, samples: Sequence[Sample]) -> Arrays:
    """Joins samples of one shape into a batch. An input with no axis for them takes the first."""
    batch = {}
    for port in manifest["variants"][-1]["inputs"]:
        arrays = [sample.arrays[port["name"]] for sample in samples]
        has_axis = arrays[0].ndim < len(port["shape"] or ())
        if not has_axis and any(not np.array_equal(array, arrays[0]) for array in arrays):
            raise DataError(f"Input {port['name']!r} has no batch axis. Run the samples one at a time.")
        batch[port["name"]] = np.stack(arrays) if has_axis else arrays[0]
    return batch


def arrays_by_name(manifest: Json, inputs: Any) -> Arrays:
    """Gives each input its array, in the model's type. `inputs` is a mapping, a list in order, or the only array."""
    ports = manifest["variants"][0]["inputs"]
    if not isinstance(inputs, Mapping):
        is_list = isinstance(inputs, (list, tuple)) and len(inputs) == len(ports)
        if is_list and len(ports) == 1:  # It is a list of one batch, or else a batch of one sample.
            is_list = len(getattr(inputs[0], "shape", ())) == len(ports[0]["shape"] or ()) > 0
        inputs = {port["name"]: part for port, part in zip(ports, inputs)} if is_list else {"arr_0": inputs}
    in_variants = zip(*(variant["inputs"] for variant in manifest["variants"]))
    return {each[0]["name"]: as_batch(each, column) for each, column in zip(in_variants, columns_of(inputs, ports)[0])}


def range_warning(name: str, calibrated: Sequence[float], seen: Sequence[float]) -> str | None:
    """Words a warning if an input has another range than the calibration data had."""
    (low, high), (seen_low, seen_high) = calibrated, seen
    span = high - low
    outside = seen_low < low - span / 4 or seen_high > high + span / 4
    if not (outside or 0 < max(abs(seen_low), abs(seen_high)) < span / 100):
        return None
    return (
        f"Input '{printable(name)}' has values in {seen_low:.4g}..{seen_high:.4g}, but the model was calibrated on "
        f"{low:.4g}..{high:.4g}, so the outputs may be wrong. Preprocess both alike, or calibrate on data like this."
    )
