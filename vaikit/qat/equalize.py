"""Evens out channels between neighbouring convolutions, so that training starts near the float model."""

import numpy as np

from vaikit.qat.assemble import channel_peaks
from vaikit.qat.fusing import scale_outputs
from vaikit.qat.plan import Node, Plan
from vaikit.qat.units import CONVOLUTIONS, Unit

_ROUNDS = 8
_LARGEST_SCALE = 64
_KEEP_CHANNELS = ("ZeroPadding", "MaxPooling", "AveragePooling", "Global", "UpSampling", "Dropout", "SpatialDropout")


def equalize(plan: Plan, batch: list[np.ndarray]) -> None:
    """Scales one layer's output channel up and the next layer's input channel down. On `batch`, nothing changes."""
    pairs = _pairs(plan)
    if not pairs:
        return
    peaks = channel_peaks(plan, [first for first, _ in pairs], batch)
    limits = [_limits(first.unit, peak) for (first, _), peak in zip(pairs, peaks, strict=True)]
    totals = [np.ones_like(low) for low, _ in limits]
    for _ in range(_ROUNDS):
        for (first, second), (low, high), total in zip(pairs, limits, totals, strict=True):
            wanted = np.sqrt(_relative(_input_ranges(second.unit)) / _relative(_output_ranges(first.unit)))
            scales = np.clip(total * wanted, low, high) / total
            total *= scales
            scale_outputs(first.unit, scales)
            second.unit.weights[0] = second.unit.weights[0] / scales[:, None]


def _pairs(plan: Plan) -> list[tuple[Node, Node]]:
    readers = plan.only_readers()
    pairs = []
    for first in filter(_is_plain, plan.nodes):
        second = readers.get(first)
        while second is not None and second.unit.kind.startswith(_KEEP_CHANNELS):
            second = readers.get(second)
        if second is not None and _is_plain(second):
            pairs.append((first, second))
    return pairs


def _is_plain(node: Node) -> bool:
    """Its kernel ends in the axes (inputs, outputs), or (channels, 1)."""
    unit = node.unit
    is_grouped = unit.config.get("groups", 1) != 1 or unit.config.get("depth_multiplier", 1) != 1
    return unit.kind in CONVOLUTIONS and not unit.kind.endswith("Transpose") and not is_grouped and unit.calls == 1


def _limits(unit: Unit, peaks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """No channel may outgrow the largest. One that a ReLU6 clips must stay as it is."""
    high = np.clip(peaks.max() / np.maximum(peaks, peaks.max() / _LARGEST_SCALE + 1e-30), 1, _LARGEST_SCALE)
    is_clipped = (peaks >= 6) & (unit.activation == "relu6")
    return np.where(is_clipped, 1, 1 / _LARGEST_SCALE).astype(np.float32), high.astype(np.float32)


def _input_ranges(unit: Unit) -> np.ndarray:
    kernel = np.moveaxis(np.abs(unit.weights[0]), -2, 0)
    return kernel.reshape(len(kernel), -1).max(1)


def _output_ranges(unit: Unit) -> np.ndarray:
    kernel = np.abs(unit.weights[0])
    return _input_ranges(unit) if unit.kind.startswith("Depthwise") else kernel.reshape(-1, kernel.shape[-1]).max(0)


def _relative(ranges: np.ndarray) -> np.ndarray:
    return np.maximum(ranges / (ranges.max() + 1e-30), 1e-6)
