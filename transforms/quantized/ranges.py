"""Gives the tensors that rewrites add to a quantized source their positions, from the file's own and with no data.

Two bounds limit a tensor's range. Interval analysis carries the ranges of earlier pins forward. A backward pass finds
the magnitude beyond which the later pins would saturate anyway. A tensor that neither bounds well is one that the
source itself leaves in float, and is calibrated.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.metadata import position_of, set_position
from vaikit.ir.nodes import computed_inputs, constant_of, dpu_op
from vaikit.ir.shift_limits import FARTHEST
from vaikit.transforms.building.images import WeightLayer, weight_layer
from vaikit.transforms.quantized.shifts import nearest_possible


@dataclass(frozen=True)
class _Interval:
    low: float = -math.inf
    high: float = math.inf
    is_tight: bool = False
    """Ordinary inputs can reach its ends, as they cannot those of a sum of many terms of both signs."""

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


def infer_positions(graph: ir.Graph) -> None:
    nodes = [node for node in graph if dpu_op(node)]
    intervals: dict[ir.Value, _Interval] = {}
    for node in nodes:
        inputs = [intervals.get(value) or _stated(value) for value in node.inputs if value is not None]
        result, found = node.outputs[0], _forward(node, inputs)
        pinned = _stated(result)
        low, high = max(found.low, pinned.low), min(found.high, pinned.high)
        intervals[result] = _Interval(min(low, high), max(low, high), found.is_tight or pinned.is_tight)

    # A value is enclosed if only pins follow it, with nothing between that would amplify its rounding.
    needs: dict[ir.Value, float] = {}
    enclosed: set[ir.Value] = set()
    values = dict.fromkeys(value for node in nodes for value in (*computed_inputs(node), node.outputs[0]))
    order = {node: index for index, node in enumerate(nodes)}
    found_positions = {}
    for value in sorted(values, key=lambda value: -order.get(value.producer(), -1)):  # type: ignore[arg-type]
        if position_of(value) is not None:
            needs[value] = _stated(value).magnitude
            enclosed.add(value)
            continue
        users, interval = value.consumers(), intervals.get(value, _Interval())
        stays = bool(users) and not value.is_graph_output() and all(user in order for user in users)
        needs[value] = max(_backward(user, value, needs, intervals) for user in users) if stays else math.inf
        if stays and all(user.outputs[0] in enclosed and _has_tight_range(user) for user in users):
            enclosed.add(value)
        is_bounded = interval.is_tight and (value in enclosed or _only_moves_or_scales(value.producer()))
        # A tensor that is always zero suits any position, so it takes the one that its readers need.
        magnitude = min(needs[value], interval.magnitude) or needs[value]
        if (is_bounded or needs[value] < math.inf) and 0 < magnitude < math.inf:
            # The slack keeps float rounding, and a pool's gain, from costing a whole bit.
            found_positions[value] = math.floor(math.log2(128 / magnitude) + 0.01)
    for value in values:
        if value in found_positions:
            _pin(value, int(np.clip(found_positions[value], -FARTHEST, FARTHEST)))


def _pin(value: ir.Value, position: int) -> None:
    """An operator that only selects keeps its input's position, since a Reshape cannot do otherwise."""
    node = value.producer()
    op = dpu_op(node)
    inherited = position_of(computed_inputs(node)[0]) if node and op and op.selects else None
    set_position(value, nearest_possible(value, position) if inherited is None else inherited)


def _stated(value: ir.Value) -> _Interval:
    array, position = constant_of(value), position_of(value)
    if array is not None:
        return _Interval(float(array.min()), float(array.max()), True)
    return _Interval() if position is None else _Interval(-128 * 2.0**-position, 127 * 2.0**-position, True)


def _only_moves_or_scales(node: ir.Node | None) -> bool:
    op = dpu_op(node)
    return node is not None and op is not None and (op.selects or isinstance(op, ops.Movement) or _is_scaling(node))


def _is_scaling(node: ir.Node) -> bool:
    layer = WeightLayer.of(node)
    return layer is not None and layer.is_pointwise and bool((np.count_nonzero(_rows(layer), axis=1) <= 1).all())


