"""Fits a user's arrays to a model's inputs, or says why they do not fit. A port is an input as the manifest has it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import DataError
from ..manifest import Json
from ..messages import shape_text
from .arrays import StoredArray

LABEL_KEYS = ("labels", "label", "y")


def stacks_samples(port: Json) -> bool:
    """Tells whether the data's samples are laid along the port's axis 0."""
    return bool(port["shape"]) and (port["batched"] or port["shape"][0] == 1)


def sample_shape(port: Json) -> Sequence[int | None] | None:
    return port["shape"][1:] if stacks_samples(port) else port["shape"]


def columns_of(parts: Mapping[str, Any], ports: Sequence[Json]) -> tuple[list[Any], Any]:
    """Picks each input's data from a mapping, and the labels if it has any. A single input's may have any key."""
    names = [port["name"] for port in ports]
    label_key = next((key for key in LABEL_KEYS if key in parts and key not in names and len(parts) > 1), None)
    keys = [key for key in parts if key != label_key]
    if not len(names) == len(keys) == 1:
        if missing := [name for name in names if name not in parts]:
            raise DataError(f"The data lacks the inputs {missing}; it has {list(parts)}. Name the arrays {names}.")
        keys = names
    return [parts[key] for key in keys], parts[label_key] if label_key else None


def to_numpy(given: Any) -> np.ndarray:
    """Also takes a PyTorch tensor that tracks gradients, lies on a GPU or is of a type that NumPy lacks."""
    if hasattr(given, "detach"):
        given = given.detach().cpu()
        given = given.float() if given.is_floating_point() and given.element_size() < 4 else given
    return np.asarray(given)


def as_array(port: Json, given: Any) -> Any:
    """Gives an array, in memory or stored, whose kind of values the port can take."""
    try:
        array = given if isinstance(given, StoredArray) else to_numpy(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"The data for input {port['name']!r} is no array: {error}. Give NumPy arrays.") from error
    kind = np.dtype(port["dtype"]).kind
    if array.dtype.kind not in ("OUS" if kind in "OUS" else "biufc" if kind == "c" else "biuf"):
        raise DataError(
            f"The data for input {port['name']!r} holds {array.dtype} values, but the model takes {port['dtype']}. "
            "Give plain arrays of one shape."
        )
    return array


def as_batch(ports: Sequence[Json], given: Any) -> np.ndarray:
    """Gives a user's array the type and the axes of an input, which has a port in each variant.

    An array that fits none is left for the choice of a variant to explain.
    """
    array = _converted(ports[0], as_array(ports[0], given), np.dtype(ports[0]["dtype"]))
    for port in (*ports, any_size(ports[0])):  # The last serves an array that is to be padded.
        if not (wanted := sample_shape(port)):
            return np.atleast_1d(array) if port["batched"] and port["shape"] else array
        if (depth := _depth(port, array.shape, wanted)) is not None and (stacks_samples(port) or not depth):
            shape = _with_channel(array.shape[depth:], wanted)
            return array.reshape((math.prod(array.shape[:depth]), *shape) if stacks_samples(port) else shape)
    return array


def any_size(port: Json) -> Json:
    """Opens a port's sizes, apart from its batch and its axes of 1."""
    if not port["shape"]:
        return port
    kept = int(stacks_samples(port))
    return {**port, "shape": [*port["shape"][:kept], *(1 if size == 1 else None for size in port["shape"][kept:])]}


