"""This is the order in which the partitioner's selection and the families of rules apply to one graph."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.cpu_operators import mark_kept_exact
from vaikit.constraints.fallbacks import is_reserved
from vaikit.ir.matching import computed_operands, is_op
from vaikit.ir.metadata import layers_of, set_layers
from vaikit.ir.names import make_names_unique
from vaikit.ir.nodes import DOMAIN, FIX_POINT, bodies_of, remove_dead_nodes
from vaikit.ir.ops import DpuOp
from vaikit.partition import reserve_layers
from vaikit.partition.selection import functions_between_dpu_layers, has_weight_layers, select, side_inputs
from vaikit.records import Note, Rewrite
from vaikit.transforms import approximations, curves, folding, limits, lowering, sinking, transposes
from vaikit.transforms.building.preferences import layout_preferences
from vaikit.transforms.driver import Rewriter, Rule
from vaikit.transforms.patterns import idioms, last_step, pointwise, volumes
from vaikit.transforms.quantized import roundings
from vaikit.transforms.quantized.fix_points import absorb_fix_points
from vaikit.transforms.simplify import simplify


@dataclass(frozen=True)
class Request:
    """These are the flags that placement depends on."""

    approximate: bool = False
    cpu_layers: Collection[str] = ()
    placement: str = "dpu"
    attention: str = "cpu"
    min_dpu_share: float | None = None
    max_dpu_subgraphs: int | None = None
    exact_activations: bool = False
    peaks: Mapping[str, float] = field(default_factory=dict)
    """What the clips give on the calibration data changes how they are lowered, but never where anything runs."""


@dataclass
class Lowered:
    rewrites: list[Rewrite] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    origins: dict[ir.Node, frozenset[str]] = field(default_factory=dict)
    """Each new node does the work of the nodes that had these names."""
    is_widened: bool = False
    """Something went to the DPU that --placement dpu leaves on the CPU."""
    keeps_source_rounding: bool = False


def rewrite(model: ir.Model, target: Target, **request: Any) -> list[Rewrite]:
    """Simplifies and lowers the model in place, with all on the DPU that can go there, and returns what fired."""
    return [*simplify(model), *lower_model(model, target, Request(**request)).rewrites]


def lower_model(model: ir.Model, target: Target, request: Request, *, widen: bool = False) -> Lowered:
    """Lowers a simplified model in place. Bodies come first, while all that they capture is still standard ONNX.

    `widen` also puts on the DPU what may or may not pay: weight layers in loops, and work with side inputs.
    """
    graph, lowered = model.graph, Lowered()
    reserve_layers(graph, request.cpu_layers)
    is_float = not any(is_op(node, FIX_POINT, "DequantizeLinear") for node in graph.all_nodes())
    bodies = [body for body in _loop_bodies(graph) if has_weight_layers(body, target)] if widen and is_float else []
    ready = side_inputs(graph) if widen and is_float else set()
    joins = any(0 < len(ready.intersection(node.inputs)) < len(set(computed_operands(node))) for node in graph)
    for scope in (*bodies, graph):
        rewriter = _lower_graph(scope, target, request, is_body=scope is not graph, ready=ready)
        lowered.rewrites += rewriter.finish()
        lowered.notes += roundings.rounding_notes(rewriter.tables)
        lowered.origins |= rewriter.tables.origins
    if bodies:
        for body in bodies:
            _copy_captured_operands(body)
        remove_dead_nodes(graph)
        make_names_unique(graph)
        model.opset_imports.setdefault(DOMAIN, 1)
    absorbed = absorb_fix_points(model)
    lowered.rewrites += absorbed
    lowered.is_widened, lowered.keeps_source_rounding = bool(bodies) or joins, bool(absorbed)
    return lowered


def _loop_bodies(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yields the bodies of Loops, the innermost first. A branch may never run on the data, so it is not entered."""
    for node in graph:
        if is_op(node, "Loop") and not is_reserved(node):
            (body,) = bodies_of(node)
            yield from _loop_bodies(body)
            yield body


def _copy_captured_operands(body: ir.Graph) -> None:
    """The DPU reads a captured value through a copy, so that the body alone decides how that is quantized."""
    for node in [node for node in body if is_op(node, DpuOp)]:
        for index, value in enumerate(node.inputs):
            if value is not None and value.const_value is None and value.graph is not body:
                result = ir.Value(name=f"{value.name}/captured", type=value.type, shape=value.shape)
                body.insert_before(node, copy := ir.node("Identity", [value], outputs=[result], name=result.name))
                set_layers(copy, layers_of(node))
                node.replace_input_with(index, result)


def _lower_graph(
    graph: ir.Graph, target: Target, request: Request, *, is_body: bool, ready: Collection[ir.Value]
) -> Rewriter:
    rewriter = Rewriter(graph, target)
    rewriter.tables.peaks = request.peaks
    roundings.read_roundings(graph, rewriter, target)
    rewriter.apply((*pointwise.RULES, *idioms.RULES, *volumes.RULES, *last_step.RULES), backwards=True)
    if request.approximate:
        rewriter.apply(approximations.RULES)
    named = pointwise.find_curves(graph)
    # In a loop, the errors of a recurrence's gates would add up over the iterations.
    moving = [] if is_body else functions_between_dpu_layers(graph, target, named, ready)
    # A quantized source prescribes its results, and a circuit would give others.
    if request.exact_activations or (not request.approximate and any(is_op(node, FIX_POINT) for node in graph)):
        for node in (node for function in moving for node in function.chain.nodes):
            mark_kept_exact(node, "--exact-activations" if request.exact_activations else "--approximate")
        moving = []
    _lower(rewriter, graph, select(graph, target, named, moving, is_body=is_body, ready=ready), moving)
    return rewriter


def _lower(
    rewriter: Rewriter, graph: ir.Graph, chosen: set[ir.Node], functions: list[curves.PointwiseFunction]
) -> None:
    in_circuits = {node for function in functions for node in function.chain.nodes}
    rewriter.tables.curves = {function.chain.nodes[-1]: curves.planned(function) for function in functions}

    def is_for_its_device(rule: Rule, node: ir.Node) -> bool:
        if node in in_circuits:
            return rule is curves.fit_curve
        return is_op(node, DpuOp) or (node in chosen) != (rule in sinking.RULES)

    rewriter.tables.preferences = layout_preferences(graph, chosen)
    rewriter.apply(
        (curves.fit_curve, *lowering.RULES, *folding.BACKWARD_RULES, *sinking.RULES), where=is_for_its_device
    )
    # Pools are split early, so that the scales this leaves can still be folded.
    rewriter.apply(limits.POOL_RULES)
    # A quantized source prescribes the pool's own arithmetic.
    if not any(is_op(node, FIX_POINT) for node in graph):
        rewriter.apply(folding.AVERAGE_RULES)
    rewriter.apply(folding.FORWARD_RULES)
    rewriter.apply((*transposes.RULES, folding.fold_channel_order, *folding.FORWARD_RULES))
    rewriter.apply((*limits.RULES, folding.fuse_relu, folding.fold_padding, folding.merge_borders))
    rewriter.apply(transposes.RULES)
