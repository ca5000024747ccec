"""Max and average pools, windowed and global."""

import onnx_ir as ir

from vaikit.frontends.keras.builder import FLOAT
from vaikit.frontends.keras.call import LayerCall, handles
from vaikit.frontends.keras.layers.windows import from_channels_first, padding, spatial_rank, to_channels_first

_RANKS = ("1D", "2D", "3D")

# Vitis AI's average pools differ only by the DPU's approximation of 1/N, which vaikit's quantized pool has too.
_VITIS_POOLS = ("Vitis>AveragePooling2D", "Vitis>VitisAveragePooling2D", "VitisAveragePooling2D")
_VITIS_GLOBAL_POOLS = ("Vitis>VitisGlobalAveragePooling2D", "VitisGlobalAveragePooling2D")


@handles(*(f"{kind}Pooling{rank}" for kind in ("Max", "Average") for rank in _RANKS), *_VITIS_POOLS)
def pool(call: LayerCall) -> ir.Value:
    window = call.sizes("pool_size", spatial_rank(call))
    strides = call.sizes("strides", len(window), window)
    x = to_channels_first(call, call.input)
    op_type = "MaxPool" if "Max" in call.layer.kind else "AveragePool"
    y = call.graph.op(op_type, x, kernel_shape=window, strides=strides, **padding(call, x, window, strides))
    return from_channels_first(call, y)


@handles(*(f"Global{kind}Pooling{rank}" for kind in ("Max", "Average") for rank in _RANKS), *_VITIS_GLOBAL_POOLS)
def global_pool(call: LayerCall) -> ir.Value:
    graph = call.graph
    x = to_channels_first(call, call.input)
    mask = call.mask if call.layer.kind == "GlobalAveragePooling1D" else None
    if mask is None:
        y = graph.op("GlobalMaxPool" if "Max" in call.layer.kind else "GlobalAveragePool", x)
    else:
        counted = graph.op("Unsqueeze", graph.cast(mask, FLOAT), [1])
        y = graph.op(
            "Div", graph.op("ReduceSum", graph.op("Mul", x, counted), [2]), graph.op("ReduceSum", counted, [2])
        )
    return from_channels_first(call, y) if call.option("keepdims", False) else graph.op("Flatten", y, axis=1)
