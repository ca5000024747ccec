"""What the calibration data does to each tensor, gathered in memory that does not grow with the data."""

import math

import numpy as np
import onnx_ir as ir

from vaikit.errors import DataError
from vaikit.ir import formulas, ops
from vaikit.ir.matching import only_reader
from vaikit.ir.metadata import layers_of
from vaikit.ir.nodes import known_shape
from vaikit.quantize.network import DpuNetwork, channels_of
from vaikit.quantize.saturation import Reader, saturating_reader
from vaikit.reference.stages import Stack

# A magnitude's bin is its float32 exponent and the top three bits of its mantissa: eight bins to the octave.
_KEY_SHIFT = 20
_BINS = 8 * 20
# Beyond this many values from each sample, pixels are drawn at random. Peaks are always exact.
_DRAWN_VALUES = 1 << 14
_LEAST_DRAWN_PIXELS = 32
# A function counts as flat while it changes by less than this share of its peak, which is under one step of int8. A
# smoothed ReLU may change more: few values lie in its tail, and room for that would coarsen its output too.
_FLAT_SHARE, _GATED_FLAT_SHARE = 1 / 192, 1 / 32
_LARGEST_VALUE = 2.0**100


class Statistics:
    """The statistics keep the peak and the moments of each channel."""

    def __init__(self, channels: int) -> None:
        self.peak = np.zeros(channels, np.float32)
        self.low, self.high = np.zeros((2, channels), np.float32)
        self.half_peaks = np.zeros((2, channels), np.float32)
        """These are the peaks of the even and of the odd samples."""
        self.samples = self.pixels = 0
        self._sums = np.zeros((3, channels))

    @property
    def mean(self) -> np.ndarray:
        return self._sums[0] / self.pixels

    @property
    def power(self) -> np.ndarray:
        return self._sums[1] / self.pixels

    @property
    def active(self) -> np.ndarray:
        """This share of the values is not zero."""
        return self._sums[2] / self.pixels

    @property
    def volatility(self) -> float:
        """The peaks of the data's two halves differ by this much, as a share of their squares."""
        if self.samples < 2 or not self.half_peaks.any():
            return 0
        first, second = self.half_peaks.astype(np.float64)
        return float(np.square(first - second).sum() / np.square(np.maximum(first, second)).sum())

    def add_extremes(self, samples: np.ndarray, is_unsigned: bool) -> np.ndarray:
        """`samples` is (sample, pixel, channel). Returns their peaks."""
        peaks = []
        for first in range(min(2, len(samples))):
            rows = samples[first::2].reshape(-1, samples.shape[2])
            high = _column_extreme(np.maximum, rows)
            low = np.zeros_like(high) if is_unsigned else _column_extreme(np.minimum, rows)
            self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
            peaks.append(np.maximum(high, -low))
            half = self.half_peaks[(self.samples + first) % 2]
            np.maximum(half, peaks[-1], out=half)
        self.samples += len(samples)
        self.peak = self.half_peaks.max(0)
        return np.max(peaks, 0)

    def add(self, drawn: np.ndarray, pixels: int) -> None:
        """`drawn` is rows of channels, and stands for `pixels` of them."""
        self.pixels += pixels
        ones = np.ones(len(drawn), np.float32)
        # In units of the peak, float32 holds the squares of the tiniest and the largest values.
        unit = float(self.peak.max()) or 1
        units = drawn / np.float32(unit)
        sums = np.array([ones @ units, ones @ np.square(units), ones @ (drawn != 0)])
        self._sums += sums * np.array([[unit], [unit**2], [1]]) * (pixels / len(drawn))


class Histogram:
    """It counts magnitudes in logarithmic bins, by channel or all together. Bin 0 takes what is too small."""

    def __init__(self, channels: int) -> None:
        self.counts = np.zeros((channels, _BINS), np.float32)
        self._first_key = 0

    def add(self, rows: np.ndarray, weight: float) -> None:
        keys = np.abs(rows).view(np.int32)
        keys >>= _KEY_SHIFT
        rise = int(keys.max()) - (self._first_key + _BINS - 1)
        if rise > 0:
            self._first_key += rise
            lowest = self.counts[:, : rise + 1].sum(1)
            self.counts = np.pad(self.counts[:, rise:], ((0, 0), (0, min(rise, _BINS))))
            self.counts[:, 0] = lowest
        np.maximum(keys, self._first_key, out=keys)
        keys += np.arange(len(self.counts), dtype=np.int32) * _BINS - self._first_key
        np.add.at(self.counts.reshape(-1), keys.reshape(-1), np.float32(weight))

    def magnitudes(self, peak: np.ndarray) -> np.ndarray:
        """Returns the value that each of `counts` stands for."""
        keys = np.arange(self._first_key, self._first_key + _BINS, dtype=np.int32)
        centres = ((keys << _KEY_SHIFT) + (1 << (_KEY_SHIFT - 1))).view(np.float32)
        centres[0] = 0
        return np.minimum(centres[None], peak[:, None] if len(self.counts) > 1 else peak.max())


