"""Makes the noise that stands in for calibration data where the user gives none."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from vaikit.data.samples import Samples
from vaikit.ir.interface import Interface
from vaikit.ir.nodes import constant_of
from vaikit.runtime.data.ports import sample_shape
from vaikit.runtime.data.reader import Sample, SampleReader

_UNKNOWN_SIZE = 16


def synthetic_samples(interface: Interface, *, positive: bool = False, imported: ir.Model | None = None) -> Samples:
    """Gives seeded noise, which lets a model be compiled but says little about its real ranges.

    `positive` keeps real values inside 0..1, for a model that takes their logarithm or root, and indices above 0,
    for one that masks those and would have nothing left to average. `imported` is the float model, whose own
    rescaling of an input, such as by 1/255, tells the range that it expects.
    """
    reader = SampleReader([dataclasses.asdict(port) for port in interface.inputs])
    shapes = {port["name"]: [size or _UNKNOWN_SIZE for size in sample_shape(port) or ()] for port in reader.ports}
    reader.expected = 8 if sum(map(math.prod, shapes.values())) > 20_000 else 64
    sources = {value.name: value for value in imported.graph.inputs} if imported is not None else {}

    def rows() -> Iterator[Sample]:
        random = np.random.default_rng(0)
        for _ in range(reader.expected):
            row = {}
            for port in interface.inputs:
                row[port.name] = _noise(random, np.dtype(port.dtype), shapes[port.name], positive)
                if np.dtype(port.dtype).kind == "f" and port.name in sources:
                    row[port.name] = _before_rescaling(row[port.name], sources[port.name])
            yield Sample(row)

    return Samples(interface, reader, rows, synthetic=True)


def _before_rescaling(noise: np.ndarray, value: ir.Value) -> np.ndarray:
    """Centres and widens the noise so as to undo the arithmetic with constants that an input first goes through."""
    centre, spread = np.zeros(()), np.ones(())
    while len(value.uses()) == 1 and value.consumers()[0].op_type in ("Add", "Sub", "Mul", "Div"):
        ((node, index),) = value.uses()
        constant = constant_of(node.inputs[1 - index])
        if constant is None or (index and node.op_type in ("Sub", "Div")) or not np.isfinite(constant).all():
            break
        if constant.ndim > noise.ndim and constant.shape[0] == 1:
            constant = constant[0]
        fits = all(size in (1, whole) for size, whole in zip(constant.shape[::-1], noise.shape[::-1], strict=False))
        if constant.ndim > noise.ndim or not fits or (node.op_type in ("Mul", "Div") and not constant.all()):
            break
        if node.op_type in ("Add", "Sub"):
            centre = centre + spread * (constant if node.op_type == "Sub" else -constant)
        else:
            spread = spread * (constant if node.op_type == "Div" else 1 / constant)
        value = node.outputs[0]
    return np.asarray(centre + noise * np.maximum(np.abs(spread), 1), np.float32)


def _noise(random: np.random.Generator, dtype: np.dtype, shape: list[int], positive: bool) -> np.ndarray:
    if dtype.kind in "fc":
        size = [*shape, 2] if dtype.kind == "c" else shape
        return random.uniform(0.05, 0.95, size).astype("f") if positive else random.standard_normal(size, np.float32)
    if dtype.kind in "OUS":
        return np.full(shape, "", object)
    if dtype.kind in "iu" and dtype.itemsize <= 2:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    # Wider integers are taken for indices or lengths, of which only the smallest are sure to be valid.
    return random.integers(0 if shape and not positive else 1, 2, shape).astype(dtype)
