"""Counts how often a classifier's scores agree with the labels, and with the float model's."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vaikit.errors import DataError
from vaikit.records import TopK
from vaikit.reference.stages import Stack

_KS = (1, 5)
_REMEDY = "Give one class number, counted from 0, or one one-hot row for each sample."


def _class_number(label: Any, classes: int) -> int:
    values = np.ravel(label)
    if values.dtype.kind in "biuf":
        if values.size == classes:
            return int(values.argmax())
        if values.size == 1 and 0 <= values[0] < classes and values[0] == int(values[0]):
            return int(values[0])
    found = repr(values[0].item()) if values.size == 1 and values.dtype.kind != "O" else f"of {values.size} values"
    raise DataError(f"A label is {found}, but the model tells {classes} classes apart. {_REMEDY}")


class Scoreboard:
    """Scores the first output that gives each sample one row of real numbers. A single number is a yes or a no."""

    def __init__(self, thresholds: Mapping[str, float], per_call: int) -> None:
        self._thresholds, self._per_call = thresholds, per_call
        self.classes = 0
        self.labelled = 0
        self._samples = 0
        self._agreeing = 0
        self._hits = np.zeros((len(_KS), 2), int)

    def add(self, exact: Mapping[str, Stack], found: Mapping[str, Stack], call: int, labels: Sequence[Any]) -> None:
        name = next((name for name in self._thresholds if self._holds_scores(exact[name][call])), None)
        if name is None or exact[name][call].shape != found[name][call].shape:
            return
        scores = np.stack([exact[name][call], found[name][call]]).reshape(2, self._per_call, -1)
        if scores.shape[2] == 1:
            scores = np.concatenate([np.full_like(scores, self._thresholds[name]), scores], 2)
        self.classes = scores.shape[2]
        # Equal scores, which int8 makes common, go to the first class, as argmax has it.
        orders = np.argsort(-scores, axis=2, kind="stable")
        for sample, label in enumerate(labels):
            self._samples += 1
            self._agreeing += int(orders[0, sample, 0] == orders[1, sample, 0])
            if label is not None:
                self.labelled += 1
                ranks = (orders[:, sample] == _class_number(label, self.classes)).argmax(1)
                self._hits += ranks < np.array(_KS)[:, None]

    def _holds_scores(self, output: np.ndarray) -> bool:
        if output.dtype.kind != "f" or not output.size or output.size % self._per_call:
            return False
        return output.size // self._per_call in (1, *output.shape[self._per_call > 1 :])

    @property
    def top_k(self) -> tuple[TopK, ...]:
        if not self.labelled:
            return ()
        shares = (self._hits / self.labelled).tolist()
        return tuple(TopK(k, *share) for k, share in zip(_KS, shares, strict=True) if k < self.classes)

    @property
    def agreement(self) -> float | None:
        return self._agreeing / self._samples if self._samples else None
