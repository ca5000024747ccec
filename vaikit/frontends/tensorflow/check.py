"""Holds a converted model to TensorFlow's outputs, under a time limit."""

import contextlib

import numpy as np

from vaikit.errors import ModelError
from vaikit.frontends.agreement import as_real, difference, draws_random_numbers
from vaikit.frontends.tensorflow.conversion import Converted
from vaikit.frontends.tensorflow.probes import ReferenceRun
from vaikit.frontends.tensorflow.reference import Arrays, NoAnswerError, TensorFlowReference
from vaikit.ir.nodes import known_shape
from vaikit.reference import FloatExecutor

_RETRY_SEEDS = (1, 2)


def check(
    converted: Converted, reference: TensorFlowReference, probe: ReferenceRun, tolerance: float, seconds: float
) -> None:
    """One tie in a search, or one value on a threshold, can part two right answers, so a failure is tried again."""
    calls = 2 if converted.states else 1  # The second call shows the state.
    is_random = draws_random_numbers(converted.model)

    def fault(executor: FloatExecutor, feeds: Arrays, expected: Arrays | None = None) -> str | None:
        expected = reference.run(feeds, calls) if expected is None or calls > 1 else expected
        for (name, array), found in zip(expected.items(), _run(executor, converted, feeds, calls), strict=False):
            found = found[..., 0] + 1j * found[..., 1] if array.dtype.kind == "c" else found
            is_comparable = not is_random or array.ndim != found.ndim
            if is_comparable and (text := difference(array, found, tolerance)):
                return f"On trial inputs, its output {name!r} {text}."
        return None

    try:
        executor = FloatExecutor(converted.model, seconds)
        first = fault(executor, probe.feeds, probe.outputs)
        retries = (fault(executor, probe.recipe.draw(converted.inputs, seed)) for seed in _RETRY_SEEDS)
        with contextlib.suppress(NoAnswerError):
            if first is None or not any(retries):
                return
    except ModelError as error:
        raise _wrong(str(error)) from error
    raise _wrong(str(first))


def _run(executor: FloatExecutor, converted: Converted, feeds: Arrays, calls: int) -> list[np.ndarray]:
    fed = {name: as_real(array) for name, array in feeds.items()}
    for value in converted.model.graph.inputs[len(feeds) :]:
        assert value.dtype is not None
        fed[str(value.name)] = np.zeros(known_shape(value), value.dtype.numpy())
    for _ in range(calls):
        results = executor.run(fed)
        fed |= {state.input: results[state.output] for state in converted.states}
    return [results[str(value.name)] for value in converted.model.graph.outputs]


def _wrong(what: str) -> ModelError:
    return ModelError(
        f"The converted model does not agree with TensorFlow. {what} To find the node at fault, cut the model with "
        "--outputs; --bind NODE=file.py:function can then replace it."
    )