def _rows(layer: WeightLayer) -> np.ndarray:
    """Returns the weights with a row for each output channel."""
    return np.moveaxis(layer.weights, layer.op.output_axis, 0).reshape(len(layer.bias), -1)


def _has_tight_range(node: ir.Node) -> bool:
    """A convolution has one if each output's weights have one sign, as those of an average or an interpolation do."""
    if (layer := WeightLayer.of(node)) is not None:
        rows = _rows(layer)
        return bool(((rows.min(axis=1) >= 0) | (rows.max(axis=1) <= 0)).all())
    return isinstance(dpu_op(node), ops.Movement | ops.Pool | ops.Add | ops.Mul | ops.ChannelMul | ops.HardSigmoid)


def _forward(node: ir.Node, inputs: Sequence[_Interval]) -> _Interval:
    op = dpu_op(node)
    assert op is not None
    low, high = min(0, *(each.low for each in inputs)), max(0, *(each.high for each in inputs))
    if isinstance(op, ops.HardSigmoid):
        return _Interval(0, 1, True)
    if not math.isfinite(high - low) or isinstance(op, ops.BatchMatMul | ops.Pointwise):
        low, high = -math.inf, math.inf
    elif isinstance(op, ops.Convolution):
        low, high = _sums(weight_layer(node), min(inputs[0].low, 0), max(inputs[0].high, 0))
    elif isinstance(op, ops.Add):
        low, high = sum(each.low for each in inputs), sum(each.high for each in inputs)
    elif isinstance(op, ops.Mul | ops.ChannelMul):
        corners = np.outer([inputs[0].low, inputs[0].high], [inputs[1].low, inputs[1].high])
        low, high = corners.min(), corners.max()
    is_tight = all(each.is_tight for each in inputs) and _has_tight_range(node)
    if op.fused_activation == "relu6":
        return _Interval(0, min(high, 6), True)
    return _Interval(max(low, 0) if op.fused_activation == "relu" else low, high, is_tight)


def _sums(layer: WeightLayer, low: float, high: float) -> tuple[float, float]:
    """Bounds a convolution's results. Each output pixel of a transposed one reads one phase of the kernel."""
    rows, columns = layer.op.strides if layer.op.is_transposed else (1, 1)
    axes = (0, 1, 2) if layer.op.is_depthwise else (1, 2, 3)
    phases = [layer.weights[:, row::rows, column::columns] for row in range(rows) for column in range(columns)]
    gains = np.array([np.maximum(phase, 0).sum(axes, float) for phase in phases])
    losses = np.array([np.minimum(phase, 0).sum(axes, float) for phase in phases])
    return (gains * low + losses * high + layer.bias).min(), (gains * high + losses * low + layer.bias).max()


def _backward(
    user: ir.Node, value: ir.Value, needs: Mapping[ir.Value, float], intervals: Mapping[ir.Value, _Interval]
) -> float:
    """Returns the magnitude of `value` that this user can tell from a larger one."""
    op, need = dpu_op(user), needs[user.outputs[0]]
    other = next((each for each in user.inputs if each is not None and each is not value), value)
    if isinstance(op, ops.HardSigmoid):
        return 3
    if isinstance(op, ops.Movement | ops.MaxPool):
        return need
    if isinstance(op, ops.Convolution) and _is_scaling(user):
        layer = weight_layer(user)
        gains = np.abs(_rows(layer)).max(axis=1)
        reach = (min(need, 6) if op.activation == "relu6" else need) * (2 if op.activation == "leaky_relu" else 1)
        return float(((reach + np.abs(layer.bias))[gains > 0] / gains[gains > 0]).max(initial=0))
    if isinstance(op, ops.Add):
        beside = intervals.get(other) or _stated(other)
        # The parts of a split sum can cancel without bound. They get one bit of room beyond the sum's own.
        return need + beside.magnitude if beside.is_tight else need * (1 + (position_of(user.outputs[0]) is not None))
    if isinstance(op, ops.Mul) and (factors := constant_of(other)) is not None and factors.any():
        return need / float(np.abs(factors[factors != 0]).min())
    is_hard_swish = isinstance(op, ops.Mul) and isinstance(dpu_op(other.producer()), ops.HardSigmoid)
    return need if is_hard_swish and value in getattr(other.producer(), "inputs", ()) else math.inf
