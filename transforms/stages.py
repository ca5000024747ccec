"""The order in which the families of rules apply."""

from collections.abc import Collection

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.checks import is_op
from vaikit.constraints.cpu_operators import mark_function
from vaikit.constraints.holds import Hold, hold
from vaikit.ir.nodes import layers_of
from vaikit.ir.ops import DpuOp
from vaikit.records import Rewrite
from vaikit.transforms import approximations, folding, lowering, roundings, spellings, transposes
from vaikit.transforms.driver import Rewriter, Rule
from vaikit.transforms.fix_points import absorb_fix_points
from vaikit.transforms.limits import convolutions as large_convolutions
from vaikit.transforms.limits import pools as large_pools
from vaikit.transforms.placement import Placement, is_chosen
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
    roundings.read_roundings(graph, rewriter)
    rewriter.apply(spellings.RULES, backwards=True)
    curves = spellings.find_curves(graph)
    if approximate:
        curves = approximations.choose_curves(graph, target, curves)
        rewriter.apply(approximations.RULES)
    for curve in curves:
        for node in curve.region.nodes:
            mark_function(node, curve.name)
    Placement(graph, target, exact={node for curve in curves for node in curve.region.nodes}).mark()

    rewriter.apply((*lowering.RULES, *folding.BACKWARD_RULES, transposes.sink_transpose), where=_may_lower)
    rewriter.apply(large_pools.RULES)
    rewriter.apply(folding.FORWARD_RULES)
    rewriter.apply((*transposes.RULES, folding.fold_channel_order, *folding.FORWARD_RULES))
    rewriter.apply((*large_convolutions.RULES, folding.fuse_relu, folding.fold_padding, folding.merge_borders))
    rewriter.apply(transposes.RULES)
    return [*simplified, *rewriter.finish(), *absorb_fix_points(model)]


def _may_lower(rule: Rule, node: ir.Node) -> bool:
    return is_op(node, DpuOp) or is_chosen(node) != (rule is transposes.sink_transpose)
