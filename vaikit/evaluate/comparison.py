"""Runs a model beside the one that was imported, and gathers every measure of the difference between their outputs."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from vaikit.data.samples import Batch
from vaikit.errors import DataError
from vaikit.evaluate.classification import Scoreboard
from vaikit.evaluate.detection import DetectionScore
from vaikit.evaluate.heads import is_probability
from vaikit.evaluate.layouts import evident_detector
from vaikit.evaluate.outputs import OutputComparison
from vaikit.evaluate.segmentation import SegmentationScore
from vaikit.ir.interface import interface_of
from vaikit.quantize.comparison import COLLAPSE_DB
from vaikit.quantize.runs import Stream, chunks
from vaikit.records import Metric
from vaikit.reference import FloatExecutor
from vaikit.runtime import Arrays, Json
from vaikit.runtime.data.images import FrameFit, image_axes
from vaikit.runtime.frames.predictor import PARTS
from vaikit.runtime.frames.results import one_sample

UserMetric = Callable[[dict[str, Any], Any], float | Mapping[str, float]]

_SCORES: dict[str, type[DetectionScore | SegmentationScore]] = {"detect": DetectionScore, "segment": SegmentationScore}
_FEWEST_CLASSIFIED = 16
_LEAST_AGREEMENT = 2 / 3


class ModelComparison:
    """A ModelComparison measures `other` against `imported`. Without a task, it still recognizes a plain detector."""

    def __init__(
        self, imported: FloatExecutor, other: FloatExecutor, task: Json | None, metric: UserMetric | None = None
    ) -> None:
        self._imported, self._other, self._streams = imported, other, (Stream(imported), Stream(other))
        self.task, self._metric = task, metric
        self._ports = interface_of(imported.model).outputs
        self.outputs = OutputComparison(imported.model)
        thresholds = {port.name: 0.5 * is_probability(imported.model, port.name) for port in self._ports}
        self.scoreboard = Scoreboard(thresholds)
        self._score: DetectionScore | SegmentationScore | None = None
        self._kept: list[tuple[Arrays, Arrays, Any]] = []
        self.samples = self.labelled = 0

    def add(
        self, batches: Iterable[Batch], observe: Callable[[Batch, Mapping[str, np.ndarray]], None] | None = None
    ) -> None:
        """Runs both models. `observe` sees each batch, and its feeds with the state that the float model had."""
        for chunk in chunks(self._other, batches):
            for batch in chunk if observe else ():
                observe(batch, self._streams[0].with_state(batch.feeds))  # type: ignore[misc]
            results = [stream.run([batch.feeds for batch in chunk]) for stream in self._streams]
            for call, batch in enumerate(chunk):
                outputs = ({port.name: np.asarray(each[port.name][call]) for port in self._ports} for each in results)
                self._add_call(batch, *outputs)

    def _add_call(self, batch: Batch, exact: Arrays, found: Arrays) -> None:
        if not self.samples:
            self.task = self.task or evident_detector(self._imported.model, batch.feeds, lambda _: exact)
            if self.task and self.task["kind"] in _SCORES:
                self._score = _SCORES[self.task["kind"]](self.task)
        self.outputs.add(exact, found)
        for index, sample in enumerate(batch.samples):
            if isinstance(sample.label, DataError):
                raise sample.label
            self.samples += 1
            self.labelled += sample.label is not None
            first, second = (one_sample(outputs, index, batch.size) for outputs in (exact, found))
            # The user's own metric may have labels of another form. Each scorer checks a label last of all.
            with contextlib.suppress(*[DataError] * bool(self._metric)):
                if self._score:
                    self._score.add(first, second, sample.fit or _unfitted(batch), sample.label)
                else:
                    self.scoreboard.add(first, second, None if self._metric and not self.task else sample.label)
            if self._metric:
                self._kept.append((first, second, sample.label))

    def metrics(self) -> tuple[Metric, ...]:
        own = self._score.metrics if self._score else []
        if self._metric:
            *sides, labels = zip(*self._kept, strict=True)
            given = _joined([np.asarray(label)[None] if _is_plain(label) else label for label in labels])
            outputs = ({name: _joined([each[name] for each in side]) for name in side[0]} for side in sides)
            exact, found = (_named(self._metric(each, given if self.labelled else None)) for each in outputs)
            own += [Metric(name, exact[name], found[name], self.samples, is_share=False) for name in exact]
        return tuple(own)

    def losses(self, with_parts: bool = True) -> list[str]:
        """Words each way in which the other model has collapsed. A task's own measure overrules its outputs' SQNR."""
        worst, losses = self.outputs.worst(with_parts), list[str]()
        agreement = self.scoreboard.agreement or 0
        if self.task and self._score:
            losses += filter(None, [self._score.loss])
            for part in filter(None, map(self.task.get, PARTS if self._score.can_judge else ())):
                worst.pop(part["output"], None)
        elif self.task and self.samples >= _FEWEST_CLASSIFIED and agreement < _LEAST_AGREEMENT:
            losses.append(f"it chooses the float model's class for only {agreement:.0%} of samples")
        low = ((name, sqnr) for name, sqnr in worst.values() if sqnr < COLLAPSE_DB)
        return losses + [f"output {name!r} is only {sqnr:.1f} dB above its quantization error" for name, sqnr in low]


def _unfitted(batch: Batch) -> FrameFit:
    """An array that is prepared already is its own frame."""
    height, width, *_ = image_axes(next(iter(batch.feeds.values())).shape) or (1, 1)
    return FrameFit((width or 1, height or 1), (width or 1, height or 1))


def _is_plain(label: Any) -> bool:
    return hasattr(label, "__array__") or isinstance(label, int | float)


def _joined(pieces: list[Any]) -> Any:
    """Joins arrays of one shape along axis 0, and leaves anything else as a list."""
    if all(isinstance(piece, np.ndarray) for piece in pieces) and len({piece.shape for piece in pieces}) == 1:
        return np.concatenate([np.atleast_1d(piece) for piece in pieces])
    return pieces


def _named(result: Any) -> dict[str, float]:
    values = result if isinstance(result, Mapping) else {"metric": result}
    try:
        return {str(name): float(value) for name, value in values.items()}
    except (TypeError, ValueError) as error:
        raise DataError(f"The metric must return a number, or a dict of numbers: {error}.") from error
