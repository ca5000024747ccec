"""The order in which the families of rules apply."""

from collections.abc import Collection

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.checks import is_op
from vaikit.constraints.cpu_operators import mark_function
from vaikit.constraints.holds import Hold, hold
from vaikit.ir.nodes import FIX_POINT, layers_of
from vaikit.ir.ops import DpuOp
from vaikit.records import Rewrite
from vaikit.transforms import (
    approximations,
    averages,
    folding,
    idioms,
    limits,
    lowering,
    roundings,
    sinking,
    spellings,
    transposes,
)
from vaikit.transforms.building.preferences import mark_preferences
from vaikit.transforms.driver import Rewriter, Rule
from vaikit.transforms.fix_points import absorb_fix_points
from vaikit.transforms.placement import Placement
from vaikit.transforms.simplify import simplify


def rewrite(
    model: ir.Model, target: Target, *, approximate: bool = False, cpu_layers: Collection[str] = ()
) -> list[Rewrite]:
    """Rewrite the model in place, and return what fired. The nodes of `cpu_layers` are left as they are."""
    simplified = simplify(model)
    graph = model.graph
    for node in graph:
        if any(layer in cpu_layers for layer in layers_of(node)):
            hold(node, Hold.REQUESTED)
    rewriter = Rewriter(model, target)
    roundings.read_roundings(graph, rewriter, target)
    rewriter.apply((*spellings.RULES, *idioms.RULES), backwards=True)
    _lower(rewriter, graph, _place(rewriter, graph, target, approximate))
    return [*simplified, *rewriter.finish(), *absorb_fix_points(model)]


def _place(rewriter: Rewriter, graph: ir.Graph, target: Target, approximate: bool) -> set[ir.Node]:
    """The standard nodes that are to become DPU operators. The others are given their reasons."""
    curves = spellings.find_curves(graph)
    if approximate:
        curves = approximations.choose_curves(graph, target, curves)
        rewriter.apply(approximations.RULES)
    for curve in curves:
        for node in curve.region.nodes:
            mark_function(node, curve.name)
    placement = Placement(graph, target, exact={node for curve in curves for node in curve.region.nodes})
    placement.hold_the_rest()
    mark_preferences(graph, placement.chosen)
    return placement.chosen


def _lower(rewriter: Rewriter, graph: ir.Graph, chosen: set[ir.Node]) -> None:
    def is_for_its_device(rule: Rule, node: ir.Node) -> bool:
        return is_op(node, DpuOp) or (node in chosen) != (rule in sinking.RULES)

    rewriter.apply((*lowering.RULES, *folding.BACKWARD_RULES, *sinking.RULES), where=is_for_its_device)
    # Pools are split early, so that the scales this leaves can still be folded.
    rewriter.apply(limits.POOL_RULES)
    # A quantized source prescribes the pool's own arithmetic.
    if not any(is_op(node, FIX_POINT) for node in graph):
        rewriter.apply((*averages.RULES, folding.fold_into_previous, folding.fuse_relu))
    rewriter.apply(folding.FORWARD_RULES)
    rewriter.apply((*transposes.RULES, folding.fold_channel_order, *folding.FORWARD_RULES))
    rewriter.apply((*limits.RULES, folding.fuse_relu, folding.fold_padding, folding.merge_borders))
    rewriter.apply(transposes.RULES)
