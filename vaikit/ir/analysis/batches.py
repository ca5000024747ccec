"""Proves that a model treats each sample of a batch alone, by following the batch axis through every operator.

This is an abstract interpretation, in which each value is in one of five states:

- None: it is the same whatever the samples are, and however many, as weights are.
- `SampleAxis`: each of its elements belongs to one sample, and depends on no other.
- `SampleNumbers`: it counts the samples, so that each can index its own row.
- An object array: it is a small tensor of sizes, of which some are a `Multiple` of the batch size.
- An `ir.Node`: it may depend on several samples, and that node is the first that could not be followed.
"""

import dataclasses
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.axes import AXIS_MAPS, AxisMap, NotFollowed, Operands, SampleAxis
from vaikit.ir.analysis.batch_indices import SampleNumbers, follow_numbers, numbered_range
from vaikit.ir.analysis.batch_layouts import BatchOperands, TakesOneSize, filled, reshaped, resized, sizes_of
from vaikit.ir.analysis.batch_sizes import Multiple, compute_sizes
from vaikit.ir.analysis.early_exits import EarlyExit
from vaikit.ir.analysis.facts import LARGEST_SETTING, stated_fact
from vaikit.ir.analysis.sample_loops import outputs_by_sample
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.matching import RECURRENT, made_by
from vaikit.ir.metadata import layers_of
from vaikit.ir.nodes import bodies_of, values_read
from vaikit.records import Note


@dataclass(frozen=True)
class BatchVerdict:
    outputs: frozenset[str] = frozenset()
    """These are the outputs whose axis 0 counts samples."""
    independent: bool = False
    """A batch gives the same as its pieces do, joined along axis 0."""
    culprit: ir.Node | None = None
    """Samples may first mix at this node."""


_State = SampleAxis | SampleNumbers | np.ndarray | ir.Node | None


def follow_batch(graph: ir.Graph, inputs: Collection[str], *, is_open: bool = False) -> BatchVerdict:
    """Gives the verdict on a graph in which axis 0 of the named inputs counts samples.

    The batch is open if that axis is symbolic, or if `is_open` says that the graph holds for other sizes than the one
    that its inputs state. Otherwise the graph's constants may hold the batch size.
    """
    stated = [(stated_fact(value).dims or (None,))[0] for value in graph.inputs if value.name in inputs]
    if not stated:
        return BatchVerdict()
    size = stated[0] if isinstance(stated[0], int) else 1
    if is_open or not isinstance(stated[0], int):
        follower = _Follower(graph, inputs, 2 * size, is_open=True)
        verdict = follower.verdict()
        misfits = {node for node in follower.facts.misfits if node.graph is graph}
        if misfits:
            misfits -= _Follower(graph, inputs, size, is_open=True).facts.misfits.keys()
        # A model that was traced often takes only the batch size of the trace, whatever its inputs say.
        if not misfits and not follower.takes_one_size:
            return verdict
    follower = _Follower(graph, inputs, size, is_open=False)
    if size > 1:
        return follower.verdict()
    # If a model takes only one sample, running them one by one is all that several can mean.
    outputs = frozenset(str(value.name) for value in graph.outputs if follower.has_batch_size(value))
    return BatchVerdict(outputs, len(outputs) == len(graph.outputs))


def mixing_notes(verdict: BatchVerdict) -> list[Note]:
    """Tells the user where samples mix, if they do."""
    if verdict.culprit is None:
        return []
    layer = next(iter(layers_of(verdict.culprit)), "")
    text = (
        f"From {layer!r} ({verdict.culprit.op_type}) on, a sample's result may depend on the others in its batch, so "
        "`run` takes only the batch size that the model is compiled for, which --shape sets."
    )
    return [Note(text)]


