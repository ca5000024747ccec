"""The rules for splitting share these helpers."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from vaikit.constraints.checks import Predicate
from vaikit.constraints.hardware import HARDWARE
from vaikit.ir import ops
from vaikit.ir.nodes import known_shape
from vaikit.transforms.building.images import WeightLayer, activate, add_all, pad_or_crop
from vaikit.transforms.building.views import reshaped
from vaikit.transforms.driver import Condition, Edit


def breaks(*checks: Predicate) -> Condition:
    """Returns the condition that a node breaks one of these limits of the hardware."""
    limits = [limit for limit in HARDWARE.constraints if limit.check in checks]
    return lambda node, target: any(limit.violation(node, target) for limit in limits)


def swap_rows_and_columns(edit: Edit, image: ir.Value) -> ir.Value:
    calls, rows, columns, channels = known_shape(image)
    if 1 in (rows, columns):
        return reshaped(edit, image, (calls, columns, rows, channels))
    return edit.dpu(ops.SwapRowsAndColumns(), image)


def with_padding_outside(edit: Edit, layer: WeightLayer) -> WeightLayer:
    return replace(layer.with_op(pads=ops.NO_PADS), image=pad_or_crop(edit, layer.image, layer.op.pads))


def sum_of(edit: Edit, whole: WeightLayer, parts: list[WeightLayer]) -> ir.Value:
    """The first part carries the bias, and the activation follows the sum."""
    edit.adds_rounding = True
    biases = [whole.bias, *[np.zeros_like(whole.bias)] * (len(parts) - 1)]
    terms = [replace(part.with_op(activation="none"), bias=bias) for part, bias in zip(parts, biases, strict=True)]
    return activate(edit, add_all(edit, [term.build(edit) for term in terms]), whole.op.activation)
