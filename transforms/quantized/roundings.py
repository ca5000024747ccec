"""Reads what quantizers write: roundings to a grid, and AMD's copies of the DPU's own gains."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.fallbacks import Fallback, is_reserved, set_fallback
from vaikit.constraints.sampling import Drift, resampling
from vaikit.constraints.standard import CONVOLUTIONS, PRODUCTS, can_rewrite, clip_bounds
from vaikit.ir.matching import VIEWS, is_op, made_by, operand, readers_beyond, source_behind
from vaikit.ir.metadata import layers_of
from vaikit.ir.nodes import FIX_POINT, computed_inputs, constant_of, fix_point_node, rounding_position, static_shape
from vaikit.ir.ops import HARD_SIGMOID_SLOPE, LEAKY_SLOPE
from vaikit.ir.traversal import reachable
from vaikit.records import Note
from vaikit.transforms.building.views import is_view
from vaikit.transforms.driver import Edit, Rewriter, rule
from vaikit.transforms.quantized.grids import Grid, exact_position, grid_of, single
from vaikit.transforms.tables import SideTables

_KEEPS_SIGN = (*VIEWS, "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize", "Concat", FIX_POINT)
_LINEAR = (*CONVOLUTIONS, *PRODUCTS, *VIEWS, "Add", "BatchNormalization", "Mul")
# The DPU's worst stand-in for 1/n is 10/256 for 1/25.
_LARGEST_GAIN_ERROR = 0.025
# A value with this many bits beyond a grid's lies halfway between two of its steps once in 256 times.
_BITS_THAT_MAKE_HALVES_RARE = 8


def _fixed(edit: Edit, value: ir.Value, position: int) -> ir.Value:
    return edit.add(fix_point_node(value, position))


def _rounded_to_even(edit: Edit, value: ir.Value, position: int, extra_bits: int) -> ir.Value:
    """Rounds halves to even, as ONNX does. With few extra bits they are common, and a narrow grid's step is large.

    A rounding is the mean of two at twice the step, one for every other threshold. Lowering the second by less than
    the value's own step sends its ties down.
    """
    exact, half = _fixed(edit, value, position + extra_bits), 2.0 ** -(position + 1)
    offsets = (-half, half * (1 - 2.0**-extra_bits))
    parts = [_fixed(edit, edit.elementwise("Add", exact, offset), position - 1) for offset in offsets]
    return edit.elementwise("Mul", _fixed(edit, edit.elementwise("Add", *parts), position - 1), 0.5)


def _rounded(edit: Edit, value: ir.Value, position: int, grid: Grid) -> ir.Value:
    """Rounds to the grid's whole numbers at a position, and clips them exactly where int8 alone would not."""
    step, low, high = 2.0**-position, grid.low, grid.high
    # With fewer than 8 bits a step is large, so it matters how finely the unrounded value is known.
    extra_bits = exact_position(value) - position if high < 64 else 0
    may_differ = extra_bits == math.inf and source_behind(grid.source, is_view).producer() is not None
    if low == 0 and not _is_rectified(value):
        value = edit.elementwise("Relu", value)
    if grid.floors:  # The DPU rounds halves up, which is the floor of half a step more.
        value = edit.elementwise("Add", value, -step / 2)
    elif extra_bits > 0 and max(-low, high + 1) * 2**extra_bits <= 128:
        value = _rounded_to_even(edit, value, position, int(extra_bits))
    else:
        may_differ |= 0 < extra_bits < _BITS_THAT_MAKE_HALVES_RARE
    if may_differ:
        edit.tables.inexact_roundings.append(layers_of(edit.node)[0])
    value = _fixed(edit, value, position)
    if high == 127 and low in (-128, -127, 0):
        return value
    # ReLU clips the distance below `high`, and then that above `low`. ReLU6 would need a scale that is not exact.
    for top in (high, high - low):
        below = edit.elementwise("Add", edit.elementwise("Mul", value, -1), top * step)
        value = _fixed(edit, edit.elementwise("Relu", below), position)
    return _fixed(edit, edit.elementwise("Add", value, low * step), position) if low else value


def _fits_int8(grid: Grid) -> bool:
    """Clipping takes room, so a grid must either fill int8 or span at most half of it."""
    return (grid.low in (-128, -127) and grid.high == 127) or grid.low <= 0 <= grid.high <= grid.low + 127


