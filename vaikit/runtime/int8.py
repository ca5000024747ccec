"""This module converts between real numbers and the DPU's int8, where a real value is `integer * 2**-position`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import DataError
from .messages import printable

# Rounding takes several passes, so it goes block by block, and each block stays in the CPU's cache.
_BLOCK = 1 << 15
_FRACTION_BITS = 24
_ONE = 1 << _FRACTION_BITS


class Fixed:
    """A Fixed is a tensor that passes between steps as int8. It becomes float only for a step that needs it."""

    def __init__(self, integers: np.ndarray, position: int) -> None:
        self.integers, self.position = integers, position
        self._real: np.ndarray | None = None

    def real(self) -> np.ndarray:
        if self._real is None:  # A loop's body may ask on every iteration.
            self._real = dequantize(self.integers, self.position)
        return self._real


Values = dict[str, Any]
"""Each named value is an array, a Fixed, or a list of arrays for an ONNX sequence."""
StepFunction = Callable[[Values], Values]


def real(value: Any) -> Any:
    """Returns a value in the form that the model gives it."""
    return value.real() if isinstance(value, Fixed) else value


def integers(value: Any, position: int, name: str) -> np.ndarray:
    """Returns the value called `name` as int8 at `position`, with no copy if it is that already."""
    if isinstance(value, Fixed) and value.position == position:
        return value.integers
    return quantize(real(value), position, name)


def quantize(values: np.ndarray, position: int, name: str | None = None) -> np.ndarray:
    """Rounds to int8 as the DPU does, half up and saturating. With a `name` to blame, it refuses NaN."""
    values = np.asarray(values, np.float32)
    # A transposed view is read in the order of its memory, so that the transposing is left to be done on bytes.
    axes = sorted(range(values.ndim), key=lambda axis: -values.strides[axis])
    source = values.transpose(axes)
    flat, result = source.reshape(-1), np.empty(source.size, np.int8)
    with np.errstate(over="ignore", invalid="ignore"):
        if position > 100:  # The whole scale would not fit in float32.
            flat, position = flat * np.float32(2.0 ** (position - 100)), 100
        for start in range(0, flat.size, _BLOCK):
            # int32 with 24 fraction bits holds every float32 from 0.5 to 128 exactly, so truncating to it moves none
            # across a tie. That spares `floor` and most of `clip`, which a board's NumPy does one value at a time.
            scaled = flat[start : start + _BLOCK] * np.float32(2.0**position * _ONE)
            greatest = scaled.max()
            if name is not None:
                require_numbers(greatest, name)
            if not (greatest <= 127 * _ONE and scaled.min() >= -128 * _ONE):
                scaled.clip(np.float32(-128 * _ONE), np.float32(127 * _ONE), scaled)
            whole = scaled.astype(np.int32)
            whole += _ONE // 2
            result[start : start + _BLOCK] = np.right_shift(whole, _FRACTION_BITS, whole)
    return result.reshape(source.shape).transpose([axes.index(axis) for axis in range(values.ndim)])


def dequantize(values: np.ndarray, position: int) -> np.ndarray:
    """Returns the float32 numbers that int8 `values` stand for."""
    return values * np.float32(2.0**-position)


def look_up(indices: np.ndarray, table: bytes) -> np.ndarray:
    """Returns the int8 that `table` has for each byte. Python's own look-up is far faster than NumPy's indexing."""
    return np.frombuffer(bytearray(dense(indices).data).translate(table), np.int8).reshape(indices.shape)


def require_numbers(summary: Any, name: str) -> None:
    """Refuses a tensor whose `summary`, such as its sum or its maximum, shows a NaN."""
    if math.isnan(summary):
        raise DataError(f"'{printable(name)}' holds NaN, which the DPU cannot take. Check the inputs.")


def dense(array: np.ndarray) -> np.ndarray:
    """Returns the array in C order."""
    if array.flags.c_contiguous or array.shape[-1] > 4:
        return np.asarray(array, order="C")
    # NumPy's own copy would run its inner loop over the few channels of an image, one pixel at a time.
    result = np.empty(array.shape, array.dtype)
    for channel in range(array.shape[-1]):
        result[..., channel] = array[..., channel]
    return result
