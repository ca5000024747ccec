"""Turns a model's outputs into a task's result, in the frame's own coordinates.

A task is the manifest's entry of that name. It says which columns of which outputs hold what; docs/detection.md
lists its keys.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Union

import numpy as np

from ..cpu import NUMPY_OPERATORS
from ..data.images import FrameFit
from ..errors import DataError
from ..int8 import Fixed, real
from ..manifest import Arrays, Json
from .boxes import suppress

_MOST_CANDIDATES = 30_000
_TOP_CLASSES = 5


@dataclass(frozen=True)
class Thresholds:
    """A detection needs at least this `score`, and suppresses those of its class that it overlaps by over `iou`."""

    score: float = 0.25
    iou: float = 0.45
    max_detections: int = 300
    multi_label: bool = False
    """A box counts once for each class that passes, as in mAP, and not just for its best."""

    def __post_init__(self) -> None:
        if not (0 <= self.score <= 1 and 0 <= self.iou <= 1 and self.max_detections >= 1):
            raise DataError("Give a score and an iou between 0 and 1, and a max_detections of at least 1.")


@dataclass(frozen=True, eq=False)
class Detections:
    """Each row of `boxes` is (x1, y1, x2, y2) in the frame's pixels. The best score comes first."""

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray

    def __len__(self) -> int:
        return len(self.scores)

    def __str__(self) -> str:
        lines = [f"{len(self)} detection{'s' * (len(self) != 1)}"]
        for box, score, number in zip(self.boxes, self.scores, self.classes):
            lines.append(f"  class {number}, score {score:.2f}, box {' '.join(f'{edge:.0f}' for edge in box)}")
        return "\n".join(lines)


@dataclass(frozen=True, eq=False)
class Classification:
    """These are the five likeliest classes and their probabilities, the best first."""

    classes: np.ndarray
    scores: np.ndarray

    def __str__(self) -> str:
        return ", ".join(f"class {number} ({score:.2f})" for number, score in zip(self.classes, self.scores))


@dataclass(frozen=True, eq=False)
class Segmentation:
    """The mask has a class for each pixel of the frame, and -1 where the model's input was cropped."""

    mask: np.ndarray

    def __str__(self) -> str:
        shares = np.bincount(self.mask[self.mask >= 0]) / self.mask.size
        order = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
        return ", ".join(f"class {number} ({shares[number]:.1%})" for number in order)


Result = Union[Detections, Classification, Segmentation]


def result_of(task: Json, outputs: Mapping[str, Any], fit: FrameFit, thresholds: Thresholds) -> Result:
    """Reads the outputs of one sample."""
    if task["kind"] == "detect":
        return detect(task, outputs, fit, thresholds)
    return classify(task, outputs) if task["kind"] == "classify" else segment(task, outputs, fit)


def one_sample(outputs: Arrays, index: int, count: int) -> Arrays:
    """Takes one sample's outputs from those of a batch of `count`."""
    if count == 1:
        return outputs
    return {name: array[index : index + 1] for name, array in outputs.items() if array.shape[:1] == (count,)}


def columns(part: Json, output: np.ndarray) -> np.ndarray:
    """Views a part of an output with one row for each candidate or pixel."""
    table = output.reshape(part["width"], -1).T if part["transposed"] else output.reshape(-1, part["width"])
    return table[:, part["start"] : part["stop"]]


def classify(task: Json, outputs: Mapping[str, Any]) -> Classification:
    scores = np.ravel(real(outputs[task["scores"]["output"]])).astype(np.float32)
    if task["logits"]:
        scores = NUMPY_OPERATORS["Softmax" if scores.size > 1 else "Sigmoid"](scores)
    if scores.size == 1:  # A single score is the probability of class 1.
        scores = np.concatenate([1 - scores, scores])
    best = np.argsort(-scores, kind="stable")[:_TOP_CLASSES]
    return Classification(best, scores[best])