def split_samples(port: Json, given: Any, fit: bool) -> Iterator[np.ndarray]:
    """Yields the samples of an array that holds one, a batch, or batches. Real numbers become float32."""
    array, wanted, dtype = as_array(port, given), sample_shape(port), np.dtype(port["dtype"])
    dtype = np.dtype({"f": np.float32, "c": np.complex64}.get(dtype.kind, dtype))
    depth = 0 if wanted is None else _leading_axes(port, array.shape, wanted, fit)
    if depth == 0:
        array = [array.read() if isinstance(array, StoredArray) else array]
    for sample in array if depth < 2 else (sample for batch in array for sample in batch):
        sample = _converted(port, sample if wanted is None else _reshaped(np.asarray(sample), wanted), dtype)
        if dtype.kind in "fc" and np.isinf(sample).any():
            raise DataError(f"The data for input {port['name']!r} holds an infinite value. Remove that sample.")
        yield sample.copy()  # A generator may fill the same buffer again.


def _matches(shape: Sequence[int], wanted: Sequence[int | None]) -> bool:
    return len(shape) == len(wanted) and all(size in (None, found) for found, size in zip(shape, wanted))


def _depth(port: Json, shape: tuple[int, ...], wanted: Sequence[int | None]) -> int | None:
    """Counts the axes that come before a sample's own, if the shape fits."""
    # Grey images and mono sound often come without their channel axis.
    bare = wanted if len(wanted) < 2 else wanted[:-1] if wanted[-1] == 1 else wanted[1:] if wanted[0] == 1 else wanted
    for candidate in (wanted, bare):
        depth = len(shape) - len(candidate)
        if 0 <= depth <= 1 + stacks_samples(port) and _matches(shape[depth:], candidate):
            return depth
    return None


def _with_channel(shape: tuple[int, ...], wanted: Sequence[int | None]) -> tuple[int, ...]:
    return shape if len(shape) == len(wanted) else (*shape, 1) if wanted[-1] == 1 else (1, *shape)


def _leading_axes(port: Json, shape: tuple[int, ...], wanted: Sequence[int | None], fit: bool) -> int:
    subject, rank = f"The data for input {port['name']!r}", len(wanted)
    if 0 in shape:
        raise DataError(f"{subject} is empty: its shape is {shape_text(shape)}. Give samples.")
    if (depth := _depth(port, shape, wanted)) is not None:
        return depth
    found = shape[-rank:] if wanted else ()
    remedy = "Resize the data, or give --shape if the model can take this size."
    if len(found) > 1 and _matches((*found[1:], found[0]), wanted):
        remedy = f"The data has its channels first and the model has them last: numpy.moveaxis(data, -{rank}, -1)."
    elif len(found) > 1 and _matches((found[-1], *found[:-1]), wanted):
        remedy = f"The data has its channels last and the model has them first: numpy.moveaxis(data, -1, -{rank})."
    elif fit and (depth := _depth(port, shape, sample_shape(any_size(port)) or ())) is not None:
        return depth
    elif fit and 0 <= len(shape) - rank <= 1:
        return len(shape) - rank
    taken = f"(samples, {shape_text(wanted)[1:]}" if wanted else "(samples)"
    raise DataError(f"{subject} has the shape {shape_text(shape)}, but the model takes {taken}. {remedy}")


def _reshaped(sample: np.ndarray, wanted: Sequence[int | None]) -> np.ndarray:
    """Adds a missing channel axis, and crops or pads with zeros where a size differs."""
    sample = sample.reshape(_with_channel(sample.shape, wanted))
    if _matches(sample.shape, wanted):
        return sample
    sample = sample[tuple(map(slice, wanted))]
    return np.pad(sample, [(0, (size or found) - found) for found, size in zip(sample.shape, wanted)])


def _converted(port: Json, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind in "fc" and np.isnan(array).any():
        raise DataError(f"The data for input {port['name']!r} holds NaN. Remove that sample, or mend how it was made.")
    with np.errstate(invalid="ignore", over="ignore"):
        converted = np.asarray(array, dtype)
    if dtype.kind in "biu" and not np.array_equal(converted, array):
        raise DataError(
            f"The data for input {port['name']!r} has {array.dtype} values in {array.min():.4g}..{array.max():.4g} "
            f"that do not fit the model's {dtype}. Give the data as the model takes it, without scaling."
        )
    return converted
