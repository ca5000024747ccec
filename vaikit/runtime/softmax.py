"""Between an attention's two products on the DPU, the softmax works on bytes: its exponential is a table.

Scores are (1, head, query, key). Each head has its own scale, and so its own table.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .int8 import Fixed

REMAINDER_BITS = 7
# The work takes several passes, so it goes by blocks of rows, which stay in the cache.
_BLOCK = 1 << 18
_INT16_TERMS = 258


@functools.lru_cache(maxsize=1024)
def _joined(weights: str, remainders: str) -> bytes:
    """Returns one table for both. Where a weight rounds to zero, it holds the remainder, negated."""
    whole, lost = (np.frombuffer(bytes.fromhex(table), np.int8) for table in (weights, remainders))
    return np.where(whole > 0, whole, -lost).tobytes()


def _softmax_tables(scores: Fixed, weights: Sequence[str], remainders: Sequence[str]) -> tuple[Fixed, np.ndarray]:
    """Returns each score's weight and each row's sum, from tables of how far a score lies below its row's greatest.

    The `remainders` are what rounding took from the weights. A row's sum counts those of the weights that became zero,
    which in a long row add up. The others cancel.
    """
    _, heads, queries, keys = scores.integers.shape
    source, result = scores.integers.reshape(heads, -1), np.empty((heads, queries * keys), np.int8)
    # NumPy is slow to start each short row of a matrix, so blocks are flat. It adds fastest with no change of type,
    # so each row is summed in parts that int16 can hold.
    step = min(max(_BLOCK // keys, 1), queries)
    starts = np.arange(step) * keys
    parts = starts[:, None] + np.arange(0, keys, _INT16_TERMS)
    sums = np.empty((2, heads, queries, parts.shape[1]), np.int16)
    for head in range(heads):
        table = _joined(weights[head], remainders[head])
        for first in range(0, queries, step):
            rows = min(step, queries - first)
            span = (head, slice(first * keys, (first + rows) * keys))
            block, gaps = source[span], bytearray(rows * keys)
            greatest = np.maximum.reduceat(block, starts[:rows])[:, None]
            # A gap is 0 to 255, which wraps round in int8 to the right byte.
            np.subtract(greatest, block.reshape(rows, keys), np.frombuffer(gaps, np.int8).reshape(rows, keys))
            both = np.frombuffer(gaps.translate(table), np.int8)
            # A board's NumPy has a vector loop for this product, and none for `maximum`.
            whole = np.multiply(both, (both > 0).view(np.int8), result[span])
            for terms, found in zip((whole, both), sums[:, head, first : first + rows]):
                np.add.reduceat(terms.astype(np.int16), parts[:rows].ravel(), 0, np.int16, found.reshape(-1))
    kept, signed = sums.sum(3, np.float32)
    total = kept + (kept - signed) * np.float32(2.0**-REMAINDER_BITS)
    return Fixed(result.reshape(1, heads, queries, keys), 0), total.reshape(1, heads, queries, 1)


SOFTMAX_OPERATORS: dict[str, Callable[..., Any]] = {
    "SoftmaxTables": _softmax_tables,
    "Item": lambda results, index: results[index],
}
