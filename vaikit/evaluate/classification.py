"""Counts how often a classifier's scores agree with the labels, and with the float model's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vaikit.errors import DataError
from vaikit.records import Metric
from vaikit.runtime import Arrays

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


def holds_scores(output: np.ndarray) -> bool:
    """Tells whether a sample's output is one row of real numbers."""
    return output.dtype.kind == "f" and output.size > 0 and output.size in (1, *output.shape)


class Scoreboard:
    """A Scoreboard scores the first output that gives a sample one row of real numbers.

    A single number is a yes or a no, which turns at that output's threshold.
    """

    def __init__(self, thresholds: Mapping[str, float]) -> None:
        self._thresholds = thresholds
        self.classes = 0
        self.labelled = 0
        self._samples = 0
        self._agreeing = 0
        self._hits = np.zeros((len(_KS), 2), int)

    def add(self, exact: Arrays, found: Arrays, label: Any) -> None:
        """Scores one sample. Labels that are no class numbers or scores, such as masks or dicts, are passed over."""
        name = next((name for name in self._thresholds if name in exact and holds_scores(exact[name])), None)
        if name is None or exact[name].shape != found[name].shape:
            return
        scores = np.stack([exact[name].ravel(), found[name].ravel()])
        if scores.shape[1] == 1:
            scores = np.concatenate([np.full_like(scores, self._thresholds[name]), scores], 1)
        self.classes = scores.shape[1]
        # Equal scores, which int8 makes common, go to the first class, as argmax has it.
        orders = np.argsort(-scores, axis=1, kind="stable")
        self._samples += 1
        self._agreeing += int(orders[0, 0] == orders[1, 0])
        if label is not None and not isinstance(label, Mapping) and np.squeeze(label).ndim < 2:
            ranks = (orders == _class_number(label, self.classes)).argmax(1)
            self.labelled += 1
            self._hits += ranks < np.array(_KS)[:, None]

    @property
    def metrics(self) -> list[Metric]:
        kept = [] if self.agreement is None else [Metric("classes_kept", None, self.agreement, self._samples)]
        return [*self.top_k.values(), *kept]

    @property
    def top_k(self) -> dict[int, Metric]:
        if not self.labelled:
            return {}
        shares = zip(_KS, (self._hits / self.labelled).tolist(), strict=True)
        return {k: Metric(f"top{k}", exact, found, self.labelled) for k, (exact, found) in shares if k < self.classes}

    @property
    def agreement(self) -> float | None:
        return self._agreeing / self._samples if self._samples else None
