"""Joins what the DPU computes in one step, so that training rounds only where the DPU does.

The rules of `transforms.folding` do the same to ONNX nodes. Training needs Keras layers, so the chains are found here.
"""

from collections.abc import Callable

from vaikit.ir import ops
from vaikit.qat.plan import Plan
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
    """A call that absorbs its only reader takes that reader's place, so later calls need no change.

    The walk comes to that place later, and the chain goes on from there.
    """
    readers = plan.only_readers()
    for node in list(plan.nodes):
        unit, reader = node.unit, readers.get(node)
        if reader and unit.kind in (*CONVOLUTIONS, AFFINE) and unit.calls == 1 and absorb(unit, reader.unit):
            if reader not in readers:  # It may be an output, whose name must stay.
                unit.name = reader.unit.name
            reader.unit, reader.args, reader.kwargs = unit, node.args, node.kwargs
            plan.nodes.remove(node)
