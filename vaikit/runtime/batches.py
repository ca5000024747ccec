"""Fits a batch of any size to a compiled variant: chooses the variant, cuts the batch, and joins the results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from .errors import DataError
from .manifest import Arrays, Json
from .messages import shape_text


def choose_variant(manifest: Json, arrays: Arrays, pad: bool) -> Json:
    variants = manifest["variants"]  # Shortest first.

    def fitting(pad: bool) -> list[Json]:
        return [each for each in variants if all(_fits(port, arrays[port["name"]], pad) for port in each["inputs"])]

    if found := fitting(False) or fitting(pad):
        exact = [each for each in found if all(_is_whole(port, arrays[port["name"]]) for port in each["inputs"])]
        return (exact or found)[0]
    given = ", ".join(f"'{name}' {shape_text(array.shape)}" for name, array in arrays.items())
    wanted = " or ".join(
        ", ".join(f"'{port['name']}' {shape_text(port['shape'] or ())}" for port in each["inputs"]) for each in variants
    )
    remedy = "Reshape the data, or compile with that --shape."
    if fitting(True):
        remedy += " If zeros at the end do no harm, use --pad."
    if any(_is_transposed(port, arrays[port["name"]]) for port in variants[0]["inputs"]):
        remedy = "The axes seem to be in another order (channels first or last): transpose the data."
    raise DataError(f"The data has {given}, but the model takes {wanted}. {remedy}")


def graph_inputs(variant: Json, arrays: Arrays) -> Arrays:
    """Pads the inputs to the variant's shapes, and gives them the types that its graph takes."""
    converted = {}
    for port in variant["inputs"]:
        array = _padded(arrays[port["name"]], _fitted_shape(port, arrays[port["name"]]))
        if array.dtype.kind == "c":  # The graph holds a complex number as a last axis of two.
            array = np.stack([array.real, array.imag], -1)
        converted[port["name"]] = array.astype(port["graph_dtype"], copy=False)
    return converted


def split(manifest: Json, variant: Json, arrays: Arrays) -> tuple[list[Arrays], int | None]:
    """Cuts a batch into pieces of the compiled size. It also returns the number of samples, if it cut or filled."""
    sizes = {port["name"]: port["shape"][0] for port in variant["inputs"] if port["batched"] and port["shape"]}
    counts = {name: len(arrays[name]) for name in sizes}
    if 0 in counts.values():
        raise DataError("The batch is empty.")
    if all(size in (None, counts[name]) for name, size in sizes.items()):
        return [arrays], None
    if len(set(counts.values())) > 1:
        raise DataError(f"The inputs hold different numbers of samples: {counts}.")
    samples, size = max(counts.values()), max(size or 1 for size in sizes.values())
    unbatched = [port["name"] for port in variant["outputs"] if not port["batched"]]
    if unbatched or not manifest["independent_samples"]:
        cause = "it does not treat each on its own"
        if unbatched:
            cause = f"axis 0 of its output '{unbatched[0]}' does not count samples"
        raise DataError(
            f"The model was compiled for a batch of {size}, and {samples} samples cannot be run in pieces, because "
            f"{cause}. Give {size} at a time, or compile with that batch in --shape."
        )
    # The last piece is filled with copies of the last sample.
    rows = [
        np.s_[start : start + size] if start + size <= samples else np.arange(start, start + size).clip(0, samples - 1)
        for start in range(0, samples, size)
    ]
    return [{**arrays, **{name: arrays[name][row] for name in sizes}} for row in rows], samples


def join(port: Json, results: Sequence[Arrays], samples: int | None) -> np.ndarray:
    """Joins the pieces of a batch into an output of the model's own type."""
    pieces = [result[port["name"]] for result in results]
    if len({piece.shape for piece in pieces}) > 1:
        raise DataError(
            f"Output '{port['name']}' has another shape for each sample, so the batch cannot be joined. "
            "Run the samples one at a time, or compile with this batch in --shape."
        )
    array = pieces[0] if samples is None else np.concatenate(pieces)[:samples]
    if np.dtype(port["dtype"]).kind == "c":
        array = array[..., 0] + 1j * array[..., 1]
    return np.asarray(array).astype(port["dtype"], copy=False)


def _padded(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    if array.shape == tuple(shape):
        return array
    return np.pad(array, [(0, size - array.shape[axis]) for axis, size in enumerate(shape)])


def _fitted_shape(port: Json, array: np.ndarray) -> tuple[int, ...]:
    """Returns the shape that an array of the right rank must have, whatever its batch."""
    if port["shape"] is None:
        return array.shape
    free = [size is None or (axis == 0 and port["batched"]) for axis, size in enumerate(port["shape"])]
    return tuple(array.shape[axis] if free[axis] else size for axis, size in enumerate(port["shape"]))


def _fits(port: Json, array: np.ndarray, pad: bool) -> bool:
    if port["shape"] is not None and len(port["shape"]) != array.ndim:
        return False
    shape = _fitted_shape(port, array)
    return shape == array.shape or (pad and all(array.shape[axis] <= size for axis, size in enumerate(shape)))


def _is_whole(port: Json, array: np.ndarray) -> bool:
    """Tells whether an array that fits has the compiled batch size, too."""
    return not port["shape"] or port["shape"][0] in (None, len(array))


def _is_transposed(port: Json, array: np.ndarray) -> bool:
    wanted = tuple(size or 0 for size in port["shape"] or ())[1:]
    return wanted != array.shape[1:] and sorted(wanted) == sorted(array.shape[1:])