class ErrorAfterReader:
    """It sums the error that each position of a tensor leaves in the result of its saturating reader."""

    POSITIONS = range(-4, 13)

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.errors = np.zeros(len(self.POSITIONS))
        self.slopes: np.ndarray | float = 0.0
        """This sums each channel's squared slope. It stays 0 for a softmax, which ignores a shift of all channels."""

    def add(self, rows: np.ndarray) -> None:
        exact = self._reader(rows)
        self.slopes += np.square(self._reader(rows + np.float32(0.25)) - exact).sum(0, dtype=np.float64)
        for index, position in enumerate(self.POSITIONS):
            rounded = np.clip(np.rint(rows * 2.0**position), -128, 127) * 2.0**-position
            self.errors[index] += np.square(self._reader(rounded) - exact).sum()


class Calibration:
    """A calibration observes the float model's runs."""

    def __init__(self, network: DpuNetwork) -> None:
        self.samples = 0
        self.statistics = {value: Statistics(channels_of(value)) for value in network.values}
        self.histograms = {value: Histogram(1) for value in network.entries}
        self.histograms |= {
            layer.output: Histogram(channels_of(layer.output)) for layer in network.layers if not layer.op.selects
        }
        readers = {value: saturating_reader(value) for value in self.histograms}
        self.after_reader = {value: ErrorAfterReader(reader) for value, reader in readers.items() if reader}
        self.coherence: dict[ir.Value, float] = {}
        """Rounding these tensors does this many times the harm that noise of the same size would."""
        self._unsigned = {layer.output for layer in network.layers if layer.op.fused_activation in ("relu", "relu6")}
        self._random = np.random.default_rng(0)

    def observe(self, value: ir.Value, samples: Stack) -> None:
        if value not in self.statistics:
            return
        if samples[0].shape != known_shape(value):
            raise DataError(
                f"On this data {value.name!r} is {samples[0].shape}, not {known_shape(value)}. Check --shape."
            )
        rows = np.asarray(samples, np.float32).reshape(-1, channels_of(value))
        by_sample = rows.reshape(len(samples), -1, rows.shape[1])
        peak = self.statistics[value].add_extremes(by_sample, value in self._unsigned)
        if not peak.max() < _LARGEST_VALUE:
            maker = value.producer()
            place = ", ".join(layers_of(maker)) if maker else value.name
            raise DataError(
                f"On this data the float model reaches {peak.max()} in {place}. "
                "With --calib, give data in the range that the model was trained on."
            )
        wanted = len(samples) * max(_LEAST_DRAWN_PIXELS, _DRAWN_VALUES // rows.shape[1])
        drawn = rows if len(rows) <= wanted else rows.take(self._random.integers(0, len(rows), wanted), 0)
        self.statistics[value].add(drawn, len(rows))
        if value in self.histograms:
            self.histograms[value].add(drawn, len(rows) / len(drawn))
            if drawn is not rows:
                self.histograms[value].add(peak[None], 1)
        if value in self.after_reader:
            self.after_reader[value].add(drawn)

    def ignore_flat_tails(self, network: DpuNetwork) -> None:
        """Lowers the peak of each function's input to where the function stops changing: clipping there is free."""
        for layer in network.layers:
            source = layer.inputs[0]
            if not isinstance(layer.op, ops.Pointwise) or only_reader(source) is not layer.node:
                continue
            seen = self.statistics[source]
            needed = np.maximum(seen.high, 0) * layer.op.is_gated
            tolerance = self.statistics[layer.output].peak * (_GATED_FLAT_SHARE if layer.op.is_gated else _FLAT_SHARE)
            for end in (seen.low, seen.high):
                inputs = end[:, None] * np.linspace(1, 0, 65, dtype=np.float32)
                results = formulas.evaluate(layer.op.formula, inputs)
                is_flat = np.abs(results - results[:, :1]) <= tolerance[:, None]
                last_flat = np.maximum(np.logical_and.accumulate(is_flat, 1).sum(1) - 1, 0)
                needed = np.maximum(needed, np.abs(inputs[np.arange(len(end)), last_flat]))
            seen.peak = np.where(needed > 0, needed, seen.peak)


def _column_extreme(choose: np.ufunc, rows: np.ndarray) -> np.ndarray:
    """NumPy reduces short rows slowly, so several are first taken as one."""
    together = math.gcd(len(rows), 64) if rows.shape[1] < 256 else 1
    return choose.reduce(choose.reduce(rows.reshape(len(rows) // together, -1)).reshape(together, -1))
