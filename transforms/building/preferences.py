"""Light work is done in the layout that later layers want, so that nothing is transposed twice."""

import math
from collections.abc import Collection
from dataclasses import replace

import onnx_ir as ir

from vaikit.constraints.standard import CONVOLUTIONS, PRODUCTS, WINDOW_POOLS
from vaikit.ir.matching import computed_operands, is_op, transpose_order
from vaikit.ir.nodes import FIX_POINT, known_shape, static_shape
from vaikit.transforms.building.views import is_view
from vaikit.transforms.tables import Preference


def layout_preferences(graph: ir.Graph, chosen: Collection[ir.Node]) -> dict[ir.Node, Preference]:
    """Passes each wish upstream, as far as the nodes chosen for the DPU reach."""
    wishes: dict[ir.Value, Preference] = {}
    preferences = {}
    for node in reversed(graph):
        if node in chosen or is_view(node) or is_op(node, FIX_POINT):
            wish = next((wishes[value] for value in node.outputs if value in wishes), Preference())
            wish = preferences[node] = _wish_for_inputs(node, wish)
            if wish != Preference():
                wishes.update(dict.fromkeys(computed_operands(node), wish))
    return preferences


def _wish_for_inputs(node: ir.Node, wish: Preference) -> Preference:
    shape = static_shape(node.inputs[0]) or ()
    if is_op(node, *CONVOLUTIONS, *WINDOW_POOLS, "DepthToSpace", "SpaceToDepth"):
        return Preference(1, len(shape), shape[0])
    if is_op(node, "BatchNormalization", "GlobalAveragePool", "GlobalMaxPool") and wish.channel_axis is None:
        return replace(wish, channel_axis=1, rank=len(shape))
    if is_op(node, *PRODUCTS):
        return Preference(calls=wish.calls)
    if wish.channel_axis is None or not is_view(node):
        return wish
    if is_op(node, "Transpose") and wish.rank == len(shape):
        return replace(wish, channel_axis=transpose_order(node)[wish.channel_axis])
    after = known_shape(node.outputs[0])
    channels = after[wish.channel_axis] if wish.rank == len(after) else None
    inner = math.prod(after[wish.channel_axis + 1 :])
    matching = [axis for axis, size in enumerate(shape) if size == channels and math.prod(shape[axis + 1 :]) == inner]
    return replace(wish, channel_axis=matching[-1] if matching else None, rank=len(shape))