def _kept(edit: Edit, grid: Grid) -> ir.Value | None:
    """Keeps a rounding, if need be between two scalings that bring its step to the nearest power of two.

    A plain 8-bit pair with such a step comes from calibration, which the quantizer does better for the DPU.
    """
    if grid.position is not None:
        return _rounded(edit, grid.source, grid.position, grid)
    if not grid.has_clip:
        return None
    position = -round(math.log2(grid.step.max()))
    factor = 2.0**-position / grid.step.astype(np.float64)
    rounded = _rounded(edit, edit.elementwise("Mul", grid.source, factor), position, grid)
    return edit.elementwise("Mul", rounded, 1 / factor)


@rule("DequantizeLinear", "Mul")
def keep_power_of_two_scale(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A rounding to at most 8 bits with a power-of-two scale gives the tensor its position, and keeps its range."""
    grid = grid_of(node)
    return _kept(edit, grid) if grid and grid.position is not None and _fits_int8(grid) else None


@rule("DequantizeLinear", "Mul")
def keep_trained_rounding(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A rounding that states its range, as Brevitas's do, is kept at any scale. The layers around it take the scale."""
    grid = grid_of(node)
    return _kept(edit, grid) if grid and _fits_int8(grid) else None


@rule("DequantizeLinear", "Mul", exact=False)
def halve_unsigned_scale(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A rounding to 8 unsigned bits keeps its range at twice the step, since int8 has 7 bits above zero."""
    grid = grid_of(node)
    if grid is None or grid.low != 0 or grid.high not in (254, 255):
        return None
    return _kept(edit, replace(grid, step=2 * grid.step, high=127, floors=False))


@rule("DequantizeLinear", "Mul", exact=False)
def drop_foreign_scale(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Any other rounding to 8 bits or more is left out, and the tensor is calibrated like any other.

    Quantizers delete a ReLU or ReLU6 whose work the range does, so that comes back.
    """
    grid = grid_of(node)
    if grid is None or grid.high - grid.low <= 127:
        return None
    source = grid.source
    # An input's range only tells of the calibration data, and stands for no ReLU.
    if grid.low < 0 or _is_rectified(source, trusts_inputs=True):
        return source
    if np.allclose(grid.high * grid.step, 6, rtol=1e-4):
        return edit.elementwise("Clip", source, 0, 6)
    return edit.elementwise("Relu", source)


def _is_rectified(value: ir.Value, *, trusts_inputs: bool = False) -> bool:
    """Tells whether a value is never negative, given that the model's inputs are not if it `trusts_inputs`."""

    def sources(each: ir.Value) -> list[ir.Value]:
        node = each.producer()
        if not is_op(node, *_KEEPS_SIGN) or node.attributes.get_string("mode") == "cubic":
            return []  # Cubic interpolation overshoots.
        return list(filter(None, node.inputs)) if is_op(node, "Concat") else [operand(node)]

    def is_non_negative(each: ir.Value) -> bool:
        node, array = each.producer(), constant_of(each)
        if node is None:
            return trusts_inputs if array is None else bool((array >= 0).all())
        if is_op(node, "Clip"):
            return (low := clip_bounds(node)[0]) is not None and bool((low >= 0).all())
        return is_op(node, "Relu", "Sigmoid", "HardSigmoid", "Softmax")

    return all(is_non_negative(each) for each in reachable([value], sources) if not sources(each))


@rule("Mul")
def drop_dpu_gain(node: ir.Node, edit: Edit) -> ir.Value | None:
    """AMD's quantizers multiply an average or a hard sigmoid by the slight gain that the DPU's own already has."""
    source, gain = operand(node), single(operand(node, 1))
    if gain is None or source.shape != node.outputs[0].shape:
        return None
    maker = source_behind(source, lambda each: is_op(each, "Transpose")).producer()
    if is_op(maker, "Clip") and math.isclose(gain, HARD_SIGMOID_SLOPE, rel_tol=1e-6):
        return edit.elementwise("Mul", source, 1 / 6)
    if is_op(maker, "HardSigmoid") and math.isclose(gain, 6 * HARD_SIGMOID_SLOPE, rel_tol=1e-6):
        return source
    count = _averaged_count(maker)
    if not count or abs(gain - 1) > _LARGEST_GAIN_ERROR:
        return None
    multiplier = 128 * math.frexp(gain / count)[0]
    return source if math.isclose(multiplier, round(multiplier), rel_tol=1e-6) else None


def _averaged_count(node: ir.Node | None) -> int | None:
    if not is_op(node, "AveragePool", "GlobalAveragePool", "ReduceMean"):
        return None
    if is_op(node, "AveragePool"):
        return math.prod(node.attributes["kernel_shape"].as_ints())
    before, after = static_shape(node.inputs[0]), static_shape(node.outputs[0])
    return math.prod(before) // max(math.prod(after), 1) if before is not None and after is not None else None


@rule("Clip")
def drop_bound_beyond_rounding(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A clip's bound is left out where the rounding after it saturates first."""
    users = readers_beyond(node.outputs[0], lambda user: is_op(user, *VIEWS) and not user.outputs[0].is_graph_output())
    if node.outputs[0].is_graph_output() or not users or not all(is_op(user, FIX_POINT) for user in users):
        return None
    step = 2.0 ** -min(map(rounding_position, users))
    low, high = clip_bounds(node)
    is_idle = (low is not None and low <= -128 * step, high is not None and high >= 127 * step)
    # ReLU6 is free on the DPU, and needs both of its bounds.
    if not any(is_idle) or (low, high) == (0, 6):
        return None
    bounds = [None if idle else bound for bound, idle in zip(node.inputs[1:], is_idle, strict=False)]
    return edit.standard("Clip", [operand(node), *bounds], node.outputs[0].shape) if any(bounds) else operand(node)


@rule(FIX_POINT)
def split_leaky_layer(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Where the file rounds only after a leaky ReLU or PReLU, the layer before it is computed once for each sign.

    Its own result would span far more than the rounded one, and no position that the file gives would suit it.
    """
    leaky = made_by(operand(node), "LeakyRelu", "PRelu")
    if leaky is None or is_reserved(leaky):
        return None
    alpha = np.array(leaky.attributes.get_float("alpha", 0.01))
    slope = constant_of(leaky.inputs[1]) if is_op(leaky, "PRelu") else alpha
    if slope is None or (edit.target.conv_leaky_relu and (slope == LEAKY_SLOPE).all()) or not slope.any():
        return None
    chain, value = [], operand(leaky)
    while (maker := value.producer()) and is_op(maker, *_LINEAR) and computed_inputs(maker) == [maker.inputs[0]]:
        chain.append(maker)
        value = operand(maker)
    if not chain or not is_op(maker, FIX_POINT) or any(is_reserved(each) for each in chain):
        return None
    if not all(len(each.outputs[0].uses()) == 1 and can_rewrite(each, edit.target) for each in (leaky, *chain)):
        return None
    if not any(is_op(each, *CONVOLUTIONS, *PRODUCTS) for each in chain):
        return None
    for each in reversed(chain):
        value = edit.copy(each, [value, *each.inputs[1:]], each.outputs[0].shape)
    position = rounding_position(node)
    positive = _fixed(edit, edit.elementwise("Relu", operand(leaky)), position)
    negative = _fixed(edit, edit.elementwise("Relu", edit.elementwise("Mul", value, -np.abs(slope))), position)
    signed = _fixed(edit, edit.elementwise("Mul", negative, np.where(slope < 0, 1, -1)), position)
    return _fixed(edit, edit.elementwise("Add", positive, signed), position)


_GRID_RULES = (keep_power_of_two_scale, keep_trained_rounding, halve_unsigned_scale, drop_foreign_scale)
RULES = (*_GRID_RULES, drop_dpu_gain, drop_bound_beyond_rounding, split_leaky_layer)


def read_roundings(graph: ir.Graph, rewriter: Rewriter, target: Target) -> None:
    """Comes before all other rules."""
    rewriter.apply(_GRID_RULES)
    if not any(is_op(node, FIX_POINT) for node in graph):
        return
    # The file's positions, and not the calibration data, say where these tensors saturate.
    rewriter.tables.peaks = {}
    rewriter.apply((drop_dpu_gain, drop_bound_beyond_rounding, split_leaky_layer))
    for node in graph:
        is_resize = is_op(node, "Resize") and not is_reserved(node) and can_rewrite(node, target)
        if is_resize and any(isinstance(pattern, Drift) for pattern in resampling(node).values()):
            set_fallback(node, Fallback.SOURCE_ROUNDING)


def rounding_notes(tables: SideTables) -> list[Note]:
    """Warns where the DPU may land on another step of a narrow grid than the file does."""
    if not tables.inexact_roundings:
        return []
    text = (
        "The file rounds activations to fewer than 8 bits, and the DPU may not reproduce that exactly, first at "
        f"{tables.inexact_roundings[0]!r}. A value that differs is a whole step off, so outputs can be far from the "
        "file's own. Check the task's accuracy with `vaikit evaluate`, or export the model with 8-bit activations."
    )
    return [Note(text, "warning")]
