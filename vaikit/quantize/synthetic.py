"""What stands in for calibration data where the user gives none."""

import math
from collections.abc import Iterator

import numpy as np

from vaikit.ir.interface import Interface
from vaikit.quantize.data import Row, Samples
from vaikit.quantize.ports import sample_shape

_UNKNOWN_SIZE = 16


def synthetic_samples(interface: Interface, *, positive: bool = False) -> Samples:
    """Seeded noise, which lets a model be compiled but says little about its real ranges.

    `positive` keeps real values inside 0..1, for a model that takes their logarithm or root.
    """
    shapes = {port.name: [size or _UNKNOWN_SIZE for size in sample_shape(port) or ()] for port in interface.inputs}
    count = 8 if sum(map(math.prod, shapes.values())) > 20_000 else 64

    def rows() -> Iterator[Row]:
        random = np.random.default_rng(0)
        for _ in range(count):
            ports = interface.inputs
            yield {port.name: _noise(random, np.dtype(port.dtype), shapes[port.name], positive) for port in ports}, None

    samples = Samples(interface, rows, synthetic=True)
    samples.expected = count
    return samples


def _noise(random: np.random.Generator, dtype: np.dtype, shape: list[int], positive: bool) -> np.ndarray:
    if dtype.kind in "fc":
        size = [*shape, 2] if dtype.kind == "c" else shape
        return random.uniform(0.05, 0.95, size).astype("f") if positive else random.standard_normal(size, np.float32)
    if dtype.kind in "OUS":
        return np.full(shape, "", object)
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    # Wider integers are taken for indices or lengths, of which only the smallest are sure to be valid.
    return random.integers(0 if shape else 1, 2, shape).astype(dtype)
