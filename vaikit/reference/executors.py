"""Whole models, in float and in the DPU's arithmetic."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import DataError
from vaikit.ir import ops
from vaikit.ir.circuits import circuit_of
from vaikit.ir.interface import State, interface_of
from vaikit.ir.metadata import is_on_dpu, placed_position, real_constant
from vaikit.ir.nodes import computed_inputs, dpu_op, known_shape, numpy_type
from vaikit.ir.steps import dpu_tensor, steps_of
from vaikit.reference.exact import chained, circuit_table, look_up, prepare
from vaikit.reference.stages import Stack, Stage, as_batch, as_stack, plan_stages, stack
from vaikit.runtime import dequantize, quantize

Feeds = Mapping[str, np.ndarray]
Watcher = Callable[[ir.Graph, Feeds], None]
Observer = Callable[[ir.Value, Stack], None]


def _exact_kernel(node: ir.Node) -> Callable[[Sequence[np.ndarray | None]], np.ndarray]:
    op, output = dpu_op(node), node.outputs[0]
    if isinstance(op, ops.Pointwise):
        # One look-up is much quicker than the circuit's passes, which have made the table.
        (source,) = computed_inputs(node)
        table = circuit_table(circuit_of(output), op, placed_position(source), placed_position(output))
        return lambda inputs: look_up(table, np.asarray(inputs[0]))
    steps = steps_of(node, cache(dpu_tensor))
    if len(steps) == 1:
        return prepare(steps[0])
    run = chained(steps)
    return lambda inputs: run(np.asarray(inputs[0]))


def exact_stage(stage: Stage) -> Stage:
    """Returns a quantized node's stage, which takes and gives whole numbers instead of real values."""
    node = stage.dpu_node
    assert node is not None
    kernel = _exact_kernel(node)

    def run(stacks: Sequence[Stack], count: int) -> list[Stack]:
        given: dict[ir.Value | None, np.ndarray] = {
            value: as_batch(samples).astype(np.float32, copy=False)
            for value, samples in zip(stage.inputs, stacks, strict=True)
        }
        return [as_stack(kernel([given.get(value) for value in node.inputs]), count)]

    return Stage(stage.inputs, stage.outputs, run, node)


def integers_of(value: ir.Value, held: Stack) -> np.ndarray:
    """Running a quantized model holds whole numbers for what the DPU makes, and real values for the rest."""
    return np.asarray(held) if is_on_dpu(value.producer()) else quantize(np.asarray(held), placed_position(value))


def reals_of(value: ir.Value, held: Stack) -> Stack:
    return dequantize(np.asarray(held), placed_position(value)) if is_on_dpu(value.producer()) else held


def as_held(feeds: Mapping[ir.Value, Stack]) -> dict[ir.Value, Stack]:
    """A body is fed real values, even for what it captures from a DPU node outside, which is held as whole numbers."""
    return {
        value: quantize(np.asarray(fed), placed_position(value)) if is_on_dpu(value.producer()) else fed
        for value, fed in feeds.items()
    }


def run_quantized(stage: Stage, values: Mapping[ir.Value, Stack], count: int) -> list[Stack]:
    """Runs one stage of a quantized model. On the DPU, that must be an `exact_stage`."""
    convert = integers_of if is_on_dpu(stage.dpu_node) else reals_of
    return stage.run([convert(value, values[value]) for value in stage.inputs], count)


