"""Converts between real numbers and the DPU's int8, where a real value is `integer * 2**-position`."""

from __future__ import annotations

import numpy as np


def quantize(values: np.ndarray, position: int) -> np.ndarray:
    """Round to int8 as the DPU does, saturating. VART itself would truncate and wrap."""
    # Halves are counted first: adding 0.5 straight away would carry the float just below 0.5 up to 1.
    with np.errstate(over="ignore"):
        halves = np.floor(np.asarray(values, np.float32) * np.float32(2.0 ** (position + 1)))
    return ((np.clip(halves, -256, 254).astype(np.int16) + 1) >> 1).astype(np.int8)


def dequantize(integers: np.ndarray, position: int) -> np.ndarray:
    """Returns the float32 values that `integers` stand for."""
    return integers * np.float32(2.0**-position)
