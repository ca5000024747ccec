"""Reads what quantizers write: roundings as QuantizeLinear pairs, and AMD's copies of the DPU's own gains."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.checks import is_op, operand
from vaikit.constraints.fallbacks import Fallback, is_reserved, set_fallback
from vaikit.constraints.sampling import Drift, resampling
from vaikit.constraints.standard import VIEWS, can_rewrite, clip_bounds
from vaikit.ir.nodes import FIX_POINT, computed_inputs, constant_of, fix_point_node, static_shape
from vaikit.ir.ops import HARD_SIGMOID_SLOPE
from vaikit.transforms.driver import Edit, Rewriter, rule

_KEEPS_SIGN = (*VIEWS, "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize", "Concat", FIX_POINT)
# The DPU's worst stand-in for 1/n is 10/256 for 1/25.
_LARGEST_GAIN_ERROR = 0.025


@dataclass(frozen=True)
class _Grid:
    """A pair lets through `step` times each whole number from `low` to `high`."""

    source: ir.Value
    step: float
    low: int
    high: int


def _grid(dequantize: ir.Node) -> _Grid | None:
    quantize = operand(dequantize).producer()
    if quantize is None or not is_op(quantize, "QuantizeLinear") or operand(quantize).dtype != ir.DataType.FLOAT:
        return None
    settings = {
        tuple(_single(value) for value in node.inputs[1:] if value is not None) for node in (quantize, dequantize)
    }
    step, zero = (*settings.pop(), 0)[:2]
    if settings or step is None or zero is None or not step > 0:
        return None
    lowest = -128 if operand(dequantize).dtype == ir.DataType.INT8 else 0
    return _Grid(operand(quantize), step, lowest - int(zero), lowest + 255 - int(zero))


def _single(value: ir.Value) -> float | None:
    array = constant_of(value)
    return array.item() if array is not None and array.size == 1 else None


@rule("DequantizeLinear")
def keep_power_of_two_scale(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A QuantizeLinear and DequantizeLinear with a symmetric power-of-two scale give the tensor its position."""
    grid = _grid(node)
    if grid is None or grid.low != -128:
        return None
    mantissa, exponent = math.frexp(grid.step)
    if mantissa != 0.5:
        return None
    edit.nodes.append(fix_point_node(grid.source, 1 - exponent))
    return edit.nodes[-1].outputs[0]


@rule("DequantizeLinear", exact=False)
def drop_foreign_scale(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A rounding whose scale or zero point the DPU lacks is left out, and the tensor is calibrated like any other.

    Quantizers delete a ReLU or ReLU6 whose work the range does, so that comes back.
    """
    grid = _grid(node)
    if grid is None:
        return None
    source = grid.source
    if grid.low < 0 or _is_rectified(source):
        return source
    if math.isclose(grid.high * grid.step, 6, rel_tol=1e-4):
        return edit.standard("Clip", [source, edit.constant(np.array(0)), edit.constant(np.array(6))], source.shape)
    return edit.standard("Relu", [source], source.shape)


def _is_rectified(value: ir.Value) -> bool:
    """A model's input counts, since its range only tells of the calibration data."""
    pending, seen = [value], set()
    while pending:
        node = pending.pop().producer()
        if node is None or node in seen or is_op(node, "Relu", "Sigmoid", "HardSigmoid", "Softmax"):
            continue
        seen.add(node)
        if is_op(node, *_KEEPS_SIGN):
            pending += computed_inputs(node)
        elif not is_op(node, "Clip") or (low := clip_bounds(node)[0]) is None or (low < 0).any():
            return False
    return True


@rule("Mul")
def drop_dpu_gain(node: ir.Node, edit: Edit) -> ir.Value | None:
    """AMD's quantizers multiply an average or a hard sigmoid by the slight gain that the DPU's own already has."""
    source, gain = operand(node), _single(operand(node, 1))
    if gain is None or source.shape != node.outputs[0].shape:
        return None
    maker = source.producer()
    while maker is not None and is_op(maker, "Transpose"):
        maker = operand(maker).producer()
    if is_op(maker, "Clip") and math.isclose(gain, HARD_SIGMOID_SLOPE, rel_tol=1e-6):
        return edit.standard("Mul", [source, edit.constant(np.array(1 / 6))], source.shape)
    if is_op(maker, "HardSigmoid") and math.isclose(gain, 6 * HARD_SIGMOID_SLOPE, rel_tol=1e-6):
        return source
    count = _averaged_count(maker)
    if not count or abs(gain - 1) > _LARGEST_GAIN_ERROR:
        return None
    multiplier = 128 * math.frexp(gain / count)[0]
    return source if math.isclose(multiplier, round(multiplier), rel_tol=1e-6) else None


def _averaged_count(node: ir.Node | None) -> int | None:
    if node is None or not is_op(node, "AveragePool", "GlobalAveragePool", "ReduceMean"):
        return None
    if is_op(node, "AveragePool"):
        return math.prod(node.attributes["kernel_shape"].as_ints())
    before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    return math.prod(before) // max(math.prod(after), 1) if before is not None and after is not None else None


_PAIR_RULES = (keep_power_of_two_scale, drop_foreign_scale)
RULES = (*_PAIR_RULES, drop_dpu_gain)


def read_roundings(graph: ir.Graph, rewriter: Rewriter, target: Target) -> None:
    """Comes before all other rules."""
    rewriter.apply(_PAIR_RULES)
    if not any(is_op(node, FIX_POINT) for node in graph):
        return
    rewriter.apply((drop_dpu_gain,))
    for node in graph:
        is_resize = is_op(node, "Resize") and not is_reserved(node) and can_rewrite(node, target)
        if is_resize and any(isinstance(pattern, Drift) for pattern in resampling(node).values()):
            set_fallback(node, Fallback.SOURCE_ROUNDING)
