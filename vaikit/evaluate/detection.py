"""Scores a detector: by COCO's mean average precision, and by how many of the float model's detections it keeps."""

from collections import defaultdict

import numpy as np

from vaikit.data.annotations import TrueBoxes, true_boxes
from vaikit.errors import DataError
from vaikit.records import Metric
from vaikit.runtime import Arrays, Json
from vaikit.runtime.data.images import FrameFit
from vaikit.runtime.frames.boxes import areas, intersections, overlaps
from vaikit.runtime.frames.results import Detections, Thresholds, detect

# These are the settings at which the YOLO family reports its mAP.
MAP_THRESHOLDS = Thresholds(score=0.001, iou=0.6, multi_label=True)
_OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MOST_OF_A_CLASS = 100
_MISS, _HIT, _IGNORED = range(3)

_FEWEST_TO_JUDGE = 5
_LEAST_KEPT = 0.75
_MOST_ADDED = 0.5
_NEAR_THE_CUT = 0.05


class AveragePrecision:
    """An AveragePrecision follows COCO's definition for boxes: 10 overlaps, 101 recalls, and all sizes of object."""

    def __init__(self) -> None:
        self._objects: dict[int, int] = defaultdict(int)
        self._scores: dict[int, list[np.ndarray]] = defaultdict(list)
        self._outcomes: dict[int, list[np.ndarray]] = defaultdict(list)

    def add(self, found: Detections, truth: TrueBoxes) -> None:
        for number in {*found.classes.tolist(), *truth.classes.tolist()}:
            rows, own = np.flatnonzero(found.classes == number)[:_MOST_OF_A_CLASS], truth.classes == number
            objects, crowds = truth.boxes[own & ~truth.crowds], truth.boxes[own & truth.crowds]
            self._objects[number] += len(objects)
            self._scores[number].append(found.scores[rows])
            self._outcomes[number].append(_outcomes(found.boxes[rows].astype(float), objects, crowds))

    def by_overlap(self) -> np.ndarray | None:
        """Returns the mean over the classes that have objects, at each overlap; or None if none has."""
        precisions = [self._of_class(number, count) for number, count in self._objects.items() if count]
        return np.mean(precisions, 0) if precisions else None

    def _of_class(self, number: int, objects: int) -> list[float]:
        order = np.argsort(-np.concatenate(self._scores[number]), kind="stable")
        means = []
        for outcomes in np.concatenate(self._outcomes[number])[order].T:
            hits = np.cumsum(outcomes[outcomes != _IGNORED] == _HIT)
            # At each recall, the best precision at that recall or more counts; and 0 where it is never reached.
            envelope = np.maximum.accumulate(np.append(hits / np.arange(1, len(hits) + 1), 0)[::-1])[::-1]
            means.append(float(envelope[np.searchsorted(hits / objects, _RECALLS)].mean()))
        return means


def _outcomes(boxes: np.ndarray, objects: np.ndarray, crowds: np.ndarray) -> np.ndarray:
    """Lets each detection, the best first, take the free object that it overlaps most, at each required overlap."""
    in_crowd = (intersections(boxes, crowds) / np.maximum(areas(boxes), 1e-12)[:, None]).max(1, initial=0)
    outcomes = np.where(in_crowd[:, None] >= _OVERLAPS, _IGNORED, _MISS).astype(np.int8)
    shared, is_free = overlaps(boxes, objects), np.ones((len(_OVERLAPS), len(objects)), bool)
    for row in np.flatnonzero(shared.max(1, initial=0) >= _OVERLAPS[0]):
        offered = shared[row] * is_free
        levels = np.flatnonzero(offered.max(1) >= _OVERLAPS)
        outcomes[row, levels] = _HIT
        is_free[levels, offered.argmax(1)[levels]] = False
    return outcomes


def class_count(task: Json) -> int | None:
    return None if task["classes"] else task["scores"]["stop"] - task["scores"]["start"]


class DetectionScore:
    """A DetectionScore compares two models' detections with each other, and with the labels where there are any."""

    def __init__(self, task: Json) -> None:
        self._task = task
        self._precisions = AveragePrecision(), AveragePrecision()
        self._samples = self._labelled = 0
        self._counts = np.zeros((2, 2), int)
        """For each model, this counts its detections and those of them that the other has too."""

    def add(self, exact: Arrays, found: Arrays, fit: FrameFit, label: object) -> None:
        self._samples += 1
        first, second = (detect(self._task, outputs, fit, Thresholds()) for outputs in (exact, found))
        same = (overlaps(first.boxes, second.boxes) >= 0.5) & (first.classes[:, None] == second.classes)
        for side, (own, outputs) in enumerate(((first, exact), (second, found))):
            counted = areas(own.boxes) > 0
            if self._task["classes"] and len(own) == self._rows(outputs) > 1:
                # The model has cut off a longer list, so those near the end are in it only by chance.
                counted &= own.scores > own.scores[-1] + _NEAR_THE_CUT
            self._counts[side] += counted.sum(), same.any(1 - side)[counted].sum()
        if label is not None:
            truth, classes = true_boxes(label), class_count(self._task)
            if len(wrong := truth.classes[(truth.classes < 0) | (truth.classes >= (classes or np.inf))]):
                raise DataError(f"A label has class {wrong[0]}, but the model has {classes}. Count classes from 0.")
            self._labelled += 1
            for precision, outputs in zip(self._precisions, (exact, found), strict=True):
                precision.add(detect(self._task, outputs, fit, MAP_THRESHOLDS), truth)

    def _rows(self, outputs: Arrays) -> int:
        return outputs[self._task["scores"]["output"]].size // self._task["scores"]["width"]

    @property
    def metrics(self) -> list[Metric]:
        metrics, (exact, found) = [], (precision.by_overlap() for precision in self._precisions)
        if exact is not None and found is not None:
            metrics.append(Metric("mAP", float(exact.mean()), float(found.mean()), self._labelled))
            metrics.append(Metric("mAP50", float(exact[0]), float(found[0]), self._labelled))
        (wanted, kept), (given, confirmed) = self._counts.tolist()
        if wanted:
            metrics.append(Metric("detections_kept", None, kept / wanted, self._samples))
        if given:
            metrics.append(Metric("detections_added", None, 1 - confirmed / given, self._samples))
        return metrics

    @property
    def can_judge(self) -> bool:
        return self._counts[0, 0] >= _FEWEST_TO_JUDGE

    @property
    def loss(self) -> str | None:
        (wanted, kept), (given, confirmed) = self._counts.tolist()
        if self.can_judge and kept < _LEAST_KEPT * wanted:
            return f"it loses {wanted - kept} of the float model's {wanted} detections ({1 - kept / wanted:.0%})"
        if given - confirmed > max(_MOST_ADDED * given, _FEWEST_TO_JUDGE):
            return f"{given - confirmed} of its {given} detections are none of the float model's"
        return None
