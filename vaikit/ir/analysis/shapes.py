"""Works out the fact of every value, changing nothing, so that loops can be tried under assumptions."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.counting import counted_trips
from vaikit.ir.analysis.evaluate import evaluate, evaluate_sizes, is_pure
from vaikit.ir.analysis.facts import UNKNOWN, Dim, Dims, Fact, filled_dims, state_fact, stated_fact, static_only
from vaikit.ir.analysis.operators import Misfit, infer_outputs, infer_types
from vaikit.ir.matching import is_op, original_of
from vaikit.ir.nodes import FIX_POINT, bodies_of

# Folding may make a constant larger than its inputs by this many elements, and all constants by the total.
_GROWTH_LIMIT = 2**20
_TOTAL_GROWTH_LIMIT = 2**25
# Weights must be constants to reach the DPU, so only this total limits them.
_WEIGHT_GROWTH_LIMIT = 2**28
_SIZED_BY_CONTENT = frozenset({"NonZero", "Unique", "Compress"})

# Each level of loops multiplies the work of trying shapes, so deeper ones assume nothing.
_DEEPEST_LOOP_TRIED = 4


class ShapeAnalysis:
    def __init__(self, *, largest_folded: float = math.inf, believes_stated_sizes: bool = True) -> None:
        self.misfits: dict[ir.Node, str] = {}
        """This holds what shape inference has against a node."""
        self._largest_folded = largest_folded
        self._facts: dict[ir.Value, Fact] = {}
        self._believes_stated_sizes = believes_stated_sizes
        self._made_up: set[Dim] = set()
        self._growth = 0
        self._depth = 0

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value is None:
            return UNKNOWN
        if value not in self._facts:
            self._facts[value] = stated_fact(value)
        return self._facts[value]

    def visit_graph(self, graph: ir.Graph, inputs: Sequence[Fact]) -> list[Fact]:
        for value, fact in zip(graph.inputs, inputs, strict=False):
            self._record(value, fact)
        for node in graph:
            self.visit(node)
        return [self[value] for value in graph.outputs]

    def visit(self, node: ir.Node) -> None:
        found = self._outputs(node, [self[value] for value in node.inputs])
        for value, fact in zip(node.outputs, itertools.chain(found, itertools.repeat(UNKNOWN)), strict=False):
            if self._depth == 0 and fact.size is None:
                # Converters often state shapes in loop bodies that hold for the first iteration only.
                fact = dataclasses.replace(fact, dims=filled_dims(fact.dims, self._stated_dims(value)))
            self._record(value, fact)

    def restate(self, value: ir.Value) -> None:
        """Fills what is unknown of a value with what it says of itself."""
        fact = self[value]
        self._record(value, dataclasses.replace(fact, dims=filled_dims(fact.dims, stated_fact(value).dims)))

    def state(self, value: ir.Value, like: ir.Value | None = None) -> None:
        """Writes on a value its type and shape, or those of `like`. Names that the analysis made up stay here."""
        state_fact(value, self[like or value], self._made_up)

    def _stated_dims(self, value: ir.Value) -> Dims | None:
        dims = static_only(stated_fact(value).dims)
        return dims if dims is None or self._believes_stated_sizes else (None,) * len(dims)

    def _new_name(self) -> str:
        name = f"?{len(self._made_up)}"
        self._made_up.add(name)
        return name

    def _record(self, value: ir.Value, fact: Fact) -> None:
        if fact.type is None:
            fact = dataclasses.replace(fact, type=value.type)
        # The elements of a sequence may differ, so their unknown sizes cannot be named.
        if fact.dims is not None and None in fact.dims and isinstance(fact.type, ir.TensorType):
            fact = dataclasses.replace(fact, dims=tuple(self._new_name() if d is None else d for d in fact.dims))
        self._facts[value] = fact

    def _outputs(self, node: ir.Node, inputs: Sequence[Fact]) -> list[Fact]:
        if is_op(node, FIX_POINT):
            return [Fact(inputs[0].type, inputs[0].dims)]
        if node.domain:
            return [Fact(value.type, self._stated_dims(value)) for value in node.outputs]
        if node.op_type == "Constant":
            return [_constant(node)]
        if bodies_of(node):
            self._depth += 1
            visit = {"If": self._conditional, "Loop": self._loop, "Scan": self._scan}.get(node.op_type)
            outputs = visit(node, inputs) if visit else []
            self._depth -= 1
            return outputs
        self.misfits.pop(node, None)  # An earlier visit may have been under assumptions that did not hold.
        try:
            outputs = infer_outputs(node, inputs)
        except Misfit as misfit:
            self.misfits[node] = str(misfit)
            return infer_types(node, inputs)
        if self._may_fold(node, inputs, outputs) and (arrays := evaluate(node, inputs, outputs)) is not None:
            return [Fact.of(array) for array in arrays]
        if inputs and (sizes := evaluate_sizes(node, inputs, outputs)) is not None:
            return [_sizes_fact(array, output) for array, output in zip(sizes, outputs, strict=True)]
        return outputs

    def _may_fold(self, node: ir.Node, inputs: Sequence[Fact], outputs: Sequence[Fact]) -> bool:
        given = [fact for value, fact in zip(node.inputs, inputs, strict=True) if value is not None]
        if not given or any(fact.constant is None for fact in given) or not is_pure(node):
            return False
        read = sum(fact.size or 0 for fact in given)
        if node.op_type in _SIZED_BY_CONTENT:
            return read <= min(_GROWTH_LIMIT, self._largest_folded)
        if node.op_type in ("Shape", "Size") or any(fact.size is None for fact in outputs):
            return False
        written = sum(fact.size or 0 for fact in outputs)
        if written > self._largest_folded:
            return False
        growth = max(written - read, 0)
        total = self._growth + growth
        is_modest = growth <= 4096 or (growth <= _GROWTH_LIMIT and total <= _TOTAL_GROWTH_LIMIT)
        if not is_modest and not (total <= _WEIGHT_GROWTH_LIMIT and _gives_weights(node)):
            return False
        self._growth = total
        return True

    def taken_branch(self, node: ir.Node) -> ir.Graph | None:
        """Returns the branch of an If whose condition is known."""
        condition = self[node.inputs[0]].constant
        if condition is None:
            return None
        return node.attributes["then_branch" if condition.all() else "else_branch"].as_graph()

    def _conditional(self, node: ir.Node, inputs: Sequence[Fact]) -> list[Fact]:
        taken = self.taken_branch(node)
        if taken is not None:
            return self.visit_graph(taken, [])
        first, second = (self.visit_graph(body, []) for body in bodies_of(node))
        return list(map(Fact.join, first, second))

    def _settle(
        self, body: ir.Graph, before: Sequence[Fact], start: Sequence[Fact], after: Sequence[Fact], skipped: int
    ) -> tuple[list[Fact], list[Fact]]:
        """Assumes that carried values keep their first shapes, and forgets sizes until the body bears that out.

        Gives the carried values' facts and the body's outputs, of which the first `skipped` are not carried.
        """
        carried = [Fact(fact.type, fact.dims if self._depth <= _DEEPEST_LOOP_TRIED else None) for fact in start]
        while True:
            outputs = self.visit_graph(body, [*before, *carried, *after])
            widened = list(map(Fact.join, carried, outputs[skipped:]))
            if all(old.dims == new.dims for old, new in zip(carried, widened, strict=False)):
                return widened, outputs
            carried = widened

    def _loop(self, node: ir.Node, inputs: Sequence[Fact]) -> list[Fact]:
        (body,) = bodies_of(node)
        counter, going = (Fact(value.type, static_only(stated_fact(value).dims)) for value in body.inputs[:2])
        carried, outputs = self._settle(body, [counter, going], inputs[2:], [], 1)
        trips = self._trips(node, body)
        stacked = [Fact(fact.type, _stacked(fact.dims, 0, trips)) for fact in outputs[1 + len(carried) :]]
        return carried + stacked

    def _trips(self, node: ir.Node, body: ir.Graph) -> int | str | None:
        """The number of trips is known where the data cannot end the loop."""
        count, start = (*node.inputs, None)[:2]
        going = original_of(body.outputs[0])
        if start is not None and not self._is_true(start):
            return None
        if not (going is body.inputs[1] or self._is_true(going)):
            return counted_trips(node, self.__getitem__) if self._depth == 1 else None
        trips = (self[count].elements or [None])[0]
        return None if isinstance(trips, int) and trips < 1 else trips

    def _is_true(self, value: ir.Value | None) -> bool:
        constant = self[value].constant
        return constant is not None and bool(constant.all())

    def runs_at_least_once(self, loop: ir.Node) -> bool:
        count, start = (*loop.inputs, None)[:2]
        trips = self[count].constant
        has_trips = count is None or (trips is not None and bool((trips > 0).all()))
        return loop.op_type == "Loop" and has_trips and (start is None or self._is_true(start))

    def _scan(self, node: ir.Node, inputs: Sequence[Fact]) -> list[Fact]:
        (body,) = bodies_of(node)
        states = len(inputs) - node.attributes["num_scan_inputs"].as_int()
        input_axes = node.attributes.get_ints("scan_input_axes") or itertools.repeat(0)
        output_axes = node.attributes.get_ints("scan_output_axes") or itertools.repeat(0)
        length, slices = None, []
        for fact, axis in zip(inputs[states:], input_axes, strict=False):
            dims = list(fact.dims) if fact.dims and -len(fact.dims) <= axis < len(fact.dims) else None
            length = length if dims is None else dims.pop(axis)
            slices.append(Fact(fact.type, None if dims is None else tuple(dims)))
        carried, outputs = self._settle(body, [], inputs[:states], slices, 0)
        return carried + [
            Fact(fact.type, _stacked(fact.dims, axis, length))
            for fact, axis in zip(outputs[states:], output_axes, strict=False)
        ]


def _gives_weights(node: ir.Node) -> bool:
    return any(
        (user.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and index == 1)
        or (user.op_type in ("Reshape", "Transpose") and _gives_weights(user))
        for user, index in node.outputs[0].uses()
    )


def _stacked(dims: Dims | None, axis: int, length: int | str | None) -> Dims | None:
    if dims is None:
        return None
    axis %= len(dims) + 1
    return (*dims[:axis], length, *dims[axis:])


def _sizes_fact(sizes: np.ndarray, output: Fact) -> Fact:
    dtype = output.dtype or ir.DataType.INT64
    if all(isinstance(size, int) for size in sizes.flat):
        return Fact.of(sizes.astype(dtype.numpy()))
    return Fact(ir.TensorType(dtype), sizes.shape, partial=sizes)


def _constant(node: ir.Node) -> Fact:
    (attribute,) = node.attributes.values()
    if attribute.name == "value":
        return stated_fact(ir.Value(const_value=attribute.value))
    if attribute.name in ("value_int", "value_ints"):
        return Fact.of(np.array(attribute.value, np.int64))
    if attribute.name in ("value_float", "value_floats"):
        return Fact.of(np.array(attribute.value, np.float32))
    return infer_outputs(node, [])[0]


def infer_node(node: ir.Node) -> str | None:
    """Gives one new node's outputs their types and shapes, and returns the reason if its inputs do not fit."""
    facts = ShapeAnalysis(largest_folded=-1)
    facts.visit(node)
    for value in node.outputs:
        facts.state(value)
    return facts.misfits.get(node)