def segment(task: Json, outputs: Mapping[str, Any], fit: FrameFit) -> Segmentation:
    part = task["scores"] or task["classes"]
    output = outputs[part["output"]]
    # Scaling by a power of two does not change which score is the largest.
    output = output.integers if isinstance(output, Fixed) and part["width"] > 1 else real(output)
    if part["width"] > 1:
        mask = output.argmax(output.ndim - 3 if part["transposed"] else -1)
    else:
        mask = output if task["classes"] else output > (0 if task["logits"] else 0.5)
        mask = mask[..., 0] if mask.shape[-1] == 1 else mask
    mask = mask.reshape(mask.shape[-2:]).astype(np.int16)
    # Each pixel of the frame takes the class at its centre. A border of -1 serves those outside the input.
    mask = np.pad(mask, 1, constant_values=-1)
    for axis, side in ((1, 0), (0, 1)):
        centres = (np.arange(fit.size[side]) + 0.5) * fit.zoom[side] + fit.offset[side]
        cells = np.floor(centres * (mask.shape[axis] - 2) / fit.input_size[side]).astype(np.intp)
        mask = mask.take(cells + 1, axis, mode="clip")
    return Segmentation(mask)


def detect(task: Json, outputs: Mapping[str, Any], fit: FrameFit, thresholds: Thresholds) -> Detections:
    def read(key: str) -> np.ndarray:
        values = columns(task[key], real(outputs[task[key]["output"]]))
        return NUMPY_OPERATORS["Sigmoid"](values) if task["logits"] and key in ("scores", "objectness") else values

    scores = read("scores") * read("objectness") if task["objectness"] else read("scores")
    if task["classes"]:  # The model has chosen for itself. It may fill its list with zeros.
        rows = np.flatnonzero((scores[:, 0] >= thresholds.score) & (scores[:, 0] > 0))
        rows = rows[np.argsort(-scores[rows, 0], kind="stable")]
        corners, classes = _corners(task, rows, read("boxes")[rows], fit), read("classes")[rows, 0].astype(np.intp)
        kept = suppress(corners, classes, thresholds.iou if task.get("repeats") else np.inf, thresholds.max_detections)
        return Detections(_in_frame(corners[kept], fit), scores[rows[kept], 0], classes[kept])
    return select(task, np.arange(len(scores)), read("boxes"), scores, fit, thresholds)


def select(
    task: Json, numbers: np.ndarray, boxes: np.ndarray, scores: np.ndarray, fit: FrameFit, thresholds: Thresholds
) -> Detections:
    """Thresholds and suppresses some of the model's candidates. `numbers` gives their rows in its output."""
    if thresholds.multi_label:
        rows, classes = np.nonzero(scores >= thresholds.score)
    else:
        rows = np.flatnonzero(scores.max(1) >= thresholds.score)
        classes = scores[rows].argmax(1)
    # Equal scores, which int8 makes common, go in the output's order.
    order = np.lexsort((numbers[rows], -scores[rows, classes]))[:_MOST_CANDIDATES]
    rows, classes = rows[order], classes[order]
    corners = _corners(task, numbers[rows], boxes[rows], fit)
    kept = suppress(corners, classes, thresholds.iou, thresholds.max_detections)
    return Detections(_in_frame(corners[kept], fit), scores[rows[kept], classes[kept]], classes[kept])


def grid_cells(input_size: tuple[int, int], strides: list[int], numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the cell (x, y) and the stride of candidates that run row by row through one grid for each stride."""
    steps = np.array(strides)
    widths, heights = (-(-side // steps) for side in input_size)
    ends = np.cumsum(widths * heights)
    level = np.searchsorted(ends, numbers, "right")
    y, x = np.divmod(numbers - (ends - widths * heights)[level], widths[level])
    return np.stack([x, y], 1), steps[level, None]


def _corners(task: Json, numbers: np.ndarray, boxes: np.ndarray, fit: FrameFit) -> np.ndarray:
    """Returns (x1, y1, x2, y2) in the input's pixels."""
    first, second = boxes[:, :2], boxes[:, 2:]
    if task["strides"]:  # YOLOX leaves offsets from a cell and logarithms of sizes to its user.
        cells, strides = grid_cells(fit.input_size, task["strides"], numbers)
        first, second = (first + cells) * strides, np.exp(np.minimum(second, 20)) * strides
    if task["box_format"] == "cxcywh":
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([first, second], 1).astype(np.float32)
    corners = corners[:, [1, 0, 3, 2]] if task["box_format"] == "yxyx" else corners
    return corners * np.array(fit.input_size * 2, np.float32) if task["normalized"] else corners


def _in_frame(corners: np.ndarray, fit: FrameFit) -> np.ndarray:
    return np.clip((corners - fit.offset * 2) / (fit.zoom * 2), 0, fit.size * 2).astype(np.float32)
