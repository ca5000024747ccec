"""Finds out, by running the model, whether axis 0 counts samples that can be run apart. ONNX does not say."""

import functools
import math
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from vaikit.frontends.bindings import load_function
from vaikit.frontends.onnx.inputs import BATCH
from vaikit.ir.nodes import bodies_of, static_shape
from vaikit.ir.sessions import plain_session
from vaikit.ir.subgraphs import Subgraph, cpu_model, split_at_python_nodes
from vaikit.records import Note

Arrays = dict[str, np.ndarray]

# For sizes that stay unknown: enough for most images, and then for most sound.
_TRIAL_SIZES = (32, 224, 16000)
_MOST_GUESSED_VALUES = 2**21
# A loop may never end on made-up inputs.
_LOOP_SECONDS = 10
_TOLERANCE = 1e-3
_ONLY_COMPILED = "so `run` takes only the batch size that it is compiled for, which --shape sets."


@dataclass(frozen=True)
class Samples:
    batched: Collection[str] = ()
    """The inputs and outputs whose axis 0 counts samples."""
    independent: bool = False
    notes: tuple[Note, ...] = ()


class Trial:
    """Runs a model on made-up inputs. A failure is an answer too, and gives None."""

    def __init__(self, model: ir.Model, bound: Mapping[ir.Node, str]) -> None:
        self.graph, self._model, self._bound = model.graph, model, bound
        self._timed_out = False

    def feeds(self, batched: Collection[str], count: int, unknown_size: int) -> Arrays | None:
        """Whole numbers are 0 or 1, which serve as indices and as masks. Vectors of them, most often lengths, are 1."""
        random, feeds = np.random.default_rng(0), {}
        for value in self.graph.inputs:
            if value.shape is None or value.dtype is None:
                return None
            shape = [size if isinstance(size, int) else 1 if size == BATCH else unknown_size for size in value.shape]
            guessed = any(not isinstance(size, int) and size != BATCH for size in value.shape)
            if guessed and math.prod(shape) > _MOST_GUESSED_VALUES:
                return None
            if value.name in batched:
                shape[0] = count
            content: np.ndarray = random.uniform(0.1, 1, shape)
            if not value.dtype.is_floating_point():
                content = content > (0.3 if len(shape) > 1 else 0)
            elif value.name in batched:
                content[1::2] /= 4  # Samples of the same noise would look alike once pooled.
            feeds[str(value.name)] = np.asarray(content, value.dtype.numpy())
        return feeds

    def run(self, feeds: Arrays | None, batched: Collection[str], rows: Sequence[int]) -> Arrays | None:
        if feeds is None or self._timed_out:
            return None
        values = feeds | _rows({name: feeds[name] for name in batched}, rows)
        try:
            for part, call in self._steps:
                results = call({str(value.name): values[str(value.name)] for value in part.inputs})
                values.update(zip((str(value.name) for value in part.outputs), results, strict=True))
            return {str(value.name): np.asarray(values[str(value.name)]) for value in self.graph.outputs}
        except Exception:  # onnxruntime's errors have no common base, and a user's function may raise any.
            return None

    @functools.cached_property
    def _steps(self) -> list[tuple[Subgraph, Callable[[Arrays], Sequence[np.ndarray]]]]:
        return [
            (part, functools.partial(_call_python, part, load_function(self._bound[part.nodes[0]])))
            if part.nodes[0] in self._bound
            else (part, functools.partial(self._call_session, part, plain_session(cpu_model(part))))
            for part in split_at_python_nodes(self._model)
        ]

    def _call_session(self, part: Subgraph, session: Any, feeds: Arrays) -> Sequence[np.ndarray]:
        options = onnxruntime.RunOptions()
        options.log_severity_level = 4
        timer = threading.Timer(_LOOP_SECONDS, setattr, (options, "terminate", True))
        if any(map(bodies_of, part.nodes)):
            timer.start()
        try:
            return session.run(None, feeds, options)
        finally:
            timer.cancel()
            self._timed_out = options.terminate


def _call_python(part: Subgraph, function: Callable[..., Any], feeds: Arrays) -> list[np.ndarray]:
    (node,) = part.nodes
    given = [
        feeds[str(each.name)] if each.const_value is None else each.const_value.numpy() for each in node.inputs if each
    ]
    returned = function(*(array.copy() for array in given))
    results = dict(zip(node.outputs, returned if isinstance(returned, tuple | list) else [returned], strict=True))
    return [np.asarray(results[value], (value.dtype or ir.DataType.FLOAT).numpy()) for value in part.outputs]


def open_batch(trial: Trial, inputs: Collection[str]) -> Samples:
    """Two samples together must give what each gives alone."""
    for unknown_size in _TRIAL_SIZES:
        feeds = trial.feeds(inputs, 2, unknown_size)
        if (first := trial.run(feeds, inputs, [0])) and (second := trial.run(feeds, inputs, [1])):
            break
    else:
        return Samples(inputs, notes=(Note(f"The model does not run on made-up inputs, {_ONLY_COMPILED}"),))
    # A model that was traced with one sample often fails on two. One by one is then all that two can mean.
    together = trial.run(feeds, inputs, [0, 1])
    outputs = [
        name for name in first if first[name].shape[:1] == (1,) and (not together or together[name].shape[:1] == (2,))
    ]
    batched = {*inputs, *outputs}
    if len(outputs) < len(first):
        return Samples(batched)
    if not together or (_agree(first, _rows(together, [0])) and _agree(second, _rows(together, [1]))):
        return Samples(batched, independent=True)
    if not _agree(first, trial.run(feeds, inputs, [0]) or first):  # It draws random numbers, so only shapes can tell.
        return Samples(batched, independent=True)
    return Samples(batched, notes=(Note(f"A sample's result depends on the others in its batch, {_ONLY_COMPILED}"),))


def fixed_batch(trial: Trial) -> Samples:
    """Samples that move along by one place, beside a new one, must give what they gave."""
    graph = trial.graph
    leading = {str(value.name): value.shape[0] for value in graph.inputs if value.shape and len(value.shape) > 1}
    size = next(iter(leading.values()), None)
    if not isinstance(size, int) or size < 1:
        return Samples()
    inputs = [name for name, count in leading.items() if count == size]
    inputs += [str(value.name) for value in graph.inputs if size > 1 and static_shape(value) == (size,)]
    outputs = [str(value.name) for value in graph.outputs if value.shape and value.shape[0] == size]
    each_has_one = len(outputs) == len(graph.outputs)
    if size == 1:
        return Samples({*inputs, *outputs}, each_has_one)
    feeds = trial.feeds(inputs, size + 1, _TRIAL_SIZES[0]) if each_has_one else None
    first, second = (trial.run(feeds, inputs, range(start, start + size)) for start in (0, 1))
    if first and second and _agree(_rows(first, range(1, size)), _rows(second, range(size - 1))):
        return Samples({*inputs, *outputs}, independent=True)
    return Samples()


def _rows(arrays: Arrays, rows: Sequence[int]) -> Arrays:
    return {name: array[list(rows)] for name, array in arrays.items()}


def _agree(first: Arrays, second: Arrays) -> bool:
    for name, one in first.items():
        other = second[name]
        peak = np.abs(one[np.isfinite(one)]).max(initial=0) if one.dtype.kind == "f" else 0
        if one.shape != other.shape or not np.allclose(one, other, rtol=0, atol=_TOLERANCE * peak, equal_nan=True):
            return False
    return True