class _Follower:
    """Shapes are those of one batch size. The states, which say where that size went, hold for all.

    The follower is the `Dependence` that the proofs about loops ask.
    """

    def __init__(self, graph: ir.Graph, inputs: Collection[str], size: int, *, is_open: bool) -> None:
        self._graph, self._size, self._is_open = graph, size, is_open
        self._states: dict[ir.Value | None, _State] = {v: SampleAxis(0) for v in graph.inputs if v.name in inputs}
        self.takes_one_size = False
        # With a fixed batch, initial states and masks are constants, whose content shows that they suit any sample.
        largest_folded = LARGEST_SETTING if is_open or size == 1 else np.inf
        self.facts = ShapeAnalysis(largest_folded=largest_folded, believes_stated_sizes=not is_open)
        given = [stated_fact(value) for value in graph.inputs]
        for index, (value, fact) in enumerate(zip(graph.inputs, given, strict=True)):
            if value.name in inputs and fact.dims:
                given[index] = dataclasses.replace(fact, dims=(size, *fact.dims[1:]))
        self.facts.visit_graph(graph, given)

    def has_batch_size(self, value: ir.Value) -> bool:
        state = self._states.get(value)
        return (self.facts[value].dims or ())[:1] == (self._size,) or _same(state, SampleAxis(0))

    def verdict(self) -> BatchVerdict:
        states = self._visit(self._graph, [self._states.get(value) for value in self._graph.inputs])
        for index, state in enumerate(states):
            states[index] = self._graph.outputs[index].producer() if isinstance(state, SampleNumbers) else state
        outputs = frozenset(
            str(value.name)
            for value, state in zip(self._graph.outputs, states, strict=True)
            if self.has_batch_size(value) and (isinstance(state, ir.Node) or _same(state, SampleAxis(0)))
        )
        culprit = next((state for state in states if isinstance(state, ir.Node)), None)
        return BatchVerdict(outputs, all(_same(state, SampleAxis(0)) for state in states), culprit)

    def _visit(self, graph: ir.Graph, inputs: Sequence[_State]) -> list[_State]:
        self._states.update(zip(graph.inputs, inputs, strict=False))
        for node in graph:
            read = [state for value in values_read(node) if (state := self._states.get(value)) is not None]
            mixed = next((state for state in read if isinstance(state, ir.Node)), None)
            states: Sequence[_State] = [mixed] * len(node.outputs)
            # A loop is entered even so, since some of its results may not depend on what is mixed.
            if read and (mixed is None or bodies_of(node)):
                try:
                    states = self._follow(node, [self._states.get(value) for value in node.inputs])
                # An operator or an axis that has no map is a KeyError, and a malformed node can raise the others.
                except (NotFollowed, ArithmeticError, LookupError, ValueError) as error:
                    self.takes_one_size |= isinstance(error, TakesOneSize) and graph is self._graph
                    states = [mixed or node] * len(node.outputs)
            self._states.update(zip(node.outputs, states, strict=True))
        return [self._states.get(value) for value in graph.outputs]

    def _follow(self, node: ir.Node, states: list[_State]) -> Sequence[_State]:
        x, first = BatchOperands(node, self.facts, states, self._size, self._is_open), states[0]
        name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        sizes = [state if isinstance(state, np.ndarray) else None for state in states]
        if any(isinstance(state, SampleNumbers) for state in states):
            return [follow_numbers(x, states, lambda plain: self._follow(node, plain))]
        if name == "Range":
            return [numbered_range(x, states)]
        if name == "Loop" and (rows := outputs_by_sample(node, self)):
            return [SampleAxis(0) if place in rows else node for place in range(len(node.outputs))]
        if name in ("If", "Loop", "Scan"):
            return self._conditional(node, first) if name == "If" else self._loop(x, states)
        if name in ("Shape", "Size"):
            return [sizes_of(x, first) if isinstance(first, SampleAxis) else None]
        if name in ("ConstantOfShape", "Expand", "Tile") and sizes[-1] is not None:
            return [filled(x, sizes[-1].tolist())]
        if not any(isinstance(state, SampleAxis) for state in states) and not node.domain:
            results = compute_sizes(node, sizes, self.facts)
            return [array if any(isinstance(size, Multiple) for size in array.flat) else None for array in results]
        if name in ("Expand", "Flatten", "Reshape", "Resize", "Slice", "Tile"):
            if not isinstance(first, SampleAxis) or any(isinstance(state, SampleAxis) for state in states[1:]):
                raise NotFollowed
            return [reshaped(x, first) if name in ("Flatten", "Reshape") else resized(x, first)]
        result = self._mapped(node, states, AXIS_MAPS[name](x))
        outputs = [result] * len(node.outputs)
        if name in RECURRENT and result.axis == 1:
            outputs[0] = dataclasses.replace(result, axis=2)
        return outputs

    def _mapped(self, node: ir.Node, states: Sequence[_State], maps: Sequence[AxisMap]) -> SampleAxis:
        """All samples must go to one axis of the output, along which the other inputs do not vary."""
        operands = list(zip(node.inputs, states, [*maps, *[{}] * len(states)], strict=False))
        if any(isinstance(state, np.ndarray) for state in states):
            raise NotFollowed
        result, *others = (
            dataclasses.replace(state, axis=axes[state.axis])
            for _, state, axes in operands
            if isinstance(state, SampleAxis)
        )
        if any((other.axis, other.outer) != (result.axis, result.outer) for other in others):
            raise NotFollowed
        for value, state, axes in operands:
            for axis, place in axes.items():
                if state is None and value is not None and place == result.axis:
                    self._require_uniform(value, dataclasses.replace(result, axis=axis))
        return result

    def _require_uniform(self, value: ir.Value | None, samples: SampleAxis) -> None:
        """A value that does not come from the samples may lie along their axis if it is the same for each."""
        fact, axis = self.facts[value], samples.axis
        if (fact.dims and fact.dims[axis] == 1) or made_by(value, "ConstantOfShape", "SequenceEmpty"):
            return
        if fact.constant is None or not all(isinstance(size, int) for size in samples.outer):
            raise NotFollowed
        apart = np.moveaxis(fact.constant, axis, 0).reshape(
            math.prod(map(int, filter(None, samples.outer))), self._size, -1
        )
        if (apart != apart[:, :1]).any():
            raise NotFollowed

    def _joined(self, node: ir.Node, values: Sequence[ir.Value | None], states: Sequence[_State]) -> _State:
        """Gives the state of a value that may be either of two."""
        if _same(*states):
            return states[0]
        for value, state, other in zip(values, states, states[::-1], strict=True):
            if state is None and isinstance(other, SampleAxis):
                try:
                    self._require_uniform(value, other)
                except (NotFollowed, LookupError, ValueError):
                    break
                return other
        return next((state for state in states if isinstance(state, ir.Node)), node)

    def _conditional(self, node: ir.Node, condition: _State) -> list[_State]:
        if condition is not None:
            raise NotFollowed
        if (taken := self.facts.taken_branch(node)) is not None:
            return self._visit(taken, [])
        values = zip(*(body.outputs for body in bodies_of(node)), strict=True)
        states = zip(*(self._visit(body, []) for body in bodies_of(node)), strict=True)
        return [self._joined(node, *pair) for pair in zip(values, states, strict=True)]

    def is_shared(self, value: ir.Value) -> bool:
        return self._states.get(value) is None

    def is_by_sample(self, value: ir.Value) -> bool:
        return isinstance(self._states.get(value), SampleAxis)

    def has_rows(self, value: ir.Value) -> bool:
        # With a fixed batch, the tensor that a loop fills with its results starts as constant zeros.
        array = self.facts[value].constant
        is_blank = not self._is_open and array is not None and array.shape[:1] == (self._size,) and not array.any()
        return is_blank or _same(self._states.get(value), SampleAxis(0))

    def is_batch_size(self, value: ir.Value) -> bool:
        state = self._states.get(value)
        if state is None and not self._is_open:
            return self.facts[value].elements == [self._size]
        return isinstance(state, np.ndarray) and state.ravel().tolist() == [Multiple(())]

    def _loop(self, x: Operands, states: list[_State]) -> list[_State]:
        """Iterates to a fixed point. The samples may end the loop only as `EarlyExit` allows."""
        node, (body,) = x.node, bodies_of(x.node)
        # A Loop's body takes the counter and the condition first, and gives the condition first. A Scan's has neither.
        first, skipped = (2, 1) if node.op_type == "Loop" else (0, 0)
        end = len(states) - x.get("num_scan_inputs", 0)
        slices: list[_State] = []
        for index, state in enumerate(states[end:]):
            scanned = x.get("scan_input_axes", [0] * len(states))[index] % x.rank(end + index)
            if isinstance(state, np.ndarray) or (isinstance(state, SampleAxis) and state.axis == scanned):
                raise NotFollowed
            slices.append(_moved(state, scanned, -1))
        carried = states[first:end]
        while True:
            results = self._visit(body, [*[None] * first, *carried, *slices])
            values = zip(node.inputs[first:end], body.outputs[skipped:], strict=False)
            pairs = zip(values, zip(carried, results[skipped:], strict=False), strict=True)
            joined = [self._joined(node, *pair) for pair in pairs]
            if all(map(_same, carried, joined)):
                break
            carried = joined
        if any(state is not None for state in (*states[:first], *results[:skipped])):
            settled = EarlyExit(node, self.facts, self).settled_outputs()
            return [carried[place] if place in settled else node for place in range(len(node.outputs))]
        stacked: list[_State] = []
        for index, value in enumerate(body.outputs[skipped + len(carried) :]):
            state, axis = self._states.get(value), x.get("scan_output_axes", [0] * len(results))[index]
            axis = axis if axis >= 0 else axis + len(self.facts[value].dims or ()) + 1
            is_lost = isinstance(state, np.ndarray | SampleNumbers) or axis < 0
            stacked.append(node if is_lost else _moved(state, axis, 1))
        return [*carried, *stacked]


def _moved(state: _State, axis: int, step: int) -> _State:
    """Gives the state once an axis has been put in, or taken out, at `axis`."""
    if isinstance(state, SampleAxis) and state.axis >= axis:
        return dataclasses.replace(state, axis=state.axis + step)
    return state


def _same(one: _State, other: _State) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.tolist() == other.tolist()
    return type(one) is type(other) and one == other
