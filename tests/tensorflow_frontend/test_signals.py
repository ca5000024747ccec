"""FFTs, complex numbers and TensorFlow's audio operators."""

import numpy as np
import pytest
import tensorflow as tf

from tests.tensorflow_frontend.running import assert_traces, complexes, floats, operators

signal, raw = tf.signal, tf.raw_ops


@pytest.mark.parametrize("length", [1, 2, 45, 64, 400])
def test_transforms_of_any_length(length):
    def transforms(x, z):
        return [
            [signal.rfft(x), signal.rfft(x, [length + 3]), signal.rfft(x[0], [length // 2 + 1])],
            [signal.fft(z), signal.ifft(z), signal.irfft(z, [length]), signal.irfft(z[0], [2 * length + 3])],
        ]

    assert_traces(transforms, floats(2, length), complexes(2, length), tolerance=1e-5)


def test_a_long_odd_transform_is_precise_and_no_matrix():
    model = assert_traces(signal.rfft, floats(1, 16001), tolerance=1e-5)
    assert operators(model.graph).count("DFT") == 1
    assert "MatMul" not in operators(model.graph)


@pytest.mark.parametrize("unknown", [[], pytest.param([0, 1, 2], marks=pytest.mark.slow)])
def test_transforms_of_several_axes(unknown):
    def transforms(x):
        z = tf.complex(x, x[::-1])
        return [
            [f(z) for f in (signal.fft2d, signal.ifft2d, signal.fft3d, signal.ifft3d, signal.irfft2d, signal.irfft)],
            [
                signal.rfft(x),
                signal.rfft2d(x),
                signal.rfft3d(x),
                signal.rfft2d(x, [8, 5]),
                signal.irfft3d(z, [2, 7, 9]),
            ],
        ]

    assert_traces(transforms, floats(3, 5, 6), unknown=unknown)


@pytest.mark.parametrize("unknown", [[], [1]])
def test_short_time_transforms(unknown):
    def transforms(x):
        spectra = signal.stft(x, 50, 20, pad_end=True)
        window = signal.inverse_stft_window_fn(20)
        return [
            [spectra, signal.stft(x, 40, 10, 40), signal.inverse_stft(spectra, 50, 20, window_fn=window)],
            [signal.mfccs_from_log_mel_spectrograms(tf.abs(spectra)), signal.inverse_mdct(signal.mdct(x, 16))],
        ]

    assert_traces(transforms, floats(2, 230), unknown=unknown)


def test_a_signal_shorter_than_a_frame_has_no_frames():
    assert_traces(lambda x: signal.stft(x, 64, 16), floats(1, 30), unknown=[1])


def test_cosine_transforms():
    assert_traces(lambda x: [signal.dct(x, kind) for kind in (1, 2, 3, 4)], floats(2, 12))


@pytest.mark.parametrize("length", [16, 30])
def test_the_angle_of_a_real_bin_is_never_minus_pi(length):
    assert_traces(lambda x: tf.math.angle(signal.rfft(x)), floats(40, length))


def test_complex_arithmetic():
    def arithmetic(a):
        b, math = a[::-1] * (1 - 2j), tf.math
        return [
            [a + b, a - b[0], a * b, a / b, -a, a**b, a**2, tf.add_n([a, b]), a == b, a != a],
            [f(a) for f in (tf.abs, math.angle, math.conj, math.real, math.imag, tf.exp, math.log, tf.sqrt, tf.sign)],
            [f(a) for f in (tf.square, math.reciprocal, math.rsqrt, tf.sin, tf.cos, tf.tanh, tf.ones_like, tf.shape)],
            [math.divide_no_nan(a, b * 0), math.squared_difference(a, b), tf.cast(tf.abs(a), tf.complex128)],
            [tf.reduce_sum(a, 1), tf.reduce_mean(a), tf.reduce_prod(a, 0), tf.cumsum(a, 1), tf.norm(a)],
            [tf.matmul(a, b, adjoint_b=True), tf.matmul(a[0], b[0], adjoint_a=True), tf.einsum("bij,bkj->ik", a, b)],
            [tf.linalg.adjoint(a), tf.concat([a, b], 1), tf.unstack(a), a[:, ::-1, 0], tf.gather(a, [2, 0], axis=2)],
            [tf.where(tf.abs(a) > 1, a, 2j), tf.pad(a, [[0, 1]] * 3), signal.fftshift(a), tf.linalg.diag_part(a)],
            [tf.complex(tf.abs(a), 2.0), tf.zeros_like(a), tf.split(a, 2), tf.linalg.band_part(a, 0, -1)],
        ]

    assert_traces(arithmetic, complexes(2, 3, 4))


def test_complex_values_pass_through_loops_and_lists():
    def iterate(z):
        _, total = tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y * z + 1j), (0, z))
        return total, tf.map_fn(signal.fft, z), tf.cond(tf.abs(z[0, 0]) > 1, lambda: z, lambda: z * z)

    assert_traces(iterate, complexes(3, 6))


@pytest.mark.parametrize(("window", "squared", "rate", "unknown"), [(480, True, 16000, []), (256, False, 8000, [0])])
def test_spectrogram_and_mfcc(window, squared, rate, unknown):
    def features(samples):
        power = raw.AudioSpectrogram(input=samples, window_size=window, stride=170, magnitude_squared=squared)
        other = {"upper_frequency_limit": 3800, "lower_frequency_limit": 125, "filterbank_channel_count": 23}
        return (
            power,
            raw.Mfcc(spectrogram=power, sample_rate=rate),
            raw.Mfcc(spectrogram=power, sample_rate=rate, **other),
        )

    samples = floats(2000, 2) * (np.arange(2000) > 700)[:, None]
    assert_traces(features, samples, unknown=unknown)
