"""Fitting a user's arrays to a model's input, or saying why they do not fit."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vaikit.data.files import StoredArray
from vaikit.errors import DataError
from vaikit.ir.interface import Port

Dims = Sequence[int | None]


def stacks_samples(port: Port) -> bool:
    """Whether the data's samples are laid along the port's axis 0."""
    return bool(port.shape) and (port.batched or (port.shape or ())[:1] == (1,))


def sample_shape(port: Port) -> Dims | None:
    return port.shape[1:] if port.shape and stacks_samples(port) else port.shape


def shape_text(shape: Sequence[object]) -> str:
    return "(" + ", ".join("?" if size is None else str(size) for size in shape) + ")"


def as_array(port: Port, given: Any) -> np.ndarray:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DataError(f"The data for input {port.name!r} is no array: {error}. Give NumPy arrays.") from error


def split_samples(port: Port, given: Any, fit: bool) -> Iterator[np.ndarray]:
    """The samples in an array that holds one, a batch, or batches, each of the port's type."""
    array = given if isinstance(given, StoredArray) else as_array(port, given)
    if isinstance(array, StoredArray) and array.dtype.hasobject:
        raise DataError(f"{array.path} holds pickled objects, which could run code. Save plain arrays of one shape.")
    _check_type(port, array.dtype)
    wanted = sample_shape(port)
    depth = 0 if wanted is None else _leading_axes(port, array.shape, wanted, fit)
    if depth == 0:
        samples: Iterator[np.ndarray] = iter([array.read() if isinstance(array, StoredArray) else array])
    else:
        samples = iter(array) if depth == 1 else (sample for batch in array for sample in batch)
    for sample in samples:
        yield _converted(port, sample if wanted is None else _reshaped(np.asarray(sample), wanted))


def _matches(shape: Sequence[int], wanted: Dims) -> bool:
    return len(shape) == len(wanted) and all(size in (None, found) for found, size in zip(shape, wanted, strict=True))


def _without_channel(wanted: Dims) -> Dims:
    """Grey images and mono sound often come without their channel axis."""
    if len(wanted) > 1 and wanted[-1] == 1:
        return wanted[:-1]
    return wanted[1:] if len(wanted) > 1 and wanted[0] == 1 else wanted


def _leading_axes(port: Port, shape: tuple[int, ...], wanted: Dims, fit: bool) -> int:
    if 0 in shape:
        raise DataError(f"The data for input {port.name!r} is empty: its shape is {shape_text(shape)}. Give samples.")
    for candidate in (wanted, _without_channel(wanted)):
        depth = len(shape) - len(candidate)
        if 0 <= depth <= 1 + stacks_samples(port) and _matches(shape[depth:], candidate):
            return depth
    found = shape[-len(wanted) :] if wanted else ()
    remedy = "Resize the data, or give --shape if the model can take this size."
    if len(found) > 1 and _matches((*found[1:], found[0]), wanted):
        remedy = (
            f"The data has its channels first and the model has them last: numpy.moveaxis(data, -{len(found)}, -1)."
        )
    elif len(found) > 1 and _matches((found[-1], *found[:-1]), wanted):
        remedy = (
            f"The data has its channels last and the model has them first: numpy.moveaxis(data, -1, -{len(found)})."
        )
    elif fit and 0 <= len(shape) - len(wanted) <= 1:
        return len(shape) - len(wanted)
    raise DataError(
        f"The data for input {port.name!r} has the shape {shape_text(shape)}, but the model takes "
        f"{shape_text(['samples', *wanted])}. {remedy}"
    )


def _reshaped(sample: np.ndarray, wanted: Dims) -> np.ndarray:
    """With its channel axis, and cropped or padded with zeros where a size differs."""
    if sample.ndim < len(wanted):
        sample = sample[..., None] if wanted[-1] == 1 else sample[None]
    if _matches(sample.shape, wanted):
        return sample
    sample = sample[tuple(map(slice, wanted))]
    return np.pad(sample, [(0, (size or found) - found) for found, size in zip(sample.shape, wanted, strict=True)])


def _check_type(port: Port, dtype: np.dtype) -> None:
    kind = np.dtype(port.dtype).kind
    if dtype.kind not in ("OUS" if kind in "OUS" else "biufc" if kind == "c" else "biuf"):
        raise DataError(
            f"The data for input {port.name!r} holds {dtype} values, but the model takes {port.dtype}. "
            "Give numeric arrays of one shape."
        )


def _converted(port: Port, sample: np.ndarray) -> np.ndarray:
    """A copy, since a generator may fill the same buffer again. It is in the graph's form of the port's type."""
    dtype = np.dtype(port.dtype)
    if dtype.kind in "OUS":
        return np.array(sample, object)
    with np.errstate(invalid="ignore", over="ignore"):
        converted = np.array(sample, {"f": np.float32, "c": np.complex64}.get(dtype.kind, dtype))
    if not np.isfinite(converted if dtype.kind in "fc" else sample).all():
        found = "NaN" if np.isnan(sample).any() else "an infinite value"
        raise DataError(f"The data for input {port.name!r} holds {found}. Remove that sample, or mend how it was made.")
    if dtype.kind in "biu" and not np.array_equal(converted, sample):
        raise DataError(
            f"The data for input {port.name!r} has {sample.dtype} values in {sample.min():.4g}..{sample.max():.4g} "
            f"that the model's {dtype} cannot hold. Give the data as the model takes it, without scaling."
        )
    return np.stack([converted.real, converted.imag], -1) if dtype.kind == "c" else converted
