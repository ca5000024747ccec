"""Converts max and average pools, windowed and global."""

import onnx_ir as ir

from vaikit.frontends.emitters import emit, images
from vaikit.frontends.keras.call import LayerCall, handles
from vaikit.frontends.keras.layers.windows import data_format, spatial_rank, window_attributes
from vaikit.ir.builder import FLOAT

_RANKS = ("1D", "2D", "3D")

# Vitis AI's average pools differ only by the DPU's approximation of 1/N, which vaikit's quantized pool has too.
_VITIS_POOLS = ("Vitis>AveragePooling2D", "Vitis>VitisAveragePooling2D", "VitisAveragePooling2D")
_VITIS_GLOBAL_POOLS = ("Vitis>VitisGlobalAveragePooling2D", "VitisGlobalAveragePooling2D")


@handles(*(f"{kind}Pooling{rank}" for kind in ("Max", "Average") for rank in _RANKS), *_VITIS_POOLS)
def pool(call: LayerCall) -> ir.Value:
    window = call.sizes("pool_size", spatial_rank(call))
    x, strides = call.input, call.sizes("strides", len(window), window)
    attributes = window_attributes(call, x, window, strides)
    y = images.pool(call.graph, x, ksize=window, averages="Max" not in call.layer.kind, **attributes)
    return call.in_input_type(y) if "Max" in call.layer.kind else y


@handles(*(f"Global{kind}Pooling{rank}" for kind in ("Max", "Average") for rank in _RANKS), *_VITIS_GLOBAL_POOLS)
def global_pool(call: LayerCall) -> ir.Value:
    graph, x = call.graph, call.input
    axes = images.ImageAxes(graph, data_format(call, x))
    if "Average" in call.layer.kind and not call.keras3 and call.raw_input.dtype not in (None, FLOAT):
        # Keras 2 truncates the mean of integers.
        return emit(graph, "Mean", call.raw_input, axes.order[2:], keep_dims=call.option("keepdims", False))
    x = axes.to_onnx(x)
    mask = call.mask if call.layer.kind == "GlobalAveragePooling1D" else None
    if mask is None:
        y = graph.op("GlobalMaxPool" if "Max" in call.layer.kind else "GlobalAveragePool", x)
    else:
        counted = graph.op("Unsqueeze", graph.cast(mask, FLOAT), [1])
        total = graph.op("ReduceSum", graph.op("Mul", x, counted), [2])
        y = graph.op("Div", total, graph.op("ReduceSum", counted, [2]))
    y = axes.from_onnx(y) if call.option("keepdims", False) else graph.op("Flatten", y, axis=1)
    return call.in_input_type(y) if "Max" in call.layer.kind else y
