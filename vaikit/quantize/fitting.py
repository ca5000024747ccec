"""Turns constants into int8, layer by layer, on the very integers that each layer will meet.

A convolution also makes up for errors in its input, in one of two ways:

- A local fit removes the mean error of the circuits, pools and sums since the last convolution.
- A global fit follows the float model, which runs beside it, and so removes what it can of all earlier errors.

A global fit is often the closer one in a shallow network. A deep network damps noise by itself, since more activity
inhibits the next layer. Pulling each layer back to the float mean cancels that feedback, and activations may explode.
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.circuits import set_circuit
from vaikit.ir.metadata import placed_position, position_of, real_constant, set_extra_bits
from vaikit.ir.nodes import known_shape
from vaikit.ir.shift_limits import MAX_BIAS_SHIFT, MAX_CUT
from vaikit.ir.steps import LOW_BITS, has_wide_weights, set_low_weights
from vaikit.quantize.circuits import fit_circuit
from vaikit.quantize.effort import USUAL_TOLERANCE, Effort
from vaikit.quantize.network import (
    DpuLayer,
    DpuNetwork,
    finest_position_of,
    is_on_grid,
    scaled_constants,
    scales_of,
    store_integers,
)
from vaikit.quantize.profile import Profile
from vaikit.quantize.rounding import nearest, round_weights
from vaikit.records import Progress
from vaikit.reference import kernels
from vaikit.reference.executors import Feeds, FloatExecutor, as_held, exact_stage, integers_of, reals_of, run_quantized
from vaikit.reference.stages import Stack, Stage, as_batch

Intervals = Mapping[ir.Value, tuple[int, int]]


@dataclass(frozen=True)
class FittingPlan:
    intervals: Intervals
    """Each constant has these coarsest and finest legal positions."""
    channel_positions: Mapping[ir.Value, np.ndarray]
    """Each output channel of the weights would like this position."""
    group: int | None
    """This many output channels share one instruction, and so one position. With None, a whole tensor does."""
    profile: Profile
    is_global: bool
    """The fit follows the float model throughout, and not only since the last convolution."""


# DPU operators run on about this many values at once, which stay in the processor's cache.
_PIECE_VALUES = 1 << 19
# A depthwise tap takes about as long as this many of a matrix product.
_DEPTHWISE_COST = 30
# A bias has at most this many bits below the output's step.
_BIAS_BITS = 4
# The weights make up for half of their inputs' error when they have this many rows for each tap to learn it from.
_ROWS_FOR_A_TAP = 1.5


def round_plainly(layer: DpuLayer, intervals: Intervals) -> None:
    arrays = scaled_constants(layer) if layer.is_convolution else map(real_constant, layer.constants)
    if isinstance(layer.op, ops.Pointwise):
        set_circuit(layer.output, fit_circuit(layer, None, 1, USUAL_TOLERANCE))
    for constant, array in zip(layer.constants, list(arrays), strict=True):
        position = intervals[constant][1]
        store_integers(constant, nearest(array * np.float32(2.0**position)), position)


def fit_constants(
    network: DpuNetwork,
    executor: FloatExecutor,
    samples: Sequence[Feeds],
    apart: int,
    plan: FittingPlan,
    effort: Effort,
    progress: Progress,
) -> dict[ir.Value, np.ndarray]:
    """Fits to all but the first `apart` samples. Returns the DPU's outputs on those, or on all if there are none."""
    count, floats = len(samples), executor.start(samples)
    held, exits = as_held(floats), dict[ir.Value, np.ndarray]()
    layers = {layer.node: layer for layer in network.layers}
    last = max(index for index, stage in enumerate(executor.stages) if stage.dpu_node in layers)
    random = np.random.default_rng(0)
    for index, stage in enumerate(executor.stages[: last + 1]):
        progress("Rounding weights", index, last + 1)
        layer = layers.get(stage.dpu_node) if stage.dpu_node else None
        # The float run comes first, while the node still has its float constants.
        if plan.is_global or (layer and _passes_errors_on(layer, layers)):
            reals = {x: floats[x] if x in floats else _unscaled(x, held[x]) for x in stage.inputs}
            floats.update(zip(stage.outputs, _in_pieces(stage, reals, count), strict=True))
            del reals
        if layer is None:
            held.update(zip(stage.outputs, run_quantized(stage, held, count), strict=True))
        else:
            made, source = layer.output, layer.inputs[0]
            integers = {value: integers_of(value, held[value]) for value in stage.inputs}
            if layer.is_convolution and not _is_prescribed(layer):
                exact = as_batch(floats[source][apart:]) if source in floats else None
                _fit_convolution(layer, exact, as_batch(integers[source][apart:]), plan, effort, random)
                del exact
            elif isinstance(layer.op, ops.Pointwise):
                importance = plan.profile[made].gain / scales_of(made) ** 2
                set_circuit(made, fit_circuit(layer, integers[source], importance, effort.tolerance))
            else:
                round_plainly(layer, plan.intervals)
            held[made] = _in_pieces(exact_stage(stage), integers, count, np.int8)[0]
            if made in network.exits:
                exits[made] = _unscaled(made, held[made][: apart or None])
        for value in executor.spent[stage]:
            del held[value]
            floats.pop(value, None)
    progress("Rounding weights", last + 1, last + 1)
    return exits


