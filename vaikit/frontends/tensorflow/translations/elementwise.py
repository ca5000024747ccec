"""Operators that work on each element alone."""

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from vaikit.frontends.tensorflow.translations.site import Site, translates

_SAME_NAME = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp IsInf Log Reciprocal Selu Sigmoid Sin Sinh"
_DIRECT = {op: op for op in f"{_SAME_NAME} Softplus Softsign Sqrt Tan Tanh Softmax LogSoftmax".split()} | {
    "Inv": "Reciprocal",
    "IsNan": "IsNaN",
    "LogicalAnd": "And",
    "LogicalNot": "Not",
    "LogicalOr": "Or",
}
_ARITHMETIC = {op: op for op in ("Abs", "Add", "Div", "Mul", "Neg", "Pow", "Sign", "Sub")} | {
    "AddV2": "Add",
    "Maximum": "Max",
    "Minimum": "Min",
    "RealDiv": "Div",
}
_COMPARISONS = {op: op for op in ("Equal", "Greater", "Less")} | {
    "GreaterEqual": "GreaterOrEqual",
    "LessEqual": "LessOrEqual",
}


def _operands(site: Site) -> list[ir.Value]:
    return [site.wide(index) for index in range(len(site.inputs))]


@translates(*_DIRECT)
def direct(site: Site) -> ir.Value:
    return site.op(_DIRECT[site.operation.type], *site.inputs)


@translates(*_ARITHMETIC)
def arithmetic(site: Site) -> ir.Value:
    return site.narrow(site.op(_ARITHMETIC[site.operation.type], *_operands(site)))


@translates(*_COMPARISONS)
def compare(site: Site) -> ir.Value:
    return site.op(_COMPARISONS[site.operation.type], *_operands(site))


@translates("NotEqual")
def not_equal(site: Site) -> ir.Value:
    return site.op("Not", site.op("Equal", *_operands(site)))


@translates("Identity")
def identity(site: Site) -> ir.Value:
    return site.inputs[0]


@translates("Cast")
def cast(site: Site) -> ir.Value:
    dtype = site.operation.outputs[0].dtype
    return site.inputs[0] if dtype == site.dtype() else site.cast(site.inputs[0], dtype)


@translates("Floor", "Round", "Rint")
def rounded(site: Site) -> ir.Value:
    if site.dtype().is_integer:
        return site.inputs[0]
    return site.op("Floor" if site.operation.type == "Floor" else "Round", site.inputs[0])


@translates("Square")
def square(site: Site) -> ir.Value:
    x = site.wide()
    return site.narrow(site.op("Mul", x, x))


@translates("Rsqrt")
def reciprocal_root(site: Site) -> ir.Value:
    return site.op("Reciprocal", site.op("Sqrt", site.inputs[0]))


@translates("Relu")
def relu(site: Site) -> ir.Value:
    if site.dtype().is_floating:
        return site.op("Relu", site.inputs[0])
    return site.narrow(site.op("Max", site.wide(), site.wide_scalar(0)))


@translates("Relu6")
def relu6(site: Site) -> ir.Value:
    return site.narrow(site.op("Clip", site.wide(), site.wide_scalar(0), site.wide_scalar(6)))


@translates("LeakyRelu")
def leaky_relu(site: Site) -> ir.Value:
    return site.op("LeakyRelu", site.inputs[0], alpha=site.attribute("alpha"))


@translates("ClipByValue")
def clip(site: Site) -> ir.Value:
    x, low, high = _operands(site)
    if site.dims(1) == site.dims(2) == []:
        return site.narrow(site.op("Clip", x, low, high))
    return site.narrow(site.op("Max", site.op("Min", x, high), low))


@translates("SelectV2")
def select(site: Site) -> ir.Value:
    return site.narrow(site.op("Where", site.inputs[0], site.wide(1), site.wide(2)))


@translates("Mod", "TruncateMod")
def truncated_remainder(site: Site) -> ir.Value:
    x, y = _operands(site)
    if site.dtype().is_floating:
        return site.op("Mod", x, y, fmod=1)
    return site.narrow(site.op("Sub", x, site.op("Mul", site.op("Div", x, y), y)))


@translates("FloorMod")
def remainder(site: Site) -> ir.Value:
    x, y = _operands(site)
    if site.dtype().is_integer:
        return site.narrow(site.op("Mod", x, y))
    rest = site.op("Mod", x, y, fmod=1)
    has_other_sign = site.op("Less", site.op("Mul", rest, site.op("Sign", y)), site.wide_scalar(0))
    return site.op("Where", has_other_sign, site.op("Add", rest, y), rest)


@translates("FloorDiv")
def floor_divide(site: Site) -> ir.Value:
    x, y = _operands(site)
    if site.dtype().is_floating:
        return site.op("Floor", site.op("Div", x, y))
    # ONNX's integer division truncates, so what is divided is made a multiple first.
    return site.narrow(site.op("Div", site.op("Sub", x, site.op("Mod", x, y)), y))


@translates("TruncateDiv")
def truncate_divide(site: Site) -> ir.Value:
    quotient = site.op("Div", *_operands(site))
    if site.dtype().is_integer:
        return site.narrow(quotient)
    return site.op("Mul", site.op("Sign", quotient), site.op("Floor", site.op("Abs", quotient)))


@translates("LeftShift", "RightShift")
def shift(site: Site) -> ir.Value:
    powers = 2 ** np.arange(63, dtype=np.int64)
    places = site.op("Clip", site.int64(1), 0, min(8 * site.dtype().size - 1, len(powers) - 1))
    x, factor = site.int64(0), site.op("Gather", powers, places)
    if site.operation.type == "LeftShift":
        return site.from_int64(site.op("Mul", x, factor))
    return site.from_int64(site.op("Div", site.op("Sub", x, site.op("Mod", x, factor)), factor))


@translates("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def bitwise(site: Site) -> ir.Value:
    """Opset 17 has no bitwise operators, so the bits are spread along a new axis."""
    places = np.arange(8 * site.dtype().size, dtype=np.uint64)
    weights = (np.uint64(1) << places).view(np.int64)

    def bits(index: int) -> ir.Value:
        unsigned = site.op("Unsqueeze", site.cast(site.int64(index), tf.uint64), [-1])
        shifted = site.op("BitShift", unsigned, places, direction="RIGHT")
        return site.cast(site.op("Mod", shifted, np.uint64(2)), tf.bool)

    combined = site.op(site.operation.type.removeprefix("Bitwise"), bits(0), bits(1))
    return site.from_int64(site.op("MatMul", site.cast(combined, tf.int64), weights))
