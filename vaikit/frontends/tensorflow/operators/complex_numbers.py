"""A complex tensor becomes two real ones."""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from vaikit.frontends.tensorflow.lowering import COMPLEX_HANDLERS, Context, lowers
from vaikit.frontends.tensorflow.operators.arithmetic import angle
from vaikit.frontends.tensorflow.raw_graph import Tensor, filled_like
from vaikit.frontends.tensorflow.values import Complex, Value

lowers_complex = functools.partial(lowers, table=COMPLEX_HANDLERS)

# They are linear over the real numbers, so each part goes through them alone.
_PART_BY_PART = """
    Add AddN AddV2 BatchToSpaceND BiasAdd BroadcastTo Concat ConcatV2 Cumsum DepthToSpace Diag DiagPart DynamicPartition
    DynamicStitch EnsureShape ExpandDims Fill Gather GatherNd GatherV2 MatrixBandPart MatrixDiagPartV3 MatrixDiagV3
    MatrixSetDiagV3 Mean MirrorPad Neg OneHot Pack Pad PadV2 Reshape ResourceGather ReverseSequence ReverseV2 Roll
    ScatterNd SegmentSum Select SelectV2 Slice SpaceToBatchND SpaceToDepth Split SplitV Squeeze StridedSlice Sub Sum
    TensorScatterAdd TensorScatterSub TensorScatterUpdate Tile Transpose Unpack UnsortedSegmentSum ZerosLike
"""


