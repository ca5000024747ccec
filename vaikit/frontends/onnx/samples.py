"""Finds out, by running the model, whether axis 0 counts samples that can be run apart. ONNX does not say."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.ir.nodes import static_shape
from vaikit.reference import FloatExecutor
from vaikit.transforms.simplify import infer_shapes

Arrays = dict[str, np.ndarray]

# For sizes that stay unknown: enough for most images, and then for most sound.
_TRIAL_SIZES = (32, 224, 16000)
_LARGEST_TRIAL_INPUT = 2**23
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Samples:
    batched: Collection[ir.Value]
    """The inputs and outputs whose axis 0 counts samples."""
    independent: bool
    remark: str = ""


def try_samples(model: ir.Model, open_batches: Mapping[ir.Value, int | None]) -> Samples:
    """`open_batches` has the inputs whose batch the file leaves open, and the size that it will have."""
    graph = model.graph
    if open_batches:
        return _open_batch(model, list(open_batches))
    leading = {value: value.shape[0] for value in graph.inputs if value.shape is not None and len(value.shape) > 1}
    size = next(iter(leading.values()), None)
    inputs = [value for value, count in leading.items() if count == size]
    if not isinstance(size, int):
        return Samples((), False)
    if size == 1:  # Then running them one by one is all that several samples can mean.
        return _single_samples(graph, inputs)
    return _fixed_batch(model, inputs, size)


def _single_samples(graph: ir.Graph, inputs: Sequence[ir.Value]) -> Samples:
    infer_shapes(graph)
    outputs = [value for value in graph.outputs if value.shape and value.shape[0] == 1]
    return Samples({*inputs, *outputs}, len(outputs) == len(graph.outputs))


def _open_batch(model: ir.Model, inputs: Sequence[ir.Value]) -> Samples:
    """Two samples together must give what each gives alone."""
    trial = _Trial(model, inputs)
    for unknown_size in _TRIAL_SIZES:
        feeds = trial.feeds(2, unknown_size)
        alone = [trial.run(feeds, [index]) for index in (0, 1)]
        if alone[0] is not None and alone[1] is not None:
            break
    else:
        return Samples(
            inputs, False, "The model would not run on trial inputs, so `run` takes only the compiled batch."
        )
    together = trial.run(feeds, [0, 1])
    outputs = [
        value
        for value in model.graph.outputs
        if alone[0][str(value.name)].shape[:1] == (1,) and (together is None or len(together[str(value.name)]) == 2)
    ]
    batched = {*inputs, *outputs}
    if len(outputs) < len(model.graph.outputs):
        return Samples(batched, False)
    # A model that was traced with one sample often fails on two, though its input says otherwise.
    if together is None or all(_agree(_rows(together, [index]), alone[index] or {}) for index in (0, 1)):
        return Samples(batched, True)
    if not _agree(trial.run(feeds, [0]) or {}, alone[0]):  # It draws random numbers, so only shapes can tell.
        return Samples(batched, True)
    return Samples(batched, False, "The model mixes the samples of a batch, so `run` takes only the compiled batch.")


def _fixed_batch(model: ir.Model, inputs: Sequence[ir.Value], size: int) -> Samples:
    """Samples that move along by one place, beside a new one, must give what they gave."""
    trial = _Trial(model, inputs)
    feeds = trial.feeds(size + 1, _TRIAL_SIZES[0])
    first, second = trial.run(feeds, range(size)), trial.run(feeds, range(1, size + 1))
    if (
        first is None
        or second is None
        or any(each.shape[:1] != (size,) for each in (*first.values(), *second.values()))
    ):
        return Samples((), False)
    if not _agree(_rows(first, range(1, size)), _rows(second, range(size - 1))):
        return Samples((), False)
    return Samples({*inputs, *model.graph.outputs}, True)


class _Trial:
    def __init__(self, model: ir.Model, batched: Sequence[ir.Value]) -> None:
        self._inputs, self._batched = model.graph.inputs, batched
        try:
            self._executor: FloatExecutor | None = FloatExecutor(model)
        except ModelError:
            self._executor = None

    def feeds(self, count: int, unknown_size: int) -> Arrays | None:
        """Whole numbers are 0 or 1, which serve as indices and as masks."""
        random, feeds = np.random.default_rng(0), {}
        for value in self._inputs:
            if value.shape is None or value.dtype is None:
                return None
            shape = [
                size if isinstance(size, int) else 1 if str(size) == "batch" else unknown_size for size in value.shape
            ]
            if value in self._batched:
                shape[0] = count
            if math.prod(shape) > _LARGEST_TRIAL_INPUT * (1 if static_shape(value) is None else count):
                return None
            drawn = random.uniform(0.1, 1, shape) if value.dtype.is_floating_point() else random.random(shape) < 0.8
            if len(shape) < 2 and not value.dtype.is_floating_point():  # Most likely lengths.
                drawn = np.ones(shape)
            feeds[str(value.name)] = np.asarray(drawn, value.dtype.numpy())
        return feeds

    def run(self, feeds: Arrays | None, rows: Sequence[int]) -> Arrays | None:
        if feeds is None or self._executor is None:
            return None
        chosen = {str(value.name): feeds[str(value.name)][list(rows)] for value in self._batched}
        try:
            return self._executor.run(feeds | chosen)
        except ModelError:
            return None


def _rows(arrays: Arrays, rows: Sequence[int]) -> Arrays:
    return {name: array[list(rows)] for name, array in arrays.items()}


def _agree(first: Arrays, second: Arrays) -> bool:
    for name, one in first.items():
        other = second[name]
        if one.shape != other.shape:
            return False
        peak = np.abs(one[np.isfinite(one)].astype(np.float64)).max(initial=0) if one.dtype.kind == "f" else 0
        if not np.allclose(one, other, rtol=0, atol=_TOLERANCE * peak, equal_nan=True):
            return False
    return True
