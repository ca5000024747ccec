"""Measures how boxes overlap, and suppresses the repeats among a detector's candidates."""

from __future__ import annotations

import numpy as np

# Candidates are compared a block at a time, so that the matrix of overlaps stays small.
_BLOCK = 256


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the area that each box of `first` shares with each of `second`. A box is (x1, y1, x2, y2)."""
    width, height = (
        np.minimum(first[:, axis + 2, None], second[:, axis + 2]) - np.maximum(first[:, axis, None], second[:, axis])
        for axis in (0, 1)
    )
    return np.maximum(width, 0) * np.maximum(height, 0)


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the intersection over union of each pair."""
    shared = intersections(first, second)
    return shared / np.maximum(areas(first)[:, None] + areas(second) - shared, 1e-12)


def suppress(boxes: np.ndarray, classes: np.ndarray, iou: float, most: int) -> np.ndarray:
    """Returns the indices that greedy non-maximum suppression keeps within each class, of boxes sorted best first."""

    def clashes(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (overlaps(boxes[first], boxes[second]) > iou) & (classes[first, None] == classes[second])

    kept: list[int] = []
    for start in range(0, len(boxes), _BLOCK):
        block = np.arange(start, min(start + _BLOCK, len(boxes)))
        if kept:
            block = block[~clashes(block, np.array(kept)).any(1)]
        matrix, suppressed = clashes(block, block), np.zeros(len(block), bool)
        for place, index in enumerate(block.tolist()):
            if not suppressed[place]:
                kept.append(index)
                suppressed |= matrix[place]
        if len(kept) >= most:
            break
    return np.array(kept[:most], np.intp)
