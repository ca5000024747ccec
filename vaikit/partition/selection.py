"""Selection finds the standard nodes that lowering is to turn into DPU operators.

Weight layers always go. Light work goes where it joins them, or continues them at no cost; among CPU operators it
would only add crossings and roundings.
"""

from collections.abc import Collection
from enum import Enum, Flag, auto

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.cpu_operators import FINAL_ACTIVATION, feeds_only_outputs, mark_function
from vaikit.constraints.fallbacks import Fallback, is_reserved, set_fallback
from vaikit.constraints.precision import needing_float
from vaikit.constraints.standard import (
    CONVOLUTIONS,
    PRODUCTS,
    REDUCTIONS,
    WINDOW_POOLS,
    can_rewrite,
    clip_bounds,
    has_dpu_form,
    is_weight_layer,
)
from vaikit.ir.matching import computed_operands, downstream, is_op, operand, readers_beyond, source_behind
from vaikit.ir.nodes import FIX_POINT, bodies_of, known_shape
from vaikit.transforms.building.views import is_view
from vaikit.transforms.curves import PointwiseFunction, find_functions
from vaikit.transforms.patterns.last_step import step_projection
from vaikit.transforms.patterns.pointwise import Curve

_WITHOUT_ROUNDING = ("Pad", "Resize", "Tile", "DepthToSpace", "SpaceToDepth", *WINDOW_POOLS)
_AFFINE = ("Add", "Sub", "Mul", "Div", "Neg", "BatchNormalization")


class _Origin(Enum):
    """A value comes from one of these. Of several origins, the one that is listed first counts."""

    DPU = auto()
    INPUT = auto()
    CPU = auto()


class _Leads(Flag):
    """A value reaches these places without passing the CPU."""

    NOWHERE = 0
    TO_OUTPUT = auto()
    TO_DPU = auto()
    TO_WEIGHTS = auto()


def select(
    graph: ir.Graph,
    target: Target,
    curves: Collection[Curve] = (),
    moving: Collection[PointwiseFunction] = (),
    *,
    is_body: bool = False,
    ready: Collection[ir.Value] = (),
) -> set[ir.Node]:
    """Returns the nodes for the DPU, and tags with its fallback reason each other node that the DPU could run.

    `ready` has the CPU's values that the DPU may take as further inputs: see `side_inputs`.
    """
    selector = _Selector(graph, target, curves, moving, ready, is_body=is_body)
    for curve in curves:
        for node in set(curve.chain.nodes) - selector.chosen:
            mark_function(node, curve.name)
    for node in selector.legal - selector.chosen:
        set_fallback(node, selector.in_float.get(node, Fallback.BESIDE_CPU))
    return selector.chosen


def has_weight_layers(graph: ir.Graph, target: Target) -> bool:
    """Tells whether the DPU could run a convolution or a product of this graph."""
    layers = (node for node in graph if is_weight_layer(node) and not is_reserved(node))
    return any(can_rewrite(node, target) for node in layers) or any(map(step_projection, graph))


def side_inputs(graph: ir.Graph) -> set[ir.Value]:
    """Returns what the CPU computes before any weight layer, such as a mask or a table of positions.

    The DPU can take these as further inputs, so a sum or a product with one need not cut a subgraph in two.
    """
    late = downstream(graph, lambda node: is_weight_layer(node) or bool(bodies_of(node)))
    from_cpu = downstream(graph, lambda node: not has_dpu_form(node))
    return {value for node in from_cpu - late for value in node.outputs}


def functions_between_dpu_layers(
    graph: ir.Graph, target: Target, curves: Collection[Curve], ready: Collection[ir.Value] = ()
) -> list[PointwiseFunction]:
    """Returns the pointwise functions whose circuits would join DPU layers, and so save a crossing."""
    moving = find_functions(graph, target)
    # Each function that stays on the CPU can strand its neighbours, so this repeats until none does.
    while moving:
        trial = _Selector(graph, target, curves, moving, ready)
        if len(joining := list(filter(trial.joins_layers, moving))) == len(moving):
            break
        moving = joining
    return moving


