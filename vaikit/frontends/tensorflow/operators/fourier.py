"""The FFT family becomes ONNX DFT nodes that each transform one axis."""

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.emitters.registry import setting
from vaikit.frontends.tensorflow.lowering import Context
from vaikit.frontends.tensorflow.operators.complex_numbers import lowers_complex
from vaikit.frontends.tensorflow.raw_graph import RawGraph, Tensor, assume_shape, size_of, sizes_of
from vaikit.frontends.tensorflow.values import Complex, Value, from_pairs, to_pairs

_RANKS = {"": 1, "2D": 2, "3D": 3, "ND": None}


def _slice(x: Tensor, axis: int, *bounds: Value) -> Tensor:
    return x[(*[slice(None)] * axis, slice(*bounds))]


def _fitted(x: Value, axis: int, length: Value) -> Value:
    """Cuts an axis to this length, or pads it with zeros."""
    if isinstance(x, Complex):
        return Complex(_fitted(x.real, axis, length), _fitted(x.imag, axis, length))
    missing = length - size_of(x, axis)
    if not tf.is_tensor(missing) and missing <= 0:
        return _slice(x, axis, length) if missing else x
    dims = [size if other != axis else None if tf.is_tensor(length) else length for other, size in enumerate(x.shape)]
    after = tf.maximum(missing, 0) if tf.is_tensor(missing) else missing
    fitted = _slice(tf.pad(x, [[0, after if other == axis else 0] for other in range(len(dims))]), axis, length)
    return assume_shape(fitted, dims)


def _transform(builder: RawGraph, x: Value, axis: int, *, inverse: bool = False) -> Complex:
    """Of a real signal, this gives only the bins up to half the length."""
    is_real = not isinstance(x, Complex)
    parts = x[..., None] if is_real else to_pairs(x)
    last = parts.shape.rank - 2
    order = [axis if other == last else last if other == axis else other for other in range(last + 2)]
    parts = tf.transpose(parts, order)
    *batch, length, width = sizes_of(parts)
    signals, bins = tf.reshape(parts, [-1, length, width]), length // 2 + 1 if is_real else length
    # At other lengths than powers of two, onnxruntime's float32 loses three digits or more.
    if tf.is_tensor(length) or length & (length - 1):
        signals = tf.cast(signals, tf.float64)
    shape = [signals.shape[0], None if tf.is_tensor(bins) else bins, 2]
    spectra = builder.onnx("DFT", [signals], shape, axis=1, inverse=int(inverse), onesided=int(is_real))
    return from_pairs(tf.transpose(tf.reshape(tf.cast(spectra, tf.float32), [*batch, bins, 2]), order))


def real_transform(builder: RawGraph, x: Tensor, axis: int, length: Value) -> Complex:
    spectrum = _transform(builder, _fitted(x, axis, length), axis)
    # The first and the middle bin are real. Rounding noise there would flip their angle between pi and -pi.
    bins = tf.range(size_of(spectrum.imag, axis))
    is_real = tf.equal(2 * bins % length, 0)[(..., *[None] * (x.shape.rank - 1 - axis))]
    return Complex(spectrum.real, assume_shape(tf.where(is_real, 0.0, spectrum.imag), spectrum.shape))


def _inverse_real_transform(builder: RawGraph, z: Complex, axis: int, length: Value) -> Tensor:
    z = _fitted(z, axis, length // 2 + 1)
    real, imag = (_slice(part, axis, (length - 1) // 2, 0, -1) for part in (z.real, z.imag))
    whole = Complex(tf.concat([z.real, real], axis), tf.concat([z.imag, -imag], axis))
    return _transform(builder, whole, axis, inverse=True).real


def _axes(context: Context, x: Value, settings: tuple[Value, ...]) -> list[int]:
    rank, count = x.shape.rank, _RANKS[context.op.partition("FFT")[2]]
    if rank is None:
        raise UnsupportedError("the rank of its input is unknown; fix the model's input shapes with --shape")
    return [axis % rank for axis in (setting(settings[1], "axes") if count is None else range(-count, 0))]


def _length(lengths: Value, index: int) -> Value:
    return int(lengths[index]) if isinstance(lengths, np.ndarray) else lengths[index]


@lowers_complex(*(f"{kind}{rank}" for kind in ("FFT", "IFFT", "RFFT", "IRFFT") for rank in _RANKS))
def transform(context: Context, x: Value, *settings: Value) -> Value:
    builder, inverse, is_real = context.builder, context.op.startswith("I"), "RFFT" in context.op
    x = x if isinstance(x, Complex) else builder.tensor(x)
    axes = _axes(context, x, settings)
    if is_real and not inverse:
        x = real_transform(builder, x, axes[-1], _length(settings[0], -1))
    for index, axis in enumerate(axes[:-1] if is_real else axes):
        x = _transform(builder, _fitted(x, axis, _length(settings[0], index)) if settings else x, axis, inverse=inverse)
    if is_real and inverse:
        x = _inverse_real_transform(builder, x, axes[-1], _length(settings[0], -1))
    return x
