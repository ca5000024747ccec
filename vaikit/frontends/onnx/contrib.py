"""Takes apart the operators that onnxruntime's optimizer and quantizer most often leave in a file."""

import numpy as np
import onnx_ir as ir

from vaikit.frontends.onnx.newer import dequantize_linear, quantize_linear
from vaikit.frontends.onnx.source_node import NoStandardForm, SourceNode, converts
from vaikit.ir.composites import gelu, swish

_DOMAINS = ("com.microsoft",)
_AMD_DOMAINS = ("com.vai.quantize", "com.amd.quark")

_ACTIVATION_SETTINGS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


@converts("Gelu", "BiasGelu", "FastGelu", domains=_DOMAINS)
def _gelu(call: SourceNode) -> ir.Value:
    x = call.inputs[0] if call.input(1) is None else call.op("Add", *call.inputs)
    return gelu(call.builder, call.builder.value(x), approximate=call.op_type == "FastGelu")


@converts("QuickGelu", domains=_DOMAINS)
def _quick_gelu(call: SourceNode) -> ir.Value:
    return swish(call.builder, call.builder.value(call.inputs[0]), call.get("alpha", 1.702))


@converts("FusedConv", "FusedGemm", domains=_DOMAINS)
def _fused(call: SourceNode) -> ir.Value:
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


converts("QuantizeLinear", domains=_DOMAINS)(quantize_linear)
converts("DequantizeLinear", domains=_DOMAINS)(dequantize_linear)
# vai_q_onnx and Quark write these for other widths than 8 bits under names of their own.
converts("ExtendedQuantizeLinear", "VitisQuantizeLinear", domains=_AMD_DOMAINS)(quantize_linear)
converts("ExtendedDequantizeLinear", "VitisDequantizeLinear", domains=_AMD_DOMAINS)(dequantize_linear)