def _passes_errors_on(layer: DpuLayer, layers: Container[ir.Node]) -> bool:
    """Tells whether a local fit needs the layer's float result, for a later convolution to make up for its error."""
    return not layer.is_convolution and any(reader in layers for reader in layer.output.consumers())


def _unscaled(value: ir.Value, held: Stack) -> np.ndarray:
    """Returns what the quantized model holds, in the float model's units."""
    return np.asarray(reals_of(value, held)) / scales_of(value)


def _is_prescribed(layer: DpuLayer) -> bool:
    """A quantized source's constants, and the exact ones of a rewrite, stay as they are."""
    bias = layer.inputs[2]
    return layer.has_exact_weights and (position_of(bias) is not None or is_on_grid(real_constant(bias)))


def _in_pieces(stage: Stage, values: Mapping[ir.Value, Stack], count: int, dtype: type = np.float32) -> list[Stack]:
    if stage.dpu_node is None:
        return stage.run([values[value] for value in stage.inputs], count)
    result: np.ndarray = np.empty((count, *known_shape(stage.outputs[0])), dtype)
    step = max(1, _PIECE_VALUES // max(math.prod(known_shape(value)) for value in (*stage.inputs, *stage.outputs)))
    for start in range(0, count, step):
        piece = slice(start, start + step)
        result[piece] = stage.run([values[value][piece] for value in stage.inputs], len(result[piece]))[0]
    return [result]


def _gather(layer: DpuLayer, images: np.ndarray, pixels: tuple[np.ndarray, ...]) -> np.ndarray:
    """Returns the windows of some ordered output pixels, as (pixel, kernel row, kernel column, channel)."""
    assert isinstance(layer.op, ops.Convolution)
    kernel = known_shape(layer.inputs[1])[1:3]
    result = np.empty((len(pixels[0]), *kernel, images.shape[3]), np.float32)
    step = max(1, _PIECE_VALUES // images[0].size)
    for start in range(0, len(images), step):
        part = slice(*np.searchsorted(pixels[0], (start, start + step)))
        windows = kernels.convolution_windows(layer.op, images[start : start + step], kernel)
        result[part] = windows[pixels[0][part] - start, pixels[1][part], pixels[2][part]]
    return result


def _grouped(layer: DpuLayer, windows: np.ndarray) -> np.ndarray:
    """Returns (group, row, tap), with the taps of one input channel together, since they are the most alike."""
    flat = windows.reshape(len(windows), -1, windows.shape[3])
    if layer.op.is_depthwise:
        return np.ascontiguousarray(flat.transpose(2, 0, 1))
    return np.ascontiguousarray(flat.mT).reshape(1, len(flat), -1)


def _fit_convolution(
    layer: DpuLayer,
    floats: np.ndarray | None,
    integers: np.ndarray,
    plan: FittingPlan,
    effort: Effort,
    random: np.random.Generator,
) -> None:
    """Rounds weights and bias so that `integers` give what `floats`, if any, gave. All is in units of the sums."""
    image, weight_value, bias_value = layer.inputs
    real_weights, real_bias = scaled_constants(layer)
    weight_positions = _weight_positions(layer, plan)
    sums_positions = placed_position(image) + weight_positions
    real_weights *= _powers(weight_positions).reshape((-1,) if layer.op.is_depthwise else (-1, 1, 1, 1))
    weights = _grouped(layer, real_weights).mT  # For a Dense layer, which may be huge, this copies nothing.

    grid = (len(integers), *known_shape(layer.output)[1:3])
    work = real_weights.size * (_DEPTHWISE_COST if layer.op.is_depthwise else 1)
    rows = int(np.clip(effort.layer_macs / work, 512, effort.rows))
    chosen = np.sort(random.choice(math.prod(grid), min(rows, math.prod(grid)), replace=False))
    pixels = np.unravel_index(chosen, grid)
    seen = _gather(layer, integers, pixels)
    residual = np.zeros((len(weights), len(chosen), weights.shape[2]), np.float32)
    if floats is not None:
        lacking = _gather(layer, floats, pixels)
        lacking *= scales_of(image) * np.float32(2.0 ** placed_position(image))
        lacking -= seen
        residual += _grouped(layer, lacking.mean(0, keepdims=True)) @ weights
        if plan.is_global:
            # On few rows, a fit to the errors' variation mostly learns their noise. Their mean is known better.
            share = np.float32(1 / (1 + (_ROWS_FOR_A_TAP * weights.shape[1] / len(chosen)) ** 2))
            residual += share * (_grouped(layer, lacking) @ weights - residual)
        del lacking

    bias_positions = _bias_positions(layer, real_bias, sums_positions, plan)
    bias = (real_bias * _powers(sums_positions)).reshape(len(weights), 1, -1)
    step = _powers(sums_positions - bias_positions).reshape(bias.shape)
    stored = nearest((bias + _drift(residual)) / step)
    residual += bias - stored * step
    low_bits = LOW_BITS if has_wide_weights(layer.node) and not layer.has_exact_weights else 0
    if not layer.has_exact_weights:
        round_weights(weights, _grouped(layer, seen), residual, effort.block, low_bits)
    else:
        weights = nearest(weights)
    stored = nearest(stored + _drift(residual) / step)

    outputs, height, width, channels = real_weights.shape

    def unflattened(flat: np.ndarray) -> np.ndarray:
        flat = flat.astype(np.int8)
        flat = flat.reshape(1, channels, -1) if layer.op.is_depthwise else flat[0].T.reshape(outputs, channels, -1)
        return flat.mT.reshape(outputs, height, width, channels)

    if low_bits:
        set_low_weights(weight_value, unflattened((weights - nearest(weights)) * 2**low_bits))
    for value, integers, positions in (
        (weight_value, unflattened(nearest(weights) if low_bits else weights), weight_positions),
        (bias_value, stored.reshape(-1), bias_positions),
    ):
        store_integers(value, integers, positions.min())
        set_extra_bits(value, positions - positions.min())


def _powers(exponents: np.ndarray) -> np.ndarray:
    return np.exp2(exponents).astype(np.float32)


def _weight_positions(layer: DpuLayer, plan: FittingPlan) -> np.ndarray:
    """The solver has settled the coarsest channel's position. The others are as much finer as the cut allows."""
    image, weights, bias = layer.inputs
    settled = np.full(known_shape(bias), plan.intervals[weights][1])
    if plan.group is None or weights not in plan.channel_positions or position_of(bias) is not None:
        return settled
    finest = MAX_CUT + min(placed_position(layer.output), plan.intervals[bias][1]) - placed_position(image)
    return np.clip(plan.channel_positions[weights], settled, finest)


def _bias_positions(layer: DpuLayer, bias: np.ndarray, sums_positions: np.ndarray, plan: FittingPlan) -> np.ndarray:
    if (
        plan.group is None
        or layer.op.is_depthwise
        or layer.has_exact_weights
        or position_of(layer.inputs[2]) is not None
    ):
        lowest, highest = plan.intervals[layer.inputs[2]]
        return np.full(len(bias), max(lowest, min(highest, finest_position_of(bias))))
    runs = [finest_position_of(bias[start : start + plan.group]) for start in range(0, len(bias), plan.group)]
    # Fitting moves a bias by about a step of the output, for which a tiny one must leave room.
    finest = np.minimum(np.repeat(runs, plan.group)[: len(bias)], placed_position(layer.output) + _BIAS_BITS)
    return np.clip(finest, sums_positions - MAX_BIAS_SHIFT, sums_positions + 1)


def _drift(residual: np.ndarray) -> np.ndarray:
    """Returns each output's mean error, less the part that so few rows would show by chance."""
    rows = residual.shape[1]
    mean = residual.mean(1, keepdims=True)
    chance = residual.var(1).mean() / (rows - 1) if rows > 1 else np.inf
    return mean * np.float32(max(0, 1 - chance / (np.square(mean).mean() + 1e-20)))
