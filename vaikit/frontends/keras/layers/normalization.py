"""Converts normalisation layers, and fixed rescaling."""

from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.keras.call import LayerCall, handles, with_mask
from vaikit.ir.builder import GraphBuilder, axis_index, dims, rank
from vaikit.ir.composites import l2_normalize

_KERAS_EPSILON = 1e-7


def _axes(call: LayerCall, x: ir.Value, default: Any = -1) -> list[int]:
    axes = call.option("axis", default)
    return sorted(axis_index(axis, rank(x)) for axis in (axes if isinstance(axes, list) else [axes]))


def _broadcast_shape(x: ir.Value, axes: list[int]) -> list[Any]:
    """Returns the shape in which a weight that spans `axes` meets `x`."""
    return [(size or -1) if axis in axes else 1 for axis, size in enumerate(dims(x))][min(axes, default=rank(x)) :]


def spanning_weight(call: LayerCall, x: ir.Value, axes: list[int], role: str) -> ir.Value:
    """Returns the layer's next weight, shaped to meet these axes of `x`."""
    return call.graph.constant(call.weight().reshape(_broadcast_shape(x, axes)), role)


def _affine_roles(call: LayerCall) -> list[str]:
    return [role for setting, role in (("scale", "gamma"), ("center", "beta")) if call.option(setting, True)]


def _affine(call: LayerCall, x: ir.Value, axes: list[int]) -> ir.Value:
    for role in _affine_roles(call):
        x = call.graph.op("Mul" if role == "gamma" else "Add", x, spanning_weight(call, x, axes, role))
    return x


def _standardize(graph: GraphBuilder, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    return _divide_by_rms(graph, graph.op("Sub", x, graph.op("ReduceMean", x, axes=axes)), axes, epsilon)


def _divide_by_rms(graph: GraphBuilder, x: ir.Value, axes: list[int], epsilon: float) -> ir.Value:
    power = graph.op("ReduceMean", graph.op("Mul", x, x), axes=axes)
    return graph.op("Div", x, graph.op("Sqrt", graph.op("Add", power, epsilon)))


@handles("BatchNormalization", "SyncBatchNormalization", "BatchNormalizationV1", mask="keep")
def batch_normalization(call: LayerCall) -> ir.Value:
    graph, x = call.graph, call.input
    if call.converter.training and call.option("trainable", True):
        raise ModelError(
            "it is called with training=True, so it uses each batch's own statistics and not its stored ones. "
            "Build the model without that argument"
        )
    call.ignore("momentum", "synchronized", "fused", "renorm_clipping", "renorm_momentum", "virtual_batch_size")
    axes = _axes(call, x)
    if len(axes) != 1 or axes == [0]:
        raise UnsupportedError(f"it normalises the axes {axes}")
    (axis,) = axes
    stored = {role: call.weight(dims(x)[axis]) for role in (*_affine_roles(call), "moving_mean", "moving_variance")}
    if call.option("renorm", False):
        call.remaining_weights()  # Only training uses them.
    neutral = {"gamma": np.ones_like(stored["moving_mean"]), "beta": np.zeros_like(stored["moving_mean"])}
    constants = (graph.constant(array, role) for role, array in (neutral | stored).items())
    y = graph.op("BatchNormalization", graph.move_axis(x, axis, 1), *constants, epsilon=float(call.option("epsilon")))
    return graph.move_axis(y, 1, axis)


@handles("LayerNormalization", "Vitis>VitisLayernorm", mask="keep")
def layer_normalization(call: LayerCall) -> ir.Value:
    graph, x = call.graph, call.input
    call.option("axis")  # Users' own classes of this name are common, and have none.
    call.choice("rms_scaling", (False,), False)
    axes, epsilon = _axes(call, x), float(call.option("epsilon"))
    if axes != list(range(axes[0], rank(x))) or not call.option("scale", True):
        return _affine(call, _standardize(graph, x, axes, epsilon), axes)
    weights = [graph.constant(call.weight(*dims(x)[axes[0] :]), role) for role in _affine_roles(call)]
    return graph.op("LayerNormalization", x, *weights, axis=axes[0] - rank(x), epsilon=epsilon)


@handles("RMSNormalization")
def rms_normalization(call: LayerCall) -> ir.Value:
    graph, x = call.graph, call.input
    call.option("axis")  # As for LayerNormalization.
    axes = _axes(call, x)
    scale = spanning_weight(call, x, axes, "scale")
    return graph.op("Mul", _divide_by_rms(graph, x, axes, float(call.option("epsilon"))), scale)


@handles("GroupNormalization", "Addons>GroupNormalization", "Addons>InstanceNormalization", mask="keep")
def group_normalization(call: LayerCall) -> ir.Value:
    graph, x = call.graph, call.input
    (axis,) = _axes(call, x)
    if call.mask is not None:
        raise UnsupportedError("its input has a mask")
    first = graph.move_axis(x, axis, 1)
    sizes = graph.sizes(first)
    groups = sizes[1] if call.option("groups") == -1 else call.option("groups")
    grouped = _standardize(graph, graph.reshape(first, [sizes[0], groups, -1]), [2], float(call.option("epsilon")))
    return _affine(call, graph.move_axis(graph.reshape(grouped, sizes), 1, axis), [axis])


@handles("UnitNormalization", mask="keep")
def unit_normalization(call: LayerCall) -> ir.Value:
    x = call.input
    return l2_normalize(call.graph, x, _axes(call, x), 1e-24 if call.keras3 else 1e-12)


def _statistic(given: np.ndarray, x: ir.Value, axes: list[int]) -> np.ndarray:
    """Shapes a mean or a deviation to meet `x`. It has a value for each place along `axes`, or broadcasts to that."""
    if given.size == 1:
        return given.reshape(())
    sizes = [dims(x)[axis] or 1 for axis in axes]
    return (np.broadcast_to(given, sizes) if given.size < np.prod(sizes) else given).reshape(_broadcast_shape(x, axes))


@handles("Normalization", mask="keep")
def normalization(call: LayerCall) -> ir.Value:
    graph, x = call.graph, call.input
    axes = _axes(call, x, default=[])
    if call.option("mean", None) is None:
        mean, variance = call.weight(), call.weight()
        call.remaining_weights()  # The count of samples seen.
    else:
        mean, variance = (np.array(call.option(name), np.float32) for name in ("mean", "variance"))
    deviation = np.asarray(np.maximum(np.sqrt(variance), _KERAS_EPSILON))
    mean, deviation = _statistic(mean, x, axes), _statistic(deviation, x, axes)
    if call.option("invert", False):
        return graph.op("Add", graph.op("Mul", x, deviation), mean)
    return graph.op("Div", graph.op("Sub", x, mean), deviation)


@handles("Rescaling", mask="own")
def rescaling(call: LayerCall) -> ir.Value:
    scale, offset = np.array(call.option("scale"), np.float32), np.array(call.option("offset", 0), np.float32)
    y = call.graph.op("Mul", call.input, scale)
    y = call.graph.op("Add", y, offset) if offset.any() else y
    return with_mask(call.graph, y, call.mask if call.keras3 else None)
