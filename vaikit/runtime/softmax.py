"""Between an attention's two products on the DPU, the softmax works on bytes: its exponential is a table.

Scores are (1, head, query, key). Each head has its own scale, and so its own table.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .int8 import Fixed, look_up

REMAINDER_BITS = 7


def _below_maximum(scores: Fixed) -> Fixed:
    """Returns how far each score lies below its row's greatest. That is 0 to 255, which wraps round in int8."""
    return Fixed(scores.integers.max(3, keepdims=True) - scores.integers, 0)


def _look_up_by_head(gaps: Fixed, tables: Sequence[str]) -> Fixed:
    result = np.empty_like(gaps.integers)
    for head, table in enumerate(tables):
        result[0, head] = look_up(gaps.integers[0, head], bytes.fromhex(table))
    return Fixed(result, 0)


def _sum_before_rounding(weights: Fixed, gaps: Fixed, tables: Sequence[str]) -> np.ndarray:
    """Returns each row's sum. The tables hold what rounding took from a weight, which in a long row adds up."""
    total = weights.integers.sum(3, np.int32, keepdims=True).astype(np.float32)
    for head, table in enumerate(tables):
        remainders = look_up(gaps.integers[0, head], bytes.fromhex(table))
        total[0, head] += remainders.sum(1, np.int32, keepdims=True) * 2.0**-REMAINDER_BITS
    return total


SOFTMAX_OPERATORS: dict[str, Callable[..., Any]] = {
    "BelowMaximum": _below_maximum,
    "LookupByHead": _look_up_by_head,
    "SumBeforeRounding": _sum_before_rounding,
}
