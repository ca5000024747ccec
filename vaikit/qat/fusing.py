"""Joins what the DPU computes in one step, so that training rounds only where the DPU does.

The rules of `transforms.folding` do the same to ONNX nodes. Training needs Keras layers, so the chains are found here.
"""

from collections.abc import Callable
from typing import Any

from vaikit.frontends.keras.network import map_leaves
from vaikit.ir import ops
from vaikit.qat.plan import CallResult, Plan, UnitCall
from vaikit.qat.units import AFFINE, CONVOLUTIONS, Unit
from vaikit.transforms.building.weights import fold_affine


def fuse(plan: Plan) -> None:
    for absorb in (_absorb_affine, _absorb_activation):
        _merge_chains(plan, absorb)


def _absorb_affine(first: Unit, second: Unit) -> bool:
    if second.kind != AFFINE:
        return False
    (kernel, bias), (scale, shift) = first.weights, second.weights
    # Keras has the outputs last, but before the inputs if transposed, and as (inputs, multiplier) if depthwise.
    by_output = kernel.reshape(-1, len(bias)) if first.kind.startswith("Depthwise") else kernel
    folded, bias = fold_affine(by_output, bias, scale, shift, -2 if first.kind.endswith("Transpose") else -1)
    first.weights = [folded.reshape(kernel.shape), bias]
    return True


def _absorb_activation(first: Unit, second: Unit) -> bool:
    op = ops.DepthwiseConv if first.kind == AFFINE or first.kind.startswith("Depthwise") else ops.Conv
    if first.activation or not second.activation or second.weights or not op.applies(second.activation):
        return False
    first.activation, first.slope = second.activation, second.config.get("alpha", 0.0)
    return True


def _merge_chains(plan: Plan, absorb: Callable[[Unit, Unit], bool]) -> None:
    readers = plan.only_readers()
    merged: dict[UnitCall, UnitCall] = {}
    for node in plan.nodes:
        if node in merged or node.unit.kind not in (*CONVOLUTIONS, AFFINE) or node.unit.calls > 1:
            continue
        last = node
        while last in readers and absorb(node.unit, readers[last].unit):
            last = readers[last]
            merged[last] = node
        if last not in readers:  # It may be an output, whose name must stay.
            node.unit.name = last.unit.name

    def redirect(leaf: Any) -> Any:
        return CallResult(merged[leaf.node]) if isinstance(leaf, CallResult) and leaf.node in merged else leaf

    plan.nodes = [node for node in plan.nodes if node not in merged]
    for node in plan.nodes:
        node.args, node.kwargs = map_leaves(redirect, [node.args, node.kwargs])
    plan.outputs = map_leaves(redirect, plan.outputs)
