"""Scores a segmenter by mean intersection over union: with the labels, and with the float model's masks."""

from collections import Counter

import numpy as np

from vaikit.errors import DataError
from vaikit.records import Metric
from vaikit.runtime import Arrays, Json
from vaikit.runtime.data.images import FrameFit
from vaikit.runtime.data.ports import to_numpy
from vaikit.runtime.frames.results import segment

_UNLABELLED = 255
_LEAST_AGREEMENT = 0.75


class MaskOverlap:
    """A MaskOverlap counts pixels over a whole set, as Pascal VOC and Cityscapes do. Negative ones are left out."""

    def __init__(self) -> None:
        self._shared, self._either = Counter[int](), Counter[int]()

    def add(self, truth: np.ndarray, found: np.ndarray) -> None:
        counted = (truth >= 0) & (found >= 0)
        truth, found = truth[counted], found[counted]
        self._shared.update(dict(enumerate(np.bincount(truth[truth == found]).tolist())))
        self._either.update(dict(enumerate(np.bincount(np.append(truth, found[truth != found])).tolist())))

    @property
    def mean_iou(self) -> float:
        """The mean is over the classes that occur in either mask."""
        return float(np.mean([self._shared[number] / count for number, count in self._either.items() if count] or [1]))

    @property
    def foreground_agreement(self) -> float:
        """This is the mean IoU with each class weighed by its pixels, so that a few stray ones count for little.

        The commonest class is left out, unless it is nearly all, since it would hide the loss of every object.
        """
        shared, either = self._shared.total(), self._either.total()
        background, count = max(self._either.items(), key=lambda item: item[1], default=(0, 0))
        if count < 0.995 * either:
            shared, either = shared - self._shared[background], either - count
        return shared / either if either else 1.0


class SegmentationScore:
    """A SegmentationScore compares two models' masks with each other, and with the labels where there are any."""

    can_judge = True
    """Even one picture has pixels enough."""

    def __init__(self, task: Json) -> None:
        self._task = task
        self._with_labels, self._with_float = (MaskOverlap(), MaskOverlap()), MaskOverlap()
        self._samples = self._labelled = self._pixels = self._agreeing = 0

    def add(self, exact: Arrays, found: Arrays, fit: FrameFit, label: object) -> None:
        masks = [segment(self._task, outputs, fit).mask for outputs in (exact, found)]
        self._with_float.add(*masks)
        self._samples += 1
        self._pixels += int((masks[0] >= 0).sum())
        self._agreeing += int(((masks[0] == masks[1]) & (masks[0] >= 0)).sum())
        if label is not None:
            truth = self._true_mask(label, masks[0].shape)
            self._labelled += 1
            for overlap, mask in zip(self._with_labels, masks, strict=True):
                overlap.add(truth, mask)

    def _true_mask(self, label: object, shape: tuple[int, ...]) -> np.ndarray:
        mask = np.squeeze(to_numpy(label))
        if mask.shape != shape or mask.dtype.kind not in "biuf" or (mask % 1).any():
            raise DataError(
                f"A mask is {mask.dtype} {mask.shape}, but its picture is {shape}. Give a class number for each pixel."
            )
        mask = mask.astype(int)
        classes = max(self._task["scores"]["width"], 2) if self._task["scores"] else None
        # Masks of two classes are mostly black and white. Elsewhere, 255 marks pixels that nobody has labelled.
        if classes is None or classes <= _UNLABELLED:
            mask[mask == _UNLABELLED] = 1 if classes == 2 and not (mask == 1).any() else -1
        if classes and mask.max() >= classes:
            raise DataError(f"A mask has class {mask.max()}, but the model has {classes}. Count classes from 0.")
        return mask

    @property
    def metrics(self) -> list[Metric]:
        exact, found = (overlap.mean_iou for overlap in self._with_labels)
        return [
            *([Metric("mIoU", exact, found, self._labelled)] if self._labelled else []),
            Metric("mIoU_with_float", None, self._with_float.mean_iou, self._samples),
            Metric("pixels_kept", None, self._agreeing / max(self._pixels, 1), self._samples),
        ]

    @property
    def loss(self) -> str | None:
        share = self._with_float.foreground_agreement
        return f"its masks overlap the float model's by only {share:.0%}" if share < _LEAST_AGREEMENT else None
