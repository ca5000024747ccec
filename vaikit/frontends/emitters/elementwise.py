"""These operators work on each element alone."""

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters.registry import emits, int64, is_known, scalar_like, setting, wide, widened
from vaikit.ir.builder import BOOL, FLOAT, INT64, GraphBuilder, rank

# These tables go from TensorFlow's name to ONNX's.
_SAME_NAME = "Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp IsInf Log Reciprocal Selu Sigmoid Sin Sinh"
_DIRECT = {op: op for op in f"{_SAME_NAME} Softplus Softsign Sqrt Tan Tanh Softmax LogSoftmax".split()}
_DIRECT |= {"Inv": "Reciprocal", "IsNan": "IsNaN", "LogicalAnd": "And", "LogicalNot": "Not", "LogicalOr": "Or"}
_DIRECT |= {"MatrixDeterminant": "Det", "Size": "Size", "Shape": "Shape"}
_ARITHMETIC = {op: op for op in ("Abs", "Add", "Div", "Mul", "Neg", "Pow", "Sign", "Sub")}
_ARITHMETIC |= {"AddV2": "Add", "Maximum": "Max", "Minimum": "Min", "RealDiv": "Div"}
_COMPARISONS = {op: op for op in ("Equal", "Greater", "Less")}
_COMPARISONS |= {"GreaterEqual": "GreaterOrEqual", "LessEqual": "LessOrEqual"}


def direct(graph: GraphBuilder, *inputs: ir.Value, op_type: str) -> ir.Value:
    return graph.op(op_type, *inputs)


def compare(graph: GraphBuilder, x: ir.Value, y: ir.Value, *, op_type: str) -> ir.Value:
    return graph.op(op_type, wide(graph, x), wide(graph, y))


for _emitter, _table in ((direct, _DIRECT), (widened(direct), _ARITHMETIC), (compare, _COMPARISONS)):
    for _op, _op_type in _table.items():
        emits(_op, op_type=_op_type)(_emitter)


@emits("NotEqual")
def not_equal(graph: GraphBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return graph.op("Not", compare(graph, x, y, op_type="Equal"))


@emits("Identity", "Cast")
def identity(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    """A cast needs no node here, since each reader casts a result to the type that its framework gives."""
    return x


@emits("Floor", op_type="Floor")
@emits("Round", "Rint", op_type="Round")
def to_whole_number(graph: GraphBuilder, x: ir.Value, *, op_type: str) -> ir.Value:
    return graph.op(op_type, x) if x.dtype == FLOAT else x


@emits("Square")
@widened
def square(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    return graph.op("Mul", x, x)


@emits("SquaredDifference")
@widened
def squared_difference(graph: GraphBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return square(graph, graph.op("Sub", x, y))


@emits("Rsqrt")
def reciprocal_root(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    return graph.op("Reciprocal", graph.op("Sqrt", x))


@emits("Relu")
@widened
def relu(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    return graph.op("Relu", x) if x.dtype == FLOAT else graph.op("Max", x, scalar_like(x, 0))


@emits("Relu6")
@widened
def relu6(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    return graph.op("Clip", x, scalar_like(x, 0), scalar_like(x, 6))


@emits("LeakyRelu")
def leaky_relu(graph: GraphBuilder, x: ir.Value, *, alpha: float) -> ir.Value:
    return graph.op("LeakyRelu", x, alpha=alpha)


@emits("ClipByValue")
@widened
def clip(graph: GraphBuilder, x: ir.Value, low: ir.Value, high: ir.Value) -> ir.Value:
    """Where the bounds cross, TensorFlow gives the lower and ONNX's Clip the upper."""
    are_numbers = all(is_known(bound) and rank(bound) == 0 for bound in (low, high))
    if are_numbers and setting(low, "bound") <= setting(high, "bound"):
        return graph.op("Clip", x, low, high)
    return graph.op("Max", graph.op("Min", x, high), low)


@emits("SelectV2")
def select(graph: GraphBuilder, condition: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    return graph.cast(graph.op("Where", condition, wide(graph, x), wide(graph, y)), x.dtype or FLOAT)


@emits("Mod", "TruncateMod")
@widened
def truncated_remainder(graph: GraphBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    if x.dtype == FLOAT:
        return graph.op("Mod", x, y, fmod=1)
    return graph.op("Sub", x, graph.op("Mul", graph.op("Div", x, y), y))


@emits("FloorMod")
@widened
def remainder(graph: GraphBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    if x.dtype != FLOAT:
        return graph.op("Mod", x, y)
    rest = graph.op("Mod", x, y, fmod=1)
    has_other_sign = graph.op("Less", graph.op("Mul", rest, graph.op("Sign", y)), 0.0)
    return graph.op("Where", has_other_sign, graph.op("Add", rest, y), rest)


@emits("FloorDiv")
@widened
def floor_divide(graph: GraphBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    if x.dtype == FLOAT:
        return graph.op("Floor", graph.op("Div", x, y))
    # ONNX's integer division truncates, so what is divided is made a multiple first.
    return graph.op("Div", graph.op("Sub", x, graph.op("Mod", x, y)), y)


@emits("TruncateDiv")
@widened
def truncate_divide(graph: GraphBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    quotient = graph.op("Div", x, y)
    if x.dtype != FLOAT:
        return quotient
    return graph.op("Mul", graph.op("Sign", quotient), graph.op("Floor", graph.op("Abs", quotient)))


@emits("LeftShift", left=True)
@emits("RightShift", left=False)
def shift(graph: GraphBuilder, x: ir.Value, places: ir.Value, *, left: bool) -> ir.Value:
    """ONNX shifts only unsigned numbers, so this multiplies or divides by a power of two."""
    powers = 2 ** np.arange(63, dtype=np.int64)
    places = graph.op("Clip", int64(graph, places), 0, min((x.dtype or INT64).bitwidth, len(powers)) - 1)
    x, power = int64(graph, x), graph.op("Gather", powers, places)
    return graph.op("Mul", x, power) if left else floor_divide(graph, x, power)


@emits("BitwiseAnd", op_type="And")
@emits("BitwiseOr", op_type="Or")
@emits("BitwiseXor", op_type="Xor")
def bitwise(graph: GraphBuilder, x: ir.Value, y: ir.Value, *, op_type: str) -> ir.Value:
    """Opset 17 has no bitwise operators, so the bits are spread along a new axis."""
    places = np.arange((x.dtype or INT64).bitwidth, dtype=np.uint64)

    def bits(operand: ir.Value) -> ir.Value:
        unsigned = graph.op("Unsqueeze", graph.cast(int64(graph, operand), ir.DataType.UINT64), [-1])
        shifted = graph.op("BitShift", unsigned, places, direction="RIGHT")
        return graph.cast(graph.op("Mod", shifted, np.uint64(2)), BOOL)

    weights = (np.uint64(1) << places).view(np.int64)
    return graph.op("MatMul", int64(graph, graph.op(op_type, bits(x), bits(y))), weights)
