"""Turns the user's files and arrays into a model's inputs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import DataError
from ..manifest import Arrays, Json
from ..messages import printable
from .arrays import read_arrays
from .images import is_image, load_image


def read_inputs(manifest: Json, paths: Sequence[str | os.PathLike[str]]) -> Any:
    """The inputs in one .npz or .npy file, or in images or folders of them, prepared as for calibration."""
    paths = [file for path in paths for file in (_images_in(path) if os.path.isdir(path) else [path])]
    if len(paths) == 1 and not is_image(paths[0]):
        return read_arrays(paths[0])
    ports, preprocessing = manifest["variants"][-1]["inputs"], manifest["preprocessing"]
    if len(ports) != 1 or ports[0]["shape"] is None or not all(map(is_image, paths)):
        raise DataError("Give one .npz file with an array for each input, or images to a model of one input.")
    if preprocessing is None:
        raise DataError("No image preprocessing was recorded. Compile with --preprocess, or give arrays.")
    shape = ports[0]["shape"][1:] if ports[0]["batched"] else ports[0]["shape"]
    images = [load_image(path, preprocessing, shape) for path in paths]
    if len({image.shape for image in images}) > 1:
        raise DataError("The images differ in size, and the model fixes none. Run them one at a time.")
    batch = np.stack(images) if ports[0]["batched"] else np.concatenate(images)
    return batch if np.dtype(ports[0]["dtype"]).kind == "f" else np.rint(batch)


def _images_in(folder: str | os.PathLike[str]) -> list[str | os.PathLike[str]]:
    found = [path for path in sorted(Path(folder).rglob("[!.]*")) if is_image(path)]
    if not found:
        raise DataError(f"The folder {folder} holds no images. Give a .npz or .npy file, or images.")
    return [*found]


def arrays_by_name(manifest: Json, inputs: Any) -> Arrays:
    ports = manifest["variants"][0]["inputs"]
    names = [port["name"] for port in ports]
    if not isinstance(inputs, Mapping):
        is_list = isinstance(inputs, (list, tuple)) and len(inputs) == len(names)
        if is_list and len(names) == 1:  # It is a list of one batch, or else a batch of one sample.
            is_list = len(getattr(inputs[0], "shape", ())) == len(ports[0]["shape"] or ()) > 0
        inputs = {name: inputs[index] for index, name in enumerate(names)} if is_list else {"arr_0": inputs}
    if len(names) == len(inputs) == 1:
        inputs = {names[0]: next(iter(inputs.values()))}
    if missing := [name for name in names if name not in inputs]:
        raise DataError(f"The data lacks the inputs {missing}; it has {list(inputs)}. Name the arrays {names}.")
    return {port["name"]: _to_graph(port, inputs[port["name"]]) for port in ports}


def _to_graph(port: Json, given: Any) -> np.ndarray:
    """A user's array in the port's type, with a batch axis if it lacked one."""
    name, wanted = port["name"], np.dtype(port["dtype"])
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise DataError(f"Input '{name}' is not an array: {error}") from error
    if wanted.kind not in "OUS":
        if array.dtype.kind not in ("biufc" if wanted.kind == "c" else "biuf"):
            raise DataError(f"Input '{name}' holds {array.dtype}, but the model takes {wanted}.")
        if array.dtype.kind in "fc" and np.isnan(array).any():
            raise DataError(f"Input '{name}' holds NaN. Check how the data was prepared.")
        with np.errstate(invalid="ignore"):
            converted = array.astype(wanted, copy=False)
        if wanted.kind in "biu" and not np.array_equal(converted, array):
            raise DataError(f"Input '{name}' holds {array.dtype} values that do not fit the model's {wanted}.")
        array = converted
    if port["batched"] and port["shape"] is not None and array.ndim == len(port["shape"]) - 1:
        array = array[np.newaxis]
    return array


def range_warning(name: str, calibrated: Sequence[float], seen: Sequence[float]) -> str | None:
    """What to tell a user whose input has another range than the calibration data had, if it has."""
    (low, high), (seen_low, seen_high) = calibrated, seen
    span = high - low
    outside = seen_low < low - span / 4 or seen_high > high + span / 4
    if not (outside or 0 < max(abs(seen_low), abs(seen_high)) < span / 100):
        return None
    return (
        f"Input '{printable(name)}' has values in {seen_low:.4g}..{seen_high:.4g}, but the model was calibrated on "
        f"{low:.4g}..{high:.4g}, so the outputs may be wrong. Preprocess both alike, or calibrate on data like this."
    )
