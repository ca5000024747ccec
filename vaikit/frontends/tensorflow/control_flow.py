"""Builds ONNX Loop and If nodes from Python functions of values."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.tensorflow.raw_graph import RawGraph, Scope, Shape, Spec, Tensor
from vaikit.frontends.tensorflow.values import CarriedType, Value

LoopStep = Callable[[list[Value]], list[Value]]
LoopTest = Callable[[list[Value]], Value]

_SHAPE_ERRORS = (ValueError, tf.errors.OpError, UnsupportedError)


def _specs(forms: Sequence[CarriedType]) -> list[Spec]:
    return [spec for form in forms for spec in form.specs]


def _split(builder: RawGraph, forms: Sequence[CarriedType], values: Sequence[Value]) -> list[Tensor]:
    return [tensor for form, value in zip(forms, values, strict=True) for tensor in form.split(builder, value)]


def _values(forms: Sequence[CarriedType], tensors: Sequence[Tensor]) -> list[Value]:
    remaining = iter(tensors)
    return [form.value([next(remaining) for _ in form.specs]) for form in forms]


def _truth(builder: RawGraph, value: Value) -> Tensor:
    tensor = builder.tensor(value)
    return tf.cast(tensor if tensor.shape.rank == 0 else tf.reshape(tensor, []), tf.bool)


def loop(
    builder: RawGraph, first: list[Value], test: LoopTest, step: LoopStep, declared: Sequence[Shape] = ()
) -> list[Value]:
    """Builds `while test(values): values = step(values)`.

    The step is built again until the shapes that it is given cover those that it gives back, so a dimension is unknown
    only if it really changes.
    """
    start = test(first)
    if isinstance(start, np.ndarray) and not start.any():
        return first
    forms = [CarriedType.of(value) for value in first]
    while True:
        body = Scope()
        with builder.at(body):
            counters = [builder.placeholder(tf.int64, []), builder.placeholder(tf.bool, [])]
            carried = [builder.placeholder(*spec) for spec in _specs(forms)]
            try:
                results = step(_values(forms, carried))
                wider = [form.joined(CarriedType.of(result)) for form, result in zip(forms, results, strict=True)]
            except _SHAPE_ERRORS:
                # A branch that the first iteration does not take need not fit that iteration's shapes.
                wider = [form.within(shape) for form, shape in zip(forms, declared, strict=False)]
                wider += forms[len(wider) :]
                if wider == forms:
                    raise
            if wider == forms:
                body.inputs = counters + carried
                body.outputs = [_truth(builder, test(results)), *_split(builder, forms, results)]
                break
        forms = wider
    inputs = [None, _truth(builder, start), *_split(builder, forms, first)]
    return _values(forms, builder.node("Loop", inputs, _specs(forms), body=body))


def choose(
    builder: RawGraph, condition: Value, if_true: Callable[[], list[Value]], if_false: Callable[[], list[Value]]
) -> list[Value]:
    if isinstance(condition, np.ndarray):
        return if_true() if condition.any() else if_false()
    scopes, results = (Scope(), Scope()), []
    for scope, branch in zip(scopes, (if_true, if_false), strict=True):
        with builder.at(scope):
            results.append(branch())
    forms = [CarriedType.of(one).joined(CarriedType.of(other)) for one, other in zip(*results, strict=True)]
    for scope, values in zip(scopes, results, strict=True):
        with builder.at(scope):
            scope.outputs = _split(builder, forms, values)
    inputs = [_truth(builder, condition)]
    return _values(forms, builder.node("If", inputs, _specs(forms), then_branch=scopes[0], else_branch=scopes[1]))
