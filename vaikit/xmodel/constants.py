"""This module keeps an xmodel's weights once, though both its machine code and its graph need them.

The constant region holds weights in the order that the code loads them, in which each output channel's row is whole.
So the graph's `const-fix` can list where its rows lie, in place of a second copy.
"""

from typing import Any

import numpy as np

from vaikit.xmodel.graph import Op

ROW_OFFSETS = "vaikit_row_offsets"
EXTRA_BITS = "vaikit_extra_bits"
"""XIR has one position for a tensor. This attribute of a `const-fix` lists how much higher each output channel's is."""

# An offset takes up to four bytes, so shorter rows are not worth listing.
_SHORTEST_ROW = 16


def stored_attributes(values: np.ndarray, region: bytes, lanes: int, start: int) -> dict[str, Any]:
    """Returns the attributes that give a constant's values. The search for its rows begins at `start`."""
    rows, offsets = values.reshape(len(values), -1), list[int]()
    for row in map(np.ndarray.tobytes, rows) if len(rows) > 1 and rows.shape[1] >= _SHORTEST_ROW else ():
        # A row most often follows the last one of its lane. Otherwise it lies soon after the row before it.
        offset = offsets[-lanes] + len(row) if len(offsets) >= lanes else start
        if not region.startswith(row, offset):
            offset = region.find(row, offsets[-1] if offsets else start)
        if offset < 0 and (offset := region.find(row)) < 0:
            break  # The code generator has folded or split these weights.
        offsets.append(offset)
    return {"data": b"", ROW_OFFSETS: offsets} if len(offsets) == len(rows) else {"data": values.tobytes()}


def listed_rows(op: Op, region: bytes) -> np.ndarray:
    """Gathers the values of a `const-fix` that lists its rows."""
    shape = op.output.shape
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(region, np.int8), int(np.prod(shape[1:])))
    if len(op.get(ROW_OFFSETS)) != shape[0]:
        raise ValueError("The number of rows is wrong.")
    return windows[op.get(ROW_OFFSETS)].reshape(shape)
