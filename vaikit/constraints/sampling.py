"""This works out which input elements a Slice, a Gather or a Resize reads along each axis."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.facts import slice_cuts, stated_fact
from vaikit.ir.matching import parameter
from vaikit.ir.nodes import known_shape

MAX_RUNS = 16
MAX_SELECTED_CHANNELS = 2048
_MAX_FRACTIONAL_REPEAT = 8
_MAX_DRIFTING_VALUES = 2**22


def selected_indices(node: ir.Node) -> dict[int, np.ndarray]:
    """Returns the indices that a constant Slice or Gather takes on each axis that it does not take whole."""
    shape = known_shape(node.inputs[0])
    if node.op_type == "Gather":
        axis = node.attributes.get_int("axis", 0) % len(shape)
        selections = {axis: np.ravel(np.asarray(parameter(node, 1))) % shape[axis]}
    else:
        selections = {}
        for axis, start, end, step in slice_cuts(node, [*map(stated_fact, node.inputs)]) or ():
            # Going backwards, ONNX moves a start that lies before the axis onto it, where Python would take nothing.
            selections[axis % len(shape)] = np.arange(shape[axis])[max(start, -shape[axis]) : end : step]
    return {axis: taken for axis, taken in selections.items() if not np.array_equal(taken, np.arange(shape[axis]))}


def ascending_runs(indices: np.ndarray) -> list[range]:
    """Returns the indices as ranges with positive steps."""
    runs: list[range] = []
    for index in indices.tolist():
        last = runs[-1] if runs else None
        if last and index > last[-1] and (len(last) == 1 or index - last[-1] == last.step):
            runs[-1] = range(last.start, index + 1, index - last[-1])
        else:
            runs.append(range(index, index + 1))
    return runs


@dataclass(frozen=True)
class Repeat:
    """Output i is input (start + i * step) // times."""

    times: int
    start: int
    step: int


@dataclass(frozen=True)
class Interpolate:
    """Output i lies at (offset + i * step) / times in the input, whose edge continues."""

    times: int
    offset: float
    step: int


@dataclass(frozen=True, eq=False)
class Drift:
    """Output i lies `offsets[i]`, less than a pixel, from input i // times."""

    times: int
    offsets: np.ndarray


Resampling = Repeat | Interpolate | Drift


def resampling(node: ir.Node) -> dict[int, Resampling | None]:
    """Returns how a Resize samples each axis that it changes, or None where it follows no such pattern."""
    before, after = known_shape(node.inputs[0]), known_shape(node.outputs[0])
    scales = parameter(node, 2)
    if scales is None:
        scales = np.divide(after, before, dtype=np.float32)
    return {
        axis: _axis_resampling(node, size, count, scale)
        for axis, (size, count, scale) in enumerate(zip(before, after, scales, strict=True))
        if size != count or scale != 1
    }


def _axis_resampling(node: ir.Node, size: int, count: int, scale: np.float32) -> Resampling | None:
    if size == 1:
        return Repeat(count, 0, 1)
    mode = node.attributes.get_string("mode", "nearest")
    corners = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    places = _places(corners, size, count, scale)
    if places is None or mode not in ("nearest", "linear"):
        return None
    times, step = count // math.gcd(size, count), size // math.gcd(size, count)
    if mode == "nearest":
        places = _nearest(places, node.attributes.get_string("nearest_mode", "round_prefer_floor"))
    if np.array_equal(places, np.round(places)):
        return _repeat(np.clip(places, 0, size - 1).astype(int), times, step)
    if corners == "align_corners":
        if (count - 1) % (size - 1) == 0:
            return Interpolate((count - 1) // (size - 1), 0, 1)
        fits = step == 1 and math.prod(known_shape(node.outputs[0])) <= _MAX_DRIFTING_VALUES
        return Drift(times, places - np.arange(count) // times) if fits else None
    offset = round(float(places[0]) * times * 2) / 2
    periodic = np.allclose(places, (offset + np.arange(count) * step) / times, rtol=1e-6, atol=1e-5)
    return Interpolate(times, offset, step) if periodic and (step == 1 or times <= _MAX_FRACTIONAL_REPEAT) else None


def _places(mode: str, size: int, count: int, scale: np.float32) -> np.ndarray | None:
    """They are computed in float32, as in onnxruntime, since that decides ties between nearest pixels."""
    index = np.arange(count, dtype=np.float32)
    if count == 1 and mode in ("align_corners", "pytorch_half_pixel"):
        return index
    if mode in ("half_pixel", "pytorch_half_pixel"):
        return (index + 0.5) / scale - 0.5
    if mode == "align_corners":
        return index * (size - 1) / (count - 1)
    return {"asymmetric": index / scale, "tf_half_pixel_for_nn": (index + 0.5) / scale}.get(mode)


def _nearest(places: np.ndarray, mode: str) -> np.ndarray:
    halves = np.floor(places) + 0.5
    places = np.where(np.abs(places - halves) <= 1e-6, halves, places)  # onnxruntime takes these for ties too.
    if mode in ("floor", "round_prefer_ceil"):
        return np.floor(places + (mode != "floor") * 0.5)
    return np.ceil(places - (mode != "ceil") * 0.5)


def _repeat(indices: np.ndarray, times: int, step: int) -> Repeat | None:
    candidates = [(1, max(1, int(indices[-1] - indices[0]) // max(1, len(indices) - 1)))]
    if step == 1 or times <= _MAX_FRACTIONAL_REPEAT:
        candidates.append((times, step))
    # A feature pyramid doubles an odd size to one less than twice that.
    candidates.append((math.ceil(times / step), 1))
    for repeats, stride in candidates:
        first = int(indices[0]) * repeats
        for start in range(first, first + repeats):
            if np.array_equal(indices, (start + np.arange(len(indices)) * stride) // repeats):
                return Repeat(repeats, start, stride)
    return None
