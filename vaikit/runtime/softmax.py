"""Between an attention's two products on the DPU, the softmax works on bytes: its exponential is a table.

Scores are (1, head, query, key). Each head has its own scale, and so its own table.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .int8 import Fixed

REMAINDER_BITS = 7
# The work takes several passes, so it goes by blocks of rows, which stay in the cache.
_BLOCK = 1 << 17


def _softmax_tables(scores: Fixed, weights: Sequence[str], remainders: Sequence[str]) -> tuple[Fixed, np.ndarray]:
    """Returns each score's weight and each row's sum, from tables of how far a score lies below its row's greatest.

    The `remainders` are what rounding took from the weights, which in a long row adds up.
    """
    _, heads, queries, keys = scores.integers.shape
    result, total = np.empty((1, heads, queries, keys), np.int8), np.empty((1, heads, queries, 1), np.float32)
    step = max(_BLOCK // keys, 1)
    for head in range(heads):
        tables = bytes.fromhex(weights[head]), bytes.fromhex(remainders[head])
        for start in range(0, queries, step):
            rows = (0, head, slice(start, start + step))
            block = scores.integers[rows]
            gaps = bytearray(block.size)  # A gap is 0 to 255, which wraps round in int8 to the right byte.
            np.subtract(block.max(1, keepdims=True), block, np.frombuffer(gaps, np.int8).reshape(block.shape))
            whole, lost = (np.frombuffer(gaps.translate(table), np.int8).reshape(block.shape) for table in tables)
            result[rows] = whole
            total[rows][:, 0] = whole.sum(1, np.int32) + lost.sum(1, np.int32) * 2.0**-REMAINDER_BITS
    return Fixed(result, 0), total


SOFTMAX_OPERATORS: dict[str, Callable[..., Any]] = {
    "SoftmaxTables": _softmax_tables,
    "Item": lambda results, index: results[index],
}
