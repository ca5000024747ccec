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

from vaikit.ir.analysis.axes import AXIS_MAPS, RECURRENT, AxisMap, NotFollowed, Operands, SampleAxis
from vaikit.ir.analysis.batch_indices import SampleNumbers, follow_numbers, numbered_range
from vaikit.ir.analysis.batch_sizes import Multiple, compute_sizes, product
from vaikit.ir.analysis.facts import LARGEST_SETTING, Dims, quotient, stated_fact
from vaikit.ir.analysis.sample_loops import OuterValues, outputs_by_sample
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.nodes import bodies_of, layers_of, values_read
from vaikit.records import Note

# Exporters write a slice to the end of an axis with a bound of at least this.
_END = 2**31 - 1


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
    """Shapes are those of one batch size. The states, which say where that size went, hold for all."""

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
                except (
                    NotFollowed,
                    ArithmeticError,
                    LookupError,
                    ValueError,
                ):  # An unmapped axis or operator is a KeyError.
                    states = [mixed or node] * len(node.outputs)
            self._states.update(zip(node.outputs, states, strict=True))
        return [self._states.get(value) for value in graph.outputs]

    def _follow(self, node: ir.Node, states: list[_State]) -> Sequence[_State]:
        x, first = Operands(node, self.facts), states[0]
        name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
        sizes = [state if isinstance(state, np.ndarray) else None for state in states]
        if any(isinstance(state, SampleNumbers) for state in states):
            return [follow_numbers(x, states, lambda plain: self._follow(node, plain))]
        if name == "Range":
            return [numbered_range(x, states)]
        if name == "Loop" and (rows := outputs_by_sample(node, self._outer_values())):
            return [SampleAxis(0) if place in rows else node for place in range(len(node.outputs))]
        if name in ("If", "Loop", "Scan"):
            return self._conditional(node, first) if name == "If" else self._loop(x, states)
        if name in ("Shape", "Size"):
            return [self._shape(x, first)]
        if name in ("ConstantOfShape", "Expand", "Tile") and sizes[-1] is not None:
            return [self._filled(x, states, sizes[-1].tolist())]
        if not any(isinstance(state, SampleAxis) for state in states) and not node.domain:
            results = compute_sizes(node, sizes, self.facts)
            return [array if any(isinstance(size, Multiple) for size in array.flat) else None for array in results]
        if name in ("Expand", "Flatten", "Reshape", "Resize", "Slice", "Tile"):
            if not isinstance(first, SampleAxis) or any(isinstance(state, SampleAxis) for state in states[1:]):
                raise NotFollowed
            return [self._reshaped(x, first) if name in ("Flatten", "Reshape") else self._resized(x, first)]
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
        maker = value and value.producer()
        if (fact.dims and fact.dims[axis] == 1) or (maker and maker.op_type in ("ConstantOfShape", "SequenceEmpty")):
            return
        if fact.constant is None or not all(isinstance(size, int) for size in samples.outer):
            raise NotFollowed
        apart = np.moveaxis(fact.constant, axis, 0).reshape(
            math.prod(map(int, filter(None, samples.outer))), self._size, -1
        )
        if (apart != apart[:, :1]).any():
            raise NotFollowed

    def _setting(self, x: Operands, index: int) -> list:
        state = self._states.get(x.node.inputs[index]) if x.has(index) else None
        return state.tolist() if isinstance(state, np.ndarray) else x.elements(index)

    def _shape(self, x: Operands, source: _State) -> np.ndarray | None:
        if not isinstance(source, SampleAxis):
            return None
        sizes: list = list(self.facts[x.node.inputs[0]].dims or [None] * x.rank())
        del sizes[source.axis]
        if x.node.op_type == "Size":
            return np.array(Multiple(product((*source.outer, *source.inner, *sizes))), object)
        sizes.insert(source.axis, Multiple(product((*source.outer, *source.inner))))
        kept = sizes[x.get("start", 0) : x.get("end")]
        return np.array(kept, object) if any(isinstance(size, Multiple) for size in kept) else None

    def _filled(self, x: Operands, states: Sequence[_State], sizes: list) -> SampleAxis:
        """Follows an operator that repeats a value for each sample, such as an initial state or a class token."""
        ((place, multiple),) = ((place, size) for place, size in enumerate(sizes) if isinstance(size, Multiple))
        if x.node.op_type == "ConstantOfShape":
            return SampleAxis(place, (), multiple.factors)
        rank = max(x.rank(), len(sizes))
        result = SampleAxis(place + rank - len(sizes), (), multiple.factors)
        source, axis = states[0], result.axis - (rank - x.rank())
        if isinstance(source, SampleAxis) and source.axis == axis and x.node.op_type == "Expand":
            return dataclasses.replace(source, axis=result.axis)
        if source is not None:
            raise NotFollowed
        size = (self.facts[x.node.inputs[0]].dims or ())[axis] if axis >= 0 else 1
        if size != 1 and x.node.op_type == "Expand":
            raise NotFollowed
        return dataclasses.replace(result, inner=product((*result.inner, size)))

    def _resized(self, x: Operands, source: SampleAxis) -> SampleAxis:
        """Follows Expand, Resize, Slice and Tile, which must leave the samples' axis as it is."""
        axis, name = source.axis, x.node.op_type
        settings = [self._setting(x, index) for index in range(1, 5)]
        whole: list = [Multiple(product((*source.outer, *source.inner)))]
        if not self._is_open:
            whole += [size for size in (self.facts[x.node.inputs[0]].dims or ())[axis:][:1] if isinstance(size, int)]
        if name == "Expand":
            return dataclasses.replace(source, axis=axis + max(len(settings[0]) - x.rank(), 0))
        if name == "Tile":
            return dataclasses.replace(source, outer=product((settings[0][axis], *source.outer)))
        if name == "Resize":
            region, scales, sizes = settings[:3]
            is_cropped = x.get("coordinate_transformation_mode") == "tf_crop_and_resize"
            is_kept = sizes.pop(axis) in whole if sizes else scales[axis] == 1
            is_kept &= not is_cropped or region[axis :: x.rank()] == [0, 1]
        else:
            starts, ends, axes, steps = settings
            axes, is_kept = [each % x.rank() for each in x.axes(3) or range(len(starts))], True
            if axis in axes:
                start, end, step = (each.pop(axes.index(axis)) for each in (starts, ends, steps or [1] * len(axes)))
                is_far = isinstance(end, int) and end >= min([_END, *whole[1:]])
                is_kept = start == 0 and step == 1 and (is_far or end in whole)
        if not is_kept or any(isinstance(size, Multiple) for sizes in settings for size in sizes):
            raise NotFollowed
        return source

    def _reshaped(self, x: Operands, source: SampleAxis) -> SampleAxis:
        """A reshape keeps the order of elements, so the sizes before and after the samples must keep their products."""
        dims = self.facts[x.node.inputs[0]].dims or (None,) * x.rank()
        before, after = (*dims[: source.axis], *source.outer), (*source.inner, *dims[source.axis + 1 :])
        outer: Dims | None
        inner: Dims | None
        if x.node.op_type == "Flatten":
            cut = len(dims[: x.get("axis", 1)])
            outer, inner = (
                (before, after[: len(after) - len(dims[cut:])]) if source.axis < cut else (before[cut:], after)
            )
            return SampleAxis(int(source.axis >= cut), product(outer), product(inner))
        wanted = self._setting(x, 1)
        result = self.facts[x.node.outputs[0]].dims or (None,) * len(wanted)
        # These axes grow with the batch: one that is computed from its size or copied from it, or else the -1.
        copied = None if x.get("allowzero") else (source.axis, 0)
        places = [place for place, size in enumerate(wanted) if isinstance(size, Multiple) or (place, size) == copied]
        places = places or [place for place, size in enumerate(wanted) if size == -1]
        if self._is_open and not places and all(size is not None for size in wanted) and x.node.graph is self._graph:
            self.takes_one_size = True
        if self._is_open and len(places) != 1:
            raise NotFollowed
        for place in places if self._is_open else [*places, *range(len(wanted))]:
            outer, inner = quotient(before, result[:place]), quotient(after, result[place + 1 :])
            if outer is not None and inner is not None:
                return SampleAxis(place, outer, inner)
            # Where open sizes hide one of the two products, the other one and the axis's own size settle it.
            size = wanted[place]
            factors = size.factors if isinstance(size, Multiple) else quotient([result[place]], [self._size])
            if outer == () and (factors is not None or (size == -1 and not isinstance(result[place], int))):
                return SampleAxis(place, (), product([None]) if factors is None else factors)
            if inner == () and factors is not None:
                return SampleAxis(place, factors, ())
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

    def _outer_values(self) -> OuterValues:
        def is_batch_size(value: ir.Value) -> bool:
            state = self._states.get(value)
            if state is None and not self._is_open:
                return self.facts[value].elements == [self._size]
            return isinstance(state, np.ndarray) and state.ravel().tolist() == [Multiple(())]

        return OuterValues(
            lambda value: self._states.get(value) is None,
            is_batch_size,
            lambda value: _same(self._states.get(value), SampleAxis(0)) or self._is_blank(value),
        )

    def _is_blank(self, value: ir.Value) -> bool:
        """With a fixed batch, the tensor that a loop fills with its results starts as constant zeros."""
        array = self.facts[value].constant
        return not self._is_open and array is not None and array.shape[:1] == (self._size,) and not array.any()

    def _loop(self, x: Operands, states: list[_State]) -> list[_State]:
        """Iterates to a fixed point. The samples must have no say in how often the body runs."""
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
            raise NotFollowed
        for index, state in enumerate(results[skipped + len(carried) :], skipped + len(carried)):
            axis = x.get("scan_output_axes", [0] * len(results))[index - skipped - len(joined)]
            axis = axis if axis >= 0 else axis + len(self.facts[body.outputs[index]].dims or ()) + 1
            carried = [
                *carried,
                node if isinstance(state, np.ndarray | SampleNumbers) or axis < 0 else _moved(state, axis, 1),
            ]
        return carried


def _moved(state: _State, axis: int, step: int) -> _State:
    """Gives the state once an axis has been put in, or taken out, at `axis`."""
    if isinstance(state, SampleAxis) and state.axis >= axis:
        return dataclasses.replace(state, axis=state.axis + step)
    return state


def _same(one: _State, other: _State) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return one.tolist() == other.tolist()
    return type(one) is type(other) and one == other
