"""Running a model over a stream of samples."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from vaikit.ir.interface import interface_of
from vaikit.ir.nodes import static_shape
from vaikit.reference.executors import Feeds, FloatExecutor, Observer
from vaikit.reference.stages import Stack

Item = TypeVar("Item")
Ranges = dict[str, tuple[float, float]]

_RANGES = "vaikit.input_ranges"
_CHUNK_VALUES = 1 << 19
_LARGEST_CHUNK = 64


def largest_tensor(model: ir.Model) -> int:
    """In values, of those that are computed and have a static shape."""
    values = (*model.graph.inputs, *(value for node in model.graph for value in node.outputs))
    return max(1, *(math.prod(static_shape(value) or ()) for value in values))


def chunks(model: ir.Model, items: Iterable[Item]) -> Iterator[list[Item]]:
    """As many calls together as stay in the processor's cache; one at a time if each needs the state of the last."""
    size = 1 if interface_of(model).states else min(max(1, _CHUNK_VALUES // largest_tensor(model)), _LARGEST_CHUNK)
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


class Stream:
    """Runs chunk after chunk, and carries a stateful model's state from each call to the next."""

    def __init__(self, executor: FloatExecutor) -> None:
        self._executor = executor
        self._states = interface_of(executor.model).states
        self._state: dict[str, np.ndarray] = {}

    def with_state(self, feeds: Feeds) -> Feeds:
        return {**feeds, **self._state}

    def run(self, chunk: Sequence[Feeds], observe: Observer | None = None) -> dict[str, Stack]:
        with np.errstate(over="ignore", invalid="ignore"):
            results = self._executor.run_many([self.with_state(feeds) for feeds in chunk], observe)
        self._state = {state.input: results[state.output][-1] for state in self._states}
        return results


class Reservoir:
    """A seeded, even draw of at most `size` from a stream of calls."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._kept: list[Feeds] = []
        self._seen = 0
        self._random = np.random.default_rng(0)

    def offer(self, feeds: Feeds) -> None:
        self._seen += 1
        if len(self._kept) < self._size:
            self._kept.append(feeds)
        elif (slot := self._random.integers(self._seen)) < self._size:
            self._kept[slot] = feeds

    def shuffled(self) -> list[Feeds]:
        return [self._kept[index] for index in self._random.permutation(len(self._kept))]


def widen_ranges(ranges: Ranges, feeds: Mapping[str, np.ndarray]) -> None:
    for name, array in feeds.items():
        if array.dtype.kind == "f" and array.size:
            low, high = ranges.get(name, (math.inf, -math.inf))
            ranges[name] = (min(low, float(array.min())), max(high, float(array.max())))


def calibrated_ranges(model: ir.Model) -> Ranges:
    """The least and the greatest calibration value of each real-valued input of a quantized model."""
    return {name: (low, high) for name, (low, high) in json.loads(model.metadata_props.get(_RANGES, "{}")).items()}


def set_calibrated_ranges(model: ir.Model, ranges: Ranges) -> None:
    model.metadata_props[_RANGES] = json.dumps(ranges)
