"""Takes a frame's bytes to the DPU's int8 by the compiler's table, with no pass in float."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..int8 import dense, look_up

# A few rows at a time stay in the cache, and their copies need no fresh pages from the system.
_BLOCK_BYTES = 1 << 16


class EntryTable:
    """Column `c` of `levels` gives the DPU's channel `c` for each byte of the frame's channel `channels[c]`."""

    def __init__(self, levels: np.ndarray, channels: Sequence[int]) -> None:
        self.levels = levels
        self._channels = list(channels)
        self._is_shared = self._channels == list(range(len(channels))) and bool((levels == levels[:, :1]).all())
        self._functions = [byte_function(column) for column in levels.T]

    def write(self, pixels: np.ndarray, result: np.ndarray) -> None:
        rows = max(1, _BLOCK_BYTES // pixels[0].size)
        for start in range(0, len(pixels), rows):
            block, target = pixels[start : start + rows], result[start : start + rows]
            if self._is_shared:
                target[:] = self._functions[0](dense(block))
            else:
                for channel, source in enumerate(self._channels):
                    target[..., channel] = self._functions[channel](np.ascontiguousarray(block[..., source]))


def byte_function(table: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a fast function whose result, as int8, is `table[pixels]`."""
    # Most tables are a line that saturates at its top. Where 16-bit fixed point gives exactly the same bytes, it is
    # used, since the CPU's vector unit does that about twice as fast as it looks bytes up.
    top = int(np.argmax(table == table[-1]))
    inputs, floors = np.minimum(np.arange(256), top), table.astype(int) * 256
    near = int(floors[-1] - floors[0]) // max(top, 1)
    for slope in range(near - 2, near + 3):
        offsets = floors - inputs * slope
        if np.ptp(offsets) < 256:
            return _line(np.uint16(slope % 2**16), np.uint16(offsets.max() % 2**16), top)
    return lambda pixels: look_up(pixels, table.tobytes())


def _line(slope: np.uint16, offset: np.uint16, top: int) -> Callable[[np.ndarray], np.ndarray]:
    def compute(pixels: np.ndarray) -> np.ndarray:
        # NumPy vectorizes the minimum of two arrays, but not that of an array and a number.
        wide = np.minimum(pixels, np.full(pixels.shape[1:], top, np.uint8)).astype(np.uint16)
        wide *= slope  # Only the low 16 bits matter, so wrapping does no harm.
        wide += offset
        wide >>= np.uint16(8)
        return wide

    return compute
