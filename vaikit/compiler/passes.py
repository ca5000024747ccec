"""This is the order in which the partitioner's selection and the families of rules apply to one graph."""

from collections.abc import Collection

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.checks import is_op
from vaikit.ir.nodes import FIX_POINT
from vaikit.ir.ops import DpuOp
from vaikit.partition import curves_between_dpu_layers, reserve_layers, select
from vaikit.records import Rewrite
from vaikit.transforms import approximations, folding, limits, lowering, roundings, sinking, transposes
from vaikit.transforms.building.preferences import layout_preferences
from vaikit.transforms.driver import Rewriter, Rule
from vaikit.transforms.fix_points import absorb_fix_points
from vaikit.transforms.patterns import idioms, pointwise
from vaikit.transforms.simplify import simplify


def rewrite(
    model: ir.Model, target: Target, *, approximate: bool = False, cpu_layers: Collection[str] = ()
) -> list[Rewrite]:
    """Rewrites the model in place, and returns what fired. The nodes of `cpu_layers` are left as they are."""
    simplified, graph = simplify(model), model.graph
    reserve_layers(graph, cpu_layers)
    rewriter = Rewriter(graph, target)
    roundings.read_roundings(graph, rewriter, target)
    rewriter.apply((*pointwise.RULES, *idioms.RULES), backwards=True)
    curves = pointwise.find_curves(graph)
    if approximate:
        hard = curves_between_dpu_layers(graph, target, curves)
        curves = [curve for curve in curves if curve not in hard]
        approximations.approximate(rewriter, hard)
    _lower(rewriter, graph, select(graph, target, curves))
    return [*simplified, *rewriter.finish(), *absorb_fix_points(model)]


def _lower(rewriter: Rewriter, graph: ir.Graph, chosen: set[ir.Node]) -> None:
    def is_for_its_device(rule: Rule, node: ir.Node) -> bool:
        return is_op(node, DpuOp) or (node in chosen) != (rule in sinking.RULES)

    rewriter.tables.preferences = layout_preferences(graph, chosen)
    rewriter.apply((*lowering.RULES, *folding.BACKWARD_RULES, *sinking.RULES), where=is_for_its_device)
    # Pools are split early, so that the scales this leaves can still be folded.
    rewriter.apply(limits.POOL_RULES)
    # A quantized source prescribes the pool's own arithmetic.
    if not any(is_op(node, FIX_POINT) for node in graph):
        rewriter.apply(folding.AVERAGE_RULES)
    rewriter.apply(folding.FORWARD_RULES)
    rewriter.apply((*transposes.RULES, folding.fold_channel_order, *folding.FORWARD_RULES))
    rewriter.apply((*limits.RULES, folding.fuse_relu, folding.fold_padding, folding.merge_borders))
    rewriter.apply(transposes.RULES)
