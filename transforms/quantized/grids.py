"""Recognizes a rounding to a grid, in the forms that quantizers write it."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir.matching import VIEWS, is_op, operand, optional_operand
from vaikit.ir.nodes import FIX_POINT, constant_of, rounding_position

_SELECTING = (*VIEWS, "MaxPool", "Relu", "Slice", "Split")
_MULTIPLYING = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Mul")


@dataclass(frozen=True)
class Grid:
    """The rounding lets through `step` times each whole number from `low` to `high`."""

    source: ir.Value
    step: np.ndarray
    """It broadcasts against the source, so each channel may have its own."""
    low: int
    high: int
    floors: bool
    has_clip: bool
    """The file states the range itself, as it does for a model that was trained with it."""

    @property
    def position(self) -> int | None:
        """The grid has a position if it has one step, and that is a power of two."""
        mantissa, exponent = math.frexp(self.step.max())
        return 1 - exponent if mantissa == 0.5 and self.step.min() == self.step.max() else None


def single(value: ir.Value | None) -> float | None:
    """Returns the one number that a constant holds, however often."""
    array = constant_of(value)
    return float(array.flat[0]) if array is not None and array.size and (array == array.flat[0]).all() else None


def grid_of(last: ir.Node) -> Grid | None:
    """Matches, backwards from the final scaling, any order of a rounding, clips and whole offsets after a division.

    That covers QuantizeLinear with DequantizeLinear, Brevitas's Clip between the two, and QONNX written out in float.
    """
    step, zero = _step(last), _zero_point(last)
    # `offset` is what the nodes that were passed add, and `low` and `high` bound their result.
    low, high, offset, rounding = -math.inf, math.inf, -zero, ""
    node = operand(last).producer() if step is not None else None
    while node is not None and not is_op(node, "Div", "QuantizeLinear"):
        numbers = [single(value) for value in node.inputs[1:]]
        if is_op(node, "Round", "Floor") and not rounding:
            rounding = node.op_type
        elif is_op(node, "Add", "Sub") and numbers[0] is not None and numbers[0].is_integer():
            offset += numbers[0] if node.op_type == "Add" else -numbers[0]
        elif is_op(node, "Clip") and len(numbers) == 2 and numbers[0] is not None and numbers[1] is not None:
            low, high = max(low, numbers[0] + offset), min(high, numbers[1] + offset)
        elif rounding or not is_op(node, "Cast") or node.outputs[0].dtype not in (ir.DataType.FLOAT, ir.DataType.INT32):
            return None
        node = operand(node).producer()
    if node is None or step is None or operand(node).dtype != ir.DataType.FLOAT:
        return None
    has_clip = math.isfinite(high - low)
    if node.op_type == "QuantizeLinear":
        lowest = -128 if node.outputs[0].dtype == ir.DataType.INT8 else 0
        low, high, rounding = max(low, lowest + offset), min(high, lowest + 255 + offset), "Round"
    is_whole = low < high and float(low).is_integer() and float(high).is_integer()
    divisor = _step(node)
    is_undone = divisor is not None and np.array_equal(divisor, step) and offset + _zero_point(node) == 0
    if not (rounding and is_whole and is_undone):
        return None
    return Grid(operand(node), step, int(low), int(high), rounding == "Floor", has_clip)


def _step(node: ir.Node) -> np.ndarray | None:
    step, shape = constant_of(node.inputs[1]), operand(node).shape
    if step is None or not step.size or not (step > 0).all():
        return None
    if step.size == 1:
        return step.reshape(())
    if is_op(node, "Mul", "Div"):
        return step if shape == node.outputs[0].shape else None
    return step.reshape(-1, *[1] * (-(node.attributes.get_int("axis", 1) + 1) % len(shape))) if shape else None


def _zero_point(node: ir.Node) -> float:
    """Returns NaN, which matches nothing, for one that is computed or differs between channels."""
    if optional_operand(node, 2) is None:
        return 0
    zero = single(node.inputs[2])
    return math.nan if zero is None else zero


def exact_position(value: ir.Value | None, depth: int = 16) -> float:
    """Returns the coarsest position that is known to hold every value of a tensor exactly, or infinity."""
    array, node = constant_of(value), value.producer() if value is not None else None
    if array is not None:
        return _exact_position_of(array)
    if node is None or not depth:
        return math.inf
    if is_op(node, FIX_POINT):
        return rounding_position(node)
    inputs = node.inputs[:1] if is_op(node, *_SELECTING, "AveragePool") else node.inputs
    is_known = is_op(node, *_SELECTING, *_MULTIPLYING, "Add", "AveragePool", "Concat", "Sub")
    given = [exact_position(each, depth - 1) for each in inputs if each is not None] if is_known else [math.inf]
    if is_op(node, "AveragePool"):
        share = 1 / math.prod(node.attributes["kernel_shape"].as_ints())
        return given[0] + _exact_position_of(np.array(share))
    return max([sum(given[:2]), *given[2:]]) if is_op(node, *_MULTIPLYING) and math.inf not in given else max(given)


def _exact_position_of(array: np.ndarray) -> float:
    """Numbers that need more than 8 bits are taken to be on no grid."""
    peak = float(np.abs(array).max(initial=0))
    if not 0 < peak < math.inf:
        return math.inf if peak else -math.inf
    first = -math.frexp(peak)[1]
    return next((place for place in range(first, first + 9) if not (np.ldexp(array, place) % 1).any()), math.inf)
