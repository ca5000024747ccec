"""Writes out QONNX's quantizers, which Brevitas exports, in standard operators."""

import numpy as np
import onnx_ir as ir

from vaikit.frontends.onnx.source_node import NoStandardForm, Operand, SourceNode, converts

_DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")

_ROUNDINGS = {"ROUND": "Round", "HALF_EVEN": "Round", "FLOOR": "Floor", "CEIL": "Ceil"}
# A sign is the floor of a value, clipped to -1 and 0, at any step. A small one leaves a bias before it its precision.
_SIGN_STEP = np.float32(2**-7)


def _bits(call: SourceNode, index: int) -> int:
    bits = call.setting(index, "bit width")
    if bits is None or bits.size != 1:
        raise NoStandardForm("has no single bit width")
    return int(bits.item())


def _rounding(call: SourceNode, default: str) -> str:
    mode = call.get("rounding_mode", default).upper()
    if mode not in _ROUNDINGS:
        raise NoStandardForm(f"has the rounding mode {mode}")
    return _ROUNDINGS[mode]


def _bounds(bits: int, signed: int, narrow: int) -> tuple[int, int]:
    return (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1 - narrow)


def _on_grid(
    call: SourceNode, x: Operand, step: Operand, zero: Operand, rounding: str, bounds: tuple[int, int]
) -> ir.Value:
    steps = call.op("Clip", call.op("Add", call.op("Div", x, step), zero), *map(np.float32, bounds))
    return call.op("Mul", call.op("Sub", call.op(rounding, steps), zero), step)


def _sign(call: SourceNode, x: Operand) -> ir.Value:
    """Gives 1 for x >= 0, and otherwise -1."""
    floor = _on_grid(call, x, np.array(_SIGN_STEP), np.zeros((), np.float32), "Floor", (-1, 0))
    return call.op("Add", call.op("Mul", floor, 2 / _SIGN_STEP), np.float32(1))


@converts("BipolarQuant", domains=_DOMAINS)
def _bipolar(call: SourceNode) -> ir.Value:
    return call.op("Mul", _sign(call, call.inputs[0]), call.inputs[1])


@converts("Quant", "IntQuant", domains=_DOMAINS)
def _quant(call: SourceNode) -> ir.Value:
    (x, scale, zero), bits, signed = call.inputs[:3], _bits(call, 3), call.get("signed", 1)
    if bits == 1 and signed:
        sign = _sign(call, call.op("Add", x, call.op("Mul", zero, scale)))
        return call.op("Mul", call.op("Sub", sign, zero), scale)
    return _on_grid(call, x, scale, zero, _rounding(call, "ROUND"), _bounds(bits, signed, call.get("narrow", 1)))


@converts("Trunc", domains=_DOMAINS)
def _trunc(call: SourceNode) -> ir.Value:
    """Drops low bits. The first version kept the input's scale; the second states the output's, and saturates."""
    x, scale, zero = call.inputs[:3]
    # The input is a sum of values on its grid, and no sum is as large as this.
    whole = _on_grid(call, x, scale, zero, "Round", (-(2**24), 2**24))
    if len(call.inputs) == 5:
        ratio, bits = np.float32(2.0 ** (_bits(call, 3) - _bits(call, 4))), _bits(call, 4)
        step = call.op("Mul", scale, ratio)
        shifted = call.op("Add", whole, call.op("Mul", zero, scale))
        cut = _on_grid(call, shifted, step, np.zeros((), np.float32), _rounding(call, "FLOOR"), (-(2**bits), 2**bits))
        return call.op("Sub", call.op("Div", cut, ratio), call.op("Mul", zero, scale))
    coarse, bounds = call.inputs[4], _bounds(_bits(call, -1), call.get("signed", 1), call.get("narrow", 0))
    zero = call.op("Div", call.op("Mul", zero, scale), coarse)
    return _on_grid(call, whole, coarse, zero, _rounding(call, "FLOOR"), bounds)
