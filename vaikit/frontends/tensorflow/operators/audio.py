"""Lowers TensorFlow's own audio front end: DecodeWav, AudioSpectrogram and Mfcc."""

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.emitters.registry import setting
from vaikit.frontends.tensorflow.lowering import Context, lowers
from vaikit.frontends.tensorflow.operators.basics import generic
from vaikit.frontends.tensorflow.operators.complex_numbers import squared_magnitude
from vaikit.frontends.tensorflow.operators.fourier import real_transform
from vaikit.frontends.tensorflow.raw_graph import Tensor, size_of
from vaikit.frontends.tensorflow.values import Recording, Value

_FILTERBANK_FLOOR = 1e-12


@generic("ReadFile")
def read_file(context: Context, name: Value) -> Recording:
    if not isinstance(name, Recording):
        raise UnsupportedError("it reads a file; start after it with --inputs")
    return name


@generic("DecodeWav")
def decode(context: Context, recording: Value) -> list[Value]:
    if not isinstance(recording, Recording):
        raise UnsupportedError("what it decodes is not an input of the model; name it with --inputs")
    return [recording.samples, np.array(recording.rate, np.int32)]


@lowers("AudioSpectrogram")
def spectrogram(context: Context, samples: Value) -> Tensor:
    context.spectral.add(context.node)
    width, stride = context.attribute("window_size").i, context.attribute("stride").i
    starts = tf.range(0, tf.maximum(size_of(samples, 0) - width + 1, 0), stride)
    frames = tf.gather(tf.transpose(samples), starts[:, None] + tf.range(width), axis=1)
    hann = (0.5 - 0.5 * np.cos(2 * np.pi * np.arange(width) / width)).astype(np.float32)
    power = squared_magnitude(real_transform(context.builder, frames * hann, 2, 1 << (width - 1).bit_length()))
    return power if context.attribute("magnitude_squared").b else tf.sqrt(power)


def _filterbank(context: Context, bins: int, rate: int) -> np.ndarray:
    """Returns triangles that are evenly spaced in mels, as (bins, channels)."""
    low, high = context.attribute("lower_frequency_limit").f, context.attribute("upper_frequency_limit").f
    channels = context.attribute("filterbank_channel_count").i
    hertz_per_bin, places = rate / 2 / (bins - 1), np.arange(bins)
    corners = np.linspace(np.log1p(low / 700), np.log1p(high / 700), channels + 2)
    mels = np.log1p(places * hertz_per_bin / 700)
    weights = np.stack([np.interp(mels, corners, peak) for peak in np.eye(channels + 2)[1:-1]], 1)
    return weights * ((places >= int(1.5 + low / hertz_per_bin)) & (places <= int(high / hertz_per_bin)))[:, None]


@lowers("Mfcc")
def mfcc(context: Context, power: Value, rate: Value) -> Tensor:
    context.spectral.add(context.node)
    if power.shape[-1] is None:
        raise UnsupportedError("its number of bins is unknown; fix the model's input shapes with --shape")
    filterbank = _filterbank(context, power.shape[-1], setting(rate, "sample_rate"))
    channels, orders = filterbank.shape[1], np.arange(context.attribute("dct_coefficient_count").i)
    cosines = np.sqrt(2 / channels) * np.cos(np.pi / channels * np.outer(np.arange(channels) + 0.5, orders))
    energies = tf.matmul(tf.sqrt(power), filterbank.astype(np.float32))
    return tf.matmul(tf.math.log(tf.maximum(energies, _FILTERBANK_FLOOR)), cosines.astype(np.float32))
