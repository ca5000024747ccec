"""Some work that the DPU could do would be ruined by int8. It is found from the constants alone."""

import math

import numpy as np
import onnx_ir as ir

from vaikit.constraints.fallbacks import Fallback
from vaikit.constraints.standard import CONVOLUTIONS, MOVEMENTS, PRODUCTS, REDUCTIONS, WINDOW_POOLS
from vaikit.ir.matching import (
    VIEWS,
    computed_operands,
    constant_operand,
    downstream,
    is_op,
    operand,
    parameter,
    upstream,
)
from vaikit.ir.nodes import FIX_POINT, static_shape

# Of int8's seven bits, a feature keeps three beside one that is this much larger.
_MAX_RATIO = 16
_MAX_TRANSFORM_SIZE = 4 * 4

_WEIGHT_LAYERS = (*CONVOLUTIONS, *PRODUCTS)
_READING_FEATURES = (*_WEIGHT_LAYERS, *WINDOW_POOLS, *REDUCTIONS, "Relu", FIX_POINT)
_MOVING = (*VIEWS, *MOVEMENTS, "Cast")
_KEEPING_MAGNITUDES = ("Add", "Sum", "Mul", "Div", "Max", "Clip", "Sqrt", "ReduceSum", "ReduceMean", "AveragePool")
_TAKING_MAGNITUDES = ("Abs", "Pow", "ReduceL2", "ReduceSumSquare")


def needing_float(graph: ir.Graph) -> dict[ir.Node, Fallback]:
    return (
        dict.fromkeys(_normalizing_inputs(graph), Fallback.UNEVEN_INPUT)
        | dict.fromkeys(_decoding_outputs(graph), Fallback.DECODED_OUTPUT)
        | dict.fromkeys(_before_logarithms(graph), Fallback.BEFORE_LOGARITHM)
        | dict.fromkeys(_making_coordinates(graph), Fallback.COORDINATES)
    )


def _constant_operand(node: ir.Node | None, *op_types: str) -> np.ndarray | None:
    return constant_operand(node) if is_op(node, *op_types) else None


def _gain(node: ir.Node | None) -> np.ndarray | None:
    """Returns the constant by which a node multiplies, if it is positive, as a spread or a stride is."""
    constant = _constant_operand(node, "Mul", "Div")
    if constant is None or not (constant > 0).all():
        return None
    return 1 / constant if is_op(node, "Div") else constant


def _offset(node: ir.Node | None) -> np.ndarray | None:
    constant = _constant_operand(node, "Add", "Sub")
    return None if constant is None else np.abs(constant)


def _is_uneven(gain: np.ndarray | None) -> bool:
    return gain is not None and bool(gain.max() > _MAX_RATIO * gain.min())


def _step_before(node: ir.Node) -> ir.Node | None:
    return next((value.producer() for value in computed_operands(node)), None)


def _normalizing_inputs(graph: ir.Graph) -> list[ir.Node]:
    """Finds the standardization of raw features whose spreads are unlike, or tiny beside their means."""
    raw, found = set(graph.inputs), []
    for node in graph:
        if not is_op(node, *_MOVING, "Add", "Sub", "Mul", "Div", "BatchNormalization"):
            continue
        if not raw.issuperset(computed_operands(node)):
            continue
        gain, mean = _gain(node), _offset(_step_before(node))
        if is_op(node, "BatchNormalization") and (variance := parameter(node, 4)) is not None:
            gain = 1 / np.sqrt(np.abs(variance) + node.attributes.get_float("epsilon", 1e-5))
            mean = parameter(node, 3)
        # Subtracting a mean pixel, with a gain of 1, does not promise a spread of 1.
        far_from_zero = gain is not None and mean is not None and (np.abs(mean) * gain * (gain != 1) > _MAX_RATIO).any()
        if _is_uneven(gain) or far_from_zero:
            found.append(node)
        else:
            raw.update(node.outputs)
    return found