class _Selector:
    """One pass forward finds where each value comes from, and one backward where it goes.

    A light node is chosen if it lies on a path between the DPU's layers, or between one and an end of the model. A
    last pass forward adds those that merely continue a chosen node.
    """

    def __init__(
        self,
        graph: ir.Graph,
        target: Target,
        curves: Collection[Curve],
        moving: Collection[PointwiseFunction],
        ready: Collection[ir.Value],
        is_body: bool = False,
    ) -> None:
        """The `moving` functions may become circuits. Any other of the `curves` stays whole, on the CPU."""
        approximated = {node for function in moving for node in function.chain.nodes}
        exact = {node for curve in curves for node in curve.chain.nodes} - approximated
        # The ends of a loop's body belong to the CPU. Rounding a carried state would add up over the iterations.
        self._is_main, self._ready = not is_body, ready
        # Views and roundings go wherever their neighbours do, so paths lead through them.
        self._transparent = {node for node in graph if is_view(node) or is_op(node, FIX_POINT)}
        self.legal = {
            node
            for node in graph
            if node not in self._transparent
            and not is_reserved(node)
            and (node in approximated or (computed_operands(node) and can_rewrite(node, target)))
        }
        self.in_float = {
            node: why for node, why in needing_float(graph).items() if node in self.legal and node not in approximated
        }
        self._weight_layers = {
            node for node in self.legal - self.in_float.keys() if is_op(node, *CONVOLUTIONS, *PRODUCTS)
        }
        self._origins = dict.fromkeys(graph.inputs if self._is_main else (), _Origin.INPUT)
        self._leads: dict[ir.Node, _Leads] = {}
        self._candidates: set[ir.Node] = set()
        self.chosen: set[ir.Node] = set()
        for node in graph:
            self._trace_origin(node, node in self.legal and node not in exact and node not in self.in_float)
        for node in reversed(graph):
            self._trace_destination(node)
        self._on_paths = frozenset(self.chosen)
        for node in graph:
            if node in self._candidates and self._continues_for_free(node):
                self.chosen.add(node)

    def joins_layers(self, function: PointwiseFunction) -> bool:
        """Tells whether a function lies between the DPU's layers, rather than at an input or an output."""
        root, last = function.chain.root, function.chain.nodes[-1]
        if not self.chosen.issuperset(function.chain.nodes) or self._origin(root) is not _Origin.DPU:
            return False
        users = _users(last.outputs[0])
        if not function.is_tame:
            # A steep function magnifies rounding, so it moves only where its result is rounded for weights anyway.
            return bool(users) and self._weight_layers.issuperset(users) and _producer(root) in self._weight_layers
        # A gate, as in squeeze-and-excite, joins the layer that makes it to the tensor that it scales.
        products = [user for user in users if user in self.chosen and is_op(user, "Mul")]
        factors = [_producer(value) for product in products for value in computed_operands(product)]
        gates = any(not is_op(factor, *FINAL_ACTIVATION.ops) for factor in factors)
        is_pooled = function.is_gated and any(
            is_op(user, *WINDOW_POOLS, *REDUCTIONS) for user in self.chosen & {*users}
        )
        return gates or is_pooled or _Leads.TO_WEIGHTS in self._leads_of(last)

    def _origin(self, value: ir.Value) -> _Origin:
        return self._origins.get(value, _Origin.CPU)

    def _trace_origin(self, node: ir.Node, may_move: bool) -> None:
        origins = {self._origin(value) for value in computed_operands(node)}
        origin = _Origin.CPU
        if node in self._weight_layers or is_op(node, FIX_POINT):
            origin = _Origin.DPU
        elif node in self._transparent:
            origin = self._origin(operand(node))
        elif may_move and (_Origin.CPU not in origins or self._may_take_from_cpu(node)):
            self._candidates.add(node)
            origin = next(origin for origin in _Origin if origin in origins)
        self._origins.update(dict.fromkeys(node.outputs, origin))

    def _may_take_from_cpu(self, node: ir.Node) -> bool:
        """Tells whether the node, on the DPU, would replace a crossing and not add one."""
        inputs = computed_operands(node)
        from_dpu = [value for value in inputs if self._origin(value) is _Origin.DPU]
        if not from_dpu:
            return is_op(node, *_WITHOUT_ROUNDING)
        if all(value in from_dpu or value in self._ready for value in inputs):
            return True
        if is_op(node, "Mul"):
            return all(value in from_dpu or is_op(_producer(value), *FINAL_ACTIVATION.ops) for value in inputs)
        return is_op(node, "Concat") or (is_op(node, "Add", "Sum") and len({known_shape(v) for v in inputs}) == 1)

    def _leads_of(self, node: ir.Node) -> _Leads:
        is_output = self._is_main and any(value.is_graph_output() for value in node.outputs)
        leads = _Leads.TO_OUTPUT if is_output else _Leads.NOWHERE
        for user in node.successors():
            leads |= self._leads.get(user, _Leads.NOWHERE)
        return leads

    def _trace_destination(self, node: ir.Node) -> None:
        leads = self._leads_of(node)
        if node in self._weight_layers or is_op(node, FIX_POINT):
            self._leads[node] = _Leads.TO_DPU | _Leads.TO_WEIGHTS
            self.chosen.update({node} & self._weight_layers)
        elif node in self._transparent:
            self._leads[node] = leads
        elif self._is_final(node):
            self._leads[node] = _Leads.TO_OUTPUT
        elif node in self._candidates and self._is_wanted(node, leads):
            self.chosen.add(node)
            self._leads[node] = leads | _Leads.TO_DPU

    def _is_final(self, node: ir.Node) -> bool:
        """Tells whether the node finishes an output in float, so that what comes before it counts as an output."""
        if is_op(node, *FINAL_ACTIVATION.ops):
            return feeds_only_outputs(node.outputs[0])
        return self.in_float.get(node) is Fallback.DECODED_OUTPUT

    def _is_wanted(self, node: ir.Node, leads: _Leads) -> bool:
        """Tells whether a light node feeds the DPU, or else takes the DPU's result on to an output or pools it."""
        origin = self._origin(node.outputs[0])
        if _Leads.TO_DPU in leads:
            return True
        if origin is _Origin.DPU or (origin is _Origin.INPUT and not self._weight_layers):
            from_cpu = any(self._origin(value) is _Origin.CPU for value in computed_operands(node))
            return not from_cpu and (_Leads.TO_OUTPUT in leads or is_op(node, *WINDOW_POOLS))
        return False

    def _continues_for_free(self, node: ir.Node) -> bool:
        """Tells whether a node on the way to the CPU can stay behind: it fuses, or it shrinks what crosses."""
        inputs = computed_operands(node)
        for value in inputs:
            producer = _producer(value)
            if producer is None or producer not in self.chosen:
                return False
            if any(user is not node and user not in self._on_paths for out in producer.outputs for user in _users(out)):
                return False
        if is_op(node, "Clip", "Max") and len(inputs) == 1:
            low, _ = clip_bounds(node)
            return low is not None and not low.any()
        if is_op(node, *_AFFINE) and len(inputs) == 1:
            return self._follows_weights(inputs[0])
        return is_op(node, "Relu", "LeakyRelu", "PRelu", "HardSwish", "Add", "Sum", *REDUCTIONS)

    def _follows_weights(self, value: ir.Value) -> bool:
        """Tells whether only scaling and shifting lie between weights and the value, and nothing else reads them."""
        while (producer := _producer(value)) is not None and len(_users(producer.outputs[0])) == 1:
            if producer in self._weight_layers:
                return True
            if not is_op(producer, *_AFFINE) or len(computed_operands(producer)) > 1:
                break
            value = computed_operands(producer)[0]
        return False


def _producer(value: ir.Value) -> ir.Node | None:
    return source_behind(value, is_view).producer()


def _users(value: ir.Value) -> list[ir.Node]:
    return readers_beyond(value, lambda node: is_view(node) and node.graph is value.graph)