class FloatExecutor:
    """The executor runs a model of any stage without rounding its activations. Feeds and results go by name."""

    def __init__(
        self, model: ir.Model, seconds: float = 120, *, body: ir.Graph | None = None, watch: Watcher | None = None
    ) -> None:
        """A loop is stopped after `seconds` on one sample. A `body` is run alone, and is fed what it captures too.

        `watch` sees the feeds of each iteration of a loop that is stepped through.
        """
        self.model, self.graph = model, model.graph if body is None else body
        self._seconds, self._watch, self._bodies = seconds, watch, dict[ir.Graph, FloatExecutor]()
        self.stages = plan_stages(self.graph, seconds, self._run_body)
        last_reader = {value: stage for stage in self.stages for value in stage.inputs}
        self.spent = {
            stage: [
                value
                for value in (*stage.inputs, *stage.outputs)
                if last_reader.get(value, stage) is stage and not value.is_graph_output()
            ]
            for stage in self.stages
        }
        """Nothing needs these values after their stage."""

    @property
    def states(self) -> tuple[State, ...]:
        return interface_of(self.model).states if self.graph is self.model.graph else ()

    def run(self, feeds: Feeds) -> dict[str, np.ndarray]:
        """A state that is not fed is zero."""
        return {name: np.asarray(samples[0]) for name, samples in self.run_many([feeds]).items()}

    def run_many(self, samples: Sequence[Feeds], observe: Observer | None = None) -> dict[str, Stack]:
        """Runs independent samples together. `observe` sees the inputs and every value that passes between stages."""
        values = self.start(samples)
        for made in self.steps(values, len(samples)):
            if observe:
                for value in made:
                    observe(value, values[value])
        return self.results(values, len(samples))

    def steps(self, values: dict[ir.Value, Stack], count: int, first: int = 0) -> Iterator[tuple[ir.Value, ...]]:
        """Runs the stages from `first` on `values`. Yields those at hand, and then the outputs of each stage.

        A stage's inputs are still there when its outputs are yielded.
        """
        yield tuple(values)
        for stage in self.stages[first:]:
            values.update(zip(stage.outputs, self._run_stage(stage, values, count), strict=True))
            yield stage.outputs
            for value in self.spent[stage]:
                del values[value]

    def start(self, samples: Sequence[Feeds]) -> dict[ir.Value, Stack]:
        read = (*(value for stage in self.stages for value in stage.inputs), *self.graph.outputs)
        captured = [value for value in read if value.graph is not self.graph]
        inputs = [value for value in (*self.graph.inputs, *captured) if not value.is_initializer()]
        arrays = {value: [self._input(value, feeds) for feeds in samples] for value in inputs}
        # All iterations of a run share what the body captures, which stacking would copy for each.
        return {value: stack(each) if value.graph is self.graph else each for value, each in arrays.items()}

    def results(self, values: Mapping[ir.Value, Stack], count: int) -> dict[str, Stack]:
        return {
            value.name or "": values[value] if value in values else stack([real_constant(value)] * count)
            for value in self.graph.outputs
        }

    def _run_stage(self, stage: Stage, values: Mapping[ir.Value, Stack], count: int) -> list[Stack]:
        return stage.run([values[value] for value in stage.inputs], count)

    def _run_body(self, body: ir.Graph, feeds: Feeds) -> dict[str, np.ndarray]:
        if body not in self._bodies:
            self._bodies[body] = type(self)(self.model, self._seconds, body=body, watch=self._watch)
        if self._watch:
            self._watch(body, feeds)
        return self._bodies[body].run(feeds)

    def _input(self, value: ir.Value, feeds: Feeds) -> np.ndarray:
        dtype = numpy_type(value)
        if value.name and value.name in feeds:
            return np.asarray(feeds[value.name], dtype)
        if any(state.input == value.name for state in self.states):
            return np.zeros(known_shape(value), dtype)
        raise DataError(f"The model needs the input {value.name!r}, but was given {sorted(feeds)}.")


class QuantizedExecutor(FloatExecutor):
    """The executor runs a quantized model as its deployment does. Observers see what is held: see `reals_of`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._exact = {stage: exact_stage(stage) for stage in self.stages if is_on_dpu(stage.dpu_node)}

    def start(self, samples: Sequence[Feeds]) -> dict[ir.Value, Stack]:
        return as_held(super().start(samples))

    def results(self, values: Mapping[ir.Value, Stack], count: int) -> dict[str, Stack]:
        return super().results({value: reals_of(value, held) for value, held in values.items()}, count)

    def _run_stage(self, stage: Stage, values: Mapping[ir.Value, Stack], count: int) -> list[Stack]:
        return run_quantized(self._exact.get(stage, stage), values, count)