def conjugate(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


def squared_magnitude(z: Complex) -> Tensor:
    return tf.square(z.real) + tf.square(z.imag)


def _magnitude(z: Complex) -> Tensor:
    return tf.sqrt(squared_magnitude(z))


def _product(a: Complex, b: Complex, times: Callable[[Tensor, Tensor], Tensor] = tf.multiply) -> Complex:
    return Complex(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def _over(z: Complex, divisor: Tensor) -> Complex:
    return Complex(z.real / divisor, z.imag / divisor)


def _quotient(a: Complex, b: Complex) -> Complex:
    """The divisor is scaled first, so that its square neither overflows nor vanishes."""
    scale = tf.maximum(tf.abs(b.real), tf.abs(b.imag))
    unit = _over(b, scale)
    return _over(_product(a, conjugate(unit)), squared_magnitude(unit) * scale)


def _reciprocal(z: Complex) -> Complex:
    return _quotient(Complex(tf.constant(1.0), tf.constant(0.0)), z)


def _polar(radius: Tensor, phase: Tensor) -> Complex:
    return Complex(radius * tf.cos(phase), radius * tf.sin(phase))


def _exp(z: Complex) -> Complex:
    return _polar(tf.exp(z.real), z.imag)


def _log(z: Complex) -> Complex:
    return Complex(tf.math.log(_magnitude(z)), angle(z.imag, z.real))


def _sqrt(z: Complex) -> Complex:
    return _polar(tf.sqrt(_magnitude(z)), angle(z.imag, z.real) / 2)


def _where_zero(test: Complex, number: Value, otherwise: Complex) -> Complex:
    is_zero = tf.equal(test.real, 0) & tf.equal(test.imag, 0)
    return Complex(tf.where(is_zero, number, otherwise.real), tf.where(is_zero, 0.0, otherwise.imag))


def _power(z: Complex, exponent: Complex) -> Complex:
    return _where_zero(exponent, 1.0, _where_zero(z, 0.0, _exp(_product(exponent, _log(z)))))


def _equal(a: Complex, b: Complex) -> Tensor:
    return tf.equal(a.real, b.real) & tf.equal(a.imag, b.imag)


def _tanh(z: Complex) -> Complex:
    x, y = tf.minimum(tf.maximum(2 * z.real, -40.0), 40.0), 2 * z.imag
    return _over(Complex(tf.sinh(x), tf.sin(y)), tf.cosh(x) + tf.cos(y))


_FORMULAS: dict[str, Callable[..., Value]] = {
    "Angle": lambda z: angle(z.imag, z.real),
    "ComplexAbs": _magnitude,
    "Conj": conjugate,
    "Cos": lambda z: Complex(tf.cos(z.real) * tf.cosh(z.imag), -tf.sin(z.real) * tf.sinh(z.imag)),
    "Div": _quotient,
    "DivNoNan": lambda a, b: _where_zero(b, 0.0, _quotient(a, b)),
    "Equal": _equal,
    "Exp": _exp,
    "Imag": lambda z: z.imag,
    "Inv": _reciprocal,
    "Log": _log,
    "Log1p": lambda z: _log(Complex(z.real + 1, z.imag)),
    "Mul": _product,
    "MulNoNan": lambda a, b: _where_zero(b, 0.0, _product(a, b)),
    "NotEqual": lambda a, b: ~_equal(a, b),
    "OnesLike": lambda z: Complex(filled_like(z.real, 1.0), filled_like(z.real)),
    "Pow": _power,
    "Real": lambda z: z.real,
    "RealDiv": _quotient,
    "Reciprocal": _reciprocal,
    "Rsqrt": lambda z: _reciprocal(_sqrt(z)),
    "Sign": lambda z: _where_zero(z, 0.0, _over(z, _magnitude(z))),
    "Sin": lambda z: Complex(tf.sin(z.real) * tf.cosh(z.imag), tf.cos(z.real) * tf.sinh(z.imag)),
    "Sqrt": _sqrt,
    "Square": lambda z: _product(z, z),
    "Tanh": _tanh,
}


@lowers_complex(*_FORMULAS)
def formula(context: Context, *operands: Complex) -> Value:
    return _FORMULAS[context.op](*operands)


@lowers_complex(*_PART_BY_PART.split())
def part_by_part(context: Context, *inputs: Value) -> list[Complex]:
    real, imag = (
        context.tensors(*context.apply([getattr(x, part) if isinstance(x, Complex) else x for x in inputs]))
        for part in ("real", "imag")
    )
    return list(map(Complex, real, imag))


@lowers_complex("Complex")
def from_parts(context: Context, *parts: Value) -> Complex:
    real, imag = context.tensors(*parts)
    if real.shape.is_fully_defined() and real.shape == imag.shape:
        return Complex(real, imag)
    return Complex(real + filled_like(imag), imag + filled_like(real))


@lowers_complex("Cast")
def cast(context: Context, x: Value) -> Value:
    wanted = tf.as_dtype(context.attribute("DstT").type)
    if not isinstance(x, Complex):
        return Complex(real := tf.cast(x, tf.float32), filled_like(real))
    return x if wanted.is_complex else tf.cast(x.real, context.dtype("DstT"))


@lowers_complex("ConjugateTranspose")
def conjugate_transpose(context: Context, z: Complex, order: np.ndarray) -> Complex:
    return Complex(tf.transpose(z.real, order), -tf.transpose(z.imag, order))


@lowers_complex("SquaredDifference")
def squared_distance(context: Context, a: Complex, b: Complex) -> Complex:
    return Complex(real := squared_magnitude(Complex(a.real - b.real, a.imag - b.imag)), filled_like(real))


@lowers_complex("Prod")
def product_along_axes(context: Context, z: Complex, axes: Value) -> Complex:
    keeps = context.attribute("keep_dims").b
    return _polar(tf.reduce_prod(_magnitude(z), axes, keeps), tf.reduce_sum(angle(z.imag, z.real), axes, keeps))


@lowers_complex("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum")
def contract(context: Context, *operands: Complex) -> Value:
    if len(operands) == 1:
        return part_by_part(context, *operands)
    a, b = (
        conjugate(z) if context.op.startswith("Batch") and context.attribute(flag).b else z
        for z, flag in zip(operands, ("adj_x", "adj_y"), strict=True)
    )
    return _product(a, b, lambda x, y: context.raw.apply(context.node, [x, y])[0])
