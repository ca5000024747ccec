"""Takes apart the operators that onnxruntime's optimizer and quantizer most often leave in a file."""

import numpy as np
import onnx_ir as ir

from vaikit.frontends.onnx.newer import dequantize_linear, quantize_linear
from vaikit.frontends.onnx.source_node import Converter, NoStandardForm, SourceNode
from vaikit.ir.composites import gelu, swish

DOMAIN = "com.microsoft"
# vai_q_onnx and Quark write QuantizeLinear for other widths than 8 bits under names of their own.
AMD_DOMAINS = ("com.vai.quantize", "com.amd.quark")

_ACTIVATION_SETTINGS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


def _gelu(call: SourceNode) -> ir.Value:
    x = call.inputs[0] if call.input(1) is None else call.op("Add", *call.inputs)
    return gelu(call.builder, call.builder.value(x), approximate=call.op_type == "FastGelu")


def _quick_gelu(call: SourceNode) -> ir.Value:
    return swish(call.builder, call.builder.value(call.inputs[0]), call.get("alpha", 1.702))


def _fused(call: SourceNode) -> ir.Value:
    """Takes apart FusedConv and FusedGemm."""
    name, summand = call.take("activation"), call.input(3)
    given = [call.take(f"activation_{setting}") for setting in ("alpha", "beta", "gamma")]
    settings = call.take("activation_params", [value for value in given if value is not None])
    call.domain, call.op_type, call.inputs = "", call.op_type.removeprefix("Fused"), call.inputs[:3]
    result = call.emit()[0] if summand is None else call.op("Add", call.emit()[0], summand)
    if name == "Clip":
        return call.op("Clip", result, *map(np.float32, settings))
    if name in _ACTIVATION_SETTINGS:
        return call.op(name, result, **dict(zip(_ACTIVATION_SETTINGS[name], settings, strict=False)))
    if name:
        raise NoStandardForm(f"has the fused activation {name}")
    return result


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    "DequantizeLinear": dequantize_linear,
    "FusedConv": _fused,
    "FusedGemm": _fused,
    "QuantizeLinear": quantize_linear,
    "QuickGelu": _quick_gelu,
}
AMD_CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(("ExtendedDequantizeLinear", "VitisDequantizeLinear"), dequantize_linear),
    **dict.fromkeys(("ExtendedQuantizeLinear", "VitisQuantizeLinear"), quantize_linear),
}
