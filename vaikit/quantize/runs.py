"""Running a model over a stream of samples."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from vaikit.ir.nodes import static_shape
from vaikit.reference.executors import Feeds, FloatExecutor, Observer
from vaikit.reference.stages import Stack

Item = TypeVar("Item")
Ranges = dict[str, tuple[float, float]]

_RANGES = "vaikit.input_ranges"
_CHUNK_VALUES = 1 << 19
_LARGEST_CHUNK = 64


def largest_tensor(graph: ir.Graph) -> int:
    """Returns the number of values in the largest computed tensor that has a static shape."""
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    return max(1, *(math.prod(static_shape(value) or ()) for value in values))


def chunks(executor: FloatExecutor, items: Iterable[Item]) -> Iterator[list[Item]]:
    """Groups as many calls as stay in the processor's cache, unless each needs the state of the last."""
    size = 1 if executor.states else min(max(1, _CHUNK_VALUES // largest_tensor(executor.graph)), _LARGEST_CHUNK)
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


class Stream:
    """A stream runs chunk after chunk, and carries a stateful model's state from each call to the next."""

    def __init__(self, executor: FloatExecutor) -> None:
        self._executor = executor
        self._state: dict[str, np.ndarray] = {}

    def with_state(self, feeds: Feeds) -> Feeds:
        return {**feeds, **self._state}

    def run(self, chunk: Sequence[Feeds], observe: Observer | None = None) -> dict[str, Stack]:
        with np.errstate(over="ignore", invalid="ignore"):
            results = self._executor.run_many([self.with_state(feeds) for feeds in chunk], observe)
        self._state = {state.input: results[state.output][-1] for state in self._executor.states}
        return results


class Reservoir:
    """A reservoir keeps a seeded, even draw of at most `size` from a stream of calls."""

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
    """Returns the least and the greatest calibration value of each real-valued input of a quantized model."""
    return {name: (low, high) for name, (low, high) in json.loads(model.metadata_props.get(_RANGES, "{}")).items()}


def set_calibrated_ranges(model: ir.Model, ranges: Ranges) -> None:
    model.metadata_props[_RANGES] = json.dumps(ranges)
