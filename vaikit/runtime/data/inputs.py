"""Turns the user's files and arrays into the batch that a deployment runs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from ..manifest import Arrays, Json
from ..messages import printable
from .arrays import read_arrays
from .folders import kind_of
from .ports import as_batch, columns_of, stacks_samples
from .reader import SampleReader


def read_inputs(manifest: Json, paths: Sequence[str | os.PathLike[str]]) -> Arrays:
    """Reads files and folders as calibration reads them. A single array file is taken whole, as one batch."""
    if len(paths) == 1 and not os.path.isdir(paths[0]) and kind_of(Path(paths[0])) in ("array", None):
        return read_arrays(paths[0])
    ports = manifest["variants"][-1]["inputs"]
    reader = SampleReader(ports, manifest["preprocessing"])
    samples = [sample.arrays for path in paths for sample in reader.read(path)]
    for text in reader.warnings:
        warnings.warn(text, stacklevel=2)
    if len({tuple(array.shape for array in sample.values()) for sample in samples}) > 1:
        raise DataError("The samples differ in size, and the model fixes none. Run them one at a time.")
    joins = {port["name"]: np.stack if stacks_samples(port) else np.concatenate for port in ports}
    return {name: join([sample[name] for sample in samples]) for name, join in joins.items()}


def arrays_by_name(manifest: Json, inputs: Any) -> Arrays:
    """Gives each input its array, in the model's type. `inputs` is a mapping, a list in order, or the only array."""
    ports = manifest["variants"][0]["inputs"]
    if not isinstance(inputs, Mapping):
        is_list = isinstance(inputs, (list, tuple)) and len(inputs) == len(ports)
        if is_list and len(ports) == 1:  # It is a list of one batch, or else a batch of one sample.
            is_list = len(getattr(inputs[0], "shape", ())) == len(ports[0]["shape"] or ()) > 0
        inputs = {port["name"]: part for port, part in zip(ports, inputs)} if is_list else {"arr_0": inputs}
    return {port["name"]: as_batch(port, column) for port, column in zip(ports, columns_of(inputs, ports)[0])}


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
