"""Starts training where calibration ends: at the weights and positions that vaikit's quantizer finds."""

import numpy as np
import onnx_ir as ir

from vaikit.arch import resolve_target
from vaikit.compiler.passes import rewrite
from vaikit.data import Samples
from vaikit.ir import ops
from vaikit.ir.metadata import is_on_dpu, layers_of, position_of, real_constant
from vaikit.ir.nodes import dpu_op
from vaikit.partition import partition
from vaikit.qat.units import CONVOLUTIONS, Unit
from vaikit.quantize import quantize

# The largest DPU splits the fewest layers. What is learned does not depend on the target.
_TARGET = "ZCU104"


def take_calibration(imported: ir.Model, units: dict[str, Unit], samples: Samples) -> None:
    """Gives the units, whose keys are the layers of `imported`, the quantizer's weights and positions.

    The quantizer rescales channels across layers, so it may see only layers whose weights can all be copied back.
    The others are held on the CPU.
    """
    target = resolve_target(_TARGET)
    layers = {layer for node in imported.graph.all_nodes() for layer in layers_of(node)}
    held = {name for name in layers if name not in units or not _stays_as_it_is(units[name])}
    while True:
        model = imported.clone()
        rewrite(model, target, cpu_layers=held)
        partition(model, target, cpu_layers=held)
        on_dpu = {node: _unit_of(node, units) for node in model.graph if is_on_dpu(node)}
        changed = {name for node, unit in on_dpu.items() if _has_weights(node) and not unit for name in layers_of(node)}
        if not changed:
            break
        if changed <= held:
            return
        held |= changed
    if not on_dpu:
        return
    quantize(model, samples)
    for node, unit in on_dpu.items():
        if unit is not None:
            unit.weights = _weights_of(node, unit)
        if isinstance(dpu_op(node), ops.Convolution | ops.Add | ops.Concat):
            for name in units.keys() & set(layers_of(node)):
                units[name].position = position_of(node.outputs[0])


def _stays_as_it_is(unit: Unit) -> bool:
    return unit.calls == 1 and (unit.kind in (*CONVOLUTIONS, "Add", "Concatenate") or unit.selects)


def _has_weights(node: ir.Node) -> bool:
    is_sum_or_move = isinstance(dpu_op(node), ops.Add | ops.MaxPool | ops.Movement)
    return not is_sum_or_move or any(value.const_value is not None for value in node.inputs if value is not None)


def _unit_of(node: ir.Node, units: dict[str, Unit]) -> Unit | None:
    """Returns the convolution that a node is, if rewriting has left it whole."""
    op = dpu_op(node)
    found = [units[name] for name in layers_of(node) if name in units and units[name].kind in CONVOLUTIONS]
    if not isinstance(op, ops.Convolution) or len(found) != 1:
        return None
    (unit,) = found
    if [real_constant(value).size for value in node.inputs[1:] if value] != [array.size for array in unit.weights]:
        return None
    is_same = all(map(np.array_equal, _weights_of(node, unit), unit.weights))
    return unit if is_same and unit.activation in (None, op.activation) else None


def _weights_of(node: ir.Node, unit: Unit) -> list[np.ndarray]:
    kernel, bias = (real_constant(value) for value in node.inputs[1:] if value is not None)
    return [np.moveaxis(kernel, 0, -1).reshape(unit.weights[0].shape), bias]