def _decoding_outputs(graph: ir.Graph) -> list[ir.Node]:
    """Finds, after the last weights, grids and anchors added to boxes and predictions scaled back to their units."""
    after_weights = downstream(graph, lambda node: is_op(node, *_WEIGHT_LAYERS))
    last = after_weights - upstream(graph, lambda node: is_op(node, *_READING_FEATURES))
    return [node for node in graph if node in last and (_is_uneven(_gain(node)) or _adds_far_offset(node))]


def _adds_far_offset(node: ir.Node) -> bool:
    offset = _offset(node)
    if offset is None:
        return False
    if (gain := _gain(_step_before(node))) is not None:
        return bool((offset > _MAX_RATIO * gain).any())
    # Even a small grid takes bits from the fractions of a cell, on which a box's overlap with the truth depends.
    return _is_grid(offset) and bool(offset.max() > _MAX_RATIO / 4)


def _is_grid(constant: np.ndarray) -> bool:
    return sum(size > 1 for size in constant.shape) > 1


def _making_coordinates(graph: ir.Graph) -> list[ir.Node]:
    """Finds where a flow or a transform meets the fixed grid, on the way to GridSample or to whole pixels."""
    coordinates: set[ir.Value | None] = set()
    found = []
    for node in reversed(graph):
        if is_op(node, "GridSample"):
            coordinates.add(node.inputs[1])
        elif is_op(node, "Floor", "Round"):
            coordinates.add(operand(node))
        elif not coordinates.isdisjoint(node.outputs):
            if _moves_grid(node):
                found.append(node)
            elif is_op(node, *_MOVING, "Add", "Sub", "Mul", "Div", "Clip", "Max", "Min"):
                coordinates.update(computed_operands(node))
    return found


def _moves_grid(node: ir.Node) -> bool:
    if (offset := _offset(node)) is not None:
        return _is_grid(offset) or bool(offset.max(initial=0) > _MAX_RATIO / 2)
    if _constant_operand(node, *PRODUCTS) is None:
        return False
    size = _sample_size(node.outputs[0])
    return all(_sample_size(value) <= _MAX_TRANSFORM_SIZE < size for value in computed_operands(node))


def _sample_size(value: ir.Value) -> int:
    """An unknown size counts as 0."""
    shape = static_shape(value)
    return 0 if shape is None else math.prod(shape[1:])


def _before_logarithms(graph: ir.Graph) -> list[ir.Node]:
    """Finds what makes a log spectrogram: filters with no bias, a magnitude, and a bank of non-negative weights."""
    magnitudes: set[ir.Value] = set()
    signals: set[ir.Value] = set()
    found = []
    for node in reversed(graph):
        if is_op(node, "Log"):
            magnitudes.add(operand(node))
        elif not magnitudes.isdisjoint(node.outputs) or (is_op(node, "Sqrt") and node.outputs[0] in signals):
            if is_op(node, *_TAKING_MAGNITUDES) or (is_op(node, "Mul") and node.inputs[0] is node.inputs[1]):
                signals.update(computed_operands(node))
            elif is_op(node, *_MOVING, *_KEEPING_MAGNITUDES) or _is_filter_bank(node):
                magnitudes.update(computed_operands(node))
            else:
                continue
            found.append(node)
        elif not signals.isdisjoint(node.outputs) and (is_op(node, *_MOVING, "Neg", "Mul") or _is_filter(node)):
            signals.update(computed_operands(node))
            found.append(node)
    return found


def _is_filter(node: ir.Node) -> bool:
    return is_op(node, *_WEIGHT_LAYERS) and ((bias := parameter(node, 2)) is None or not bias.any())


def _is_filter_bank(node: ir.Node) -> bool:
    weights = _constant_operand(node, *_WEIGHT_LAYERS)
    return weights is not None and bool(weights.min(initial=0) >= 0)
