"""Fits the cheapest circuit whose error is of the size of int8's own rounding; see `vaikit.ir.circuits`.

An int8 input has only 256 values, so each channel's task is a table: what each input should give, and how often it
occurs. Arrays are (channel, input). Every candidate is judged by running its very integers on all 256 inputs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from vaikit.ir import formulas, ops
from vaikit.ir.circuits import GATE_POSITION, Circuit, IntegerAffine, circuit_of, gate_shares
from vaikit.ir.metadata import placed_position
from vaikit.ir.shift_limits import MAX_BIAS_SHIFT, MAX_CUT
from vaikit.quantize.effort import Tolerance
from vaikit.quantize.network import DpuLayer, finest_position_of, scales_of
from vaikit.quantize.rounding import nearest, nearest_plane
from vaikit.reference.exact import INT8_VALUES, circuit_table, look_up
from vaikit.runtime import quantize

# A gate's ramps start out nested around the point where it is half open, with these multiples of its slope there.
_GATE_SLOPES = ((0.85,), (1.3, 0.57), (0.45, 0.8, 1.35))
_MIXED_RAMPS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64)
_ITERATIONS = 8
# A dearer circuit must divide the noise by at least this much.
_WORTHWHILE = 1.15
# Inputs that calibration never showed keep this share of the weight, so that no circuit is wild beyond the data.
_UNSEEN_SHARE = 0.01
# A channel's own histogram and that of the whole layer count equally when it has this many values.
_FEW_VALUES = 64
_MOST_COUNTED_PIXELS = 1 << 14


@dataclass(frozen=True)
class _Task:
    op: ops.Pointwise
    positions: tuple[int, int]
    """They are the input's and the output's."""
    steps: np.ndarray
    """One step of each channel's input has this real size."""
    wanted: np.ndarray
    """It is the function's value in steps of the output, not yet rounded."""
    density: np.ndarray


def fit_circuit(
    layer: DpuLayer, integers: np.ndarray | None, importance: np.ndarray | float, tolerance: Tolerance
) -> Circuit:
    """`integers` are inputs that the layer meets, if any are known. `importance` weighs each channel's noise."""
    task = _task(layer, integers)
    weights = task.density * np.reshape(importance, (-1, 1))
    input_noise = (weights * np.square(np.gradient(task.wanted, axis=1))).sum() / 12
    rounding_noise = input_noise + weights.sum() / 12

    def excess(circuit: Circuit) -> float:
        error = (weights * np.square(circuit_table(circuit, task.op, *task.positions) - task.wanted)).sum()
        return float((error + input_noise) / rounding_noise)

    # Gated circuits stay in the banks. Mixed ones pass through memory, so they are tried only if those fall short.
    best, least = None, math.inf
    for circuit in _gated_circuits(task):
        if (ratio := excess(circuit)) * _WORTHWHILE > least:
            break
        best, least = circuit, ratio
        if ratio <= tolerance.gated:
            break
    for circuit in _mixed(task) if least > tolerance.most else ():
        if (ratio := excess(circuit)) * _WORTHWHILE < least:
            best, least = circuit, ratio
        if least <= tolerance.most:
            break
    assert best is not None
    return best


def circuit_error(layer: DpuLayer, inputs: np.ndarray) -> np.ndarray:
    """Returns how far a fitted circuit is from the best that int8 could do, on real inputs, in its output's scale."""
    task = _task(layer, None)
    errors = circuit_table(circuit_of(layer.output), task.op, *task.positions) - np.rint(task.wanted)
    integers = quantize(inputs * scales_of(layer.inputs[0]), task.positions[0])
    return look_up(errors * np.float32(2.0 ** -task.positions[1]), integers)


def _task(layer: DpuLayer, integers: np.ndarray | None) -> _Task:
    assert isinstance(layer.op, ops.Pointwise)
    positions = placed_position(layer.inputs[0]), placed_position(layer.output)
    steps = np.float32(2.0 ** -positions[0]) / scales_of(layer.inputs[0])[:, None]
    with np.errstate(over="ignore"):
        exact = formulas.evaluate(layer.op.formula, INT8_VALUES * steps)
        exact = np.clip(exact * scales_of(layer.output)[:, None] * np.float32(2.0 ** positions[1]), -128, 127)
    # Where the function has no value, as for the root of a negative number, the nearest value stands in.
    known = ~np.isnan(exact)
    for channel in np.flatnonzero(~known.all(1)):
        there = known[channel]
        exact[channel] = np.interp(INT8_VALUES, INT8_VALUES[there], exact[channel, there]) if there.any() else 0
    return _Task(layer.op, positions, steps, exact, _density(integers, len(exact)))


def _density(integers: np.ndarray | None, channels: int) -> np.ndarray:
    if integers is None:
        return np.full((channels, 256), 1 / 256, np.float32)
    rows = integers.reshape(-1, channels)
    if len(rows) > _MOST_COUNTED_PIXELS:
        rows = rows[np.random.default_rng(0).integers(0, len(rows), _MOST_COUNTED_PIXELS)]
    cells = rows.astype(np.int32) + 128 + 256 * np.arange(channels, dtype=np.int32)
    counts = np.bincount(cells.ravel(), minlength=256 * channels).reshape(channels, 256)
    smoothed = (counts + counts.mean(0) * (_FEW_VALUES / len(rows))) / (len(rows) + _FEW_VALUES)
    return (smoothed * (1 - _UNSEEN_SHARE) + _UNSEEN_SHARE / 256).astype(np.float32)


def _gated_circuits(task: _Task) -> Iterator[Circuit]:
    """Yields gated circuits from the cheapest on, if the function and the positions allow any."""
    source, output = task.positions
    can_multiply = not any(limit.violation((source, GATE_POSITION), output) for limit in ops.Mul().shift_limits(2))
    if task.op.is_gated and can_multiply:
        for slopes in _GATE_SLOPES:
            yield _gated(task, slopes)


def _gated(task: _Task, slopes: tuple[float, ...]) -> Circuit:
    """Each channel gets its own ramps, since few channels use the whole of the curve."""
    reals = np.concatenate([-np.geomspace(1e3, 1e-3, 300), np.geomspace(1e-3, 1e3, 300)])
    opening = np.maximum.accumulate(np.nan_to_num(formulas.evaluate(task.op.formula, reals) / reals))
    quarter, half, three_quarters = np.interp((0.25, 0.5, 0.75), opening, reals)
    rises = 127 * np.array(slopes) * 0.5 / max(three_quarters - quarter, 1e-3)
    # A channel's parameters are each ramp's weight, and then each ramp's bias.
    weights, count = np.minimum(rises * task.steps, 127), len(slopes)
    biases = 63.5 - half * weights / task.steps
    # The bounds keep one odd channel from taking the precision that all of them share.
    low, high = np.hstack([weights / 4, biases - 63.5]), np.hstack([np.minimum(weights * 2, 127), biases + 63.5])
    parameters = _refined(task, np.hstack([weights, biases]), low, high, _ITERATIONS)
    cuts = [int(np.clip(finest_position_of(parameters[:, index]), 0, MAX_CUT)) for index in range(count)]
    for index, cut in enumerate(cuts):
        # The parameters that are still free make up for each weight's rounding.
        parameters[:, index] = low[:, index] = high[:, index] = nearest(parameters[:, index] * 2.0**cut) / 2.0**cut
        parameters = _refined(task, parameters, low, high, 2)
    ramps = zip(parameters.T[:count], parameters.T[count:], cuts, strict=True)
    return Circuit(tuple(_affine(weight[None], bias, cut) for weight, bias, cut in ramps))


def _refined(task: _Task, parameters: np.ndarray, low: np.ndarray, high: np.ndarray, iterations: int) -> np.ndarray:
    """Takes steps of Levenberg and Marquardt's least squares, for all channels at once, within the bounds."""
    count = parameters.shape[1] // 2
    shares = np.exp2(-np.array(gate_shares(count), np.float32))
    root = np.sqrt(task.density)
    factor = INT8_VALUES * np.float32(2.0 ** (task.positions[1] - task.positions[0] - GATE_POSITION))

    def run(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the weighted residuals, and their derivatives by each ramp's bias."""
        single = parameters.astype(np.float32)[:, :, None]
        lines = single[:, :count] * INT8_VALUES + single[:, count:]
        ramps = np.clip(lines, 0, 127)
        products = (shares @ ramps) * factor
        results = np.clip(products, -128, 127)
        slopes = (ramps == lines) * (root * factor * (results == products))[:, None] * shares[:, None]
        return (results - task.wanted) * root, slopes

    residuals, slopes = run(parameters)
    damping = np.full((len(parameters), 1), 0.02)
    for _ in range(iterations):
        jacobian = np.hstack([slopes * INT8_VALUES, slopes]) * (low < high)[:, :, None]
        normal = (jacobian @ jacobian.mT).astype(np.float64)
        diagonal = np.einsum("cii->ci", normal)
        diagonal += damping * diagonal + 1e-12
        trial = np.clip(parameters - np.linalg.solve(normal, jacobian @ residuals[:, :, None])[:, :, 0], low, high)
        new_residuals, new_slopes = run(trial)
        better = np.square(new_residuals).sum(1) < np.square(residuals).sum(1)
        parameters[better], residuals[better], slopes[better] = trial[better], new_residuals[better], new_slopes[better]
        damping *= np.where(better, 0.3, 8)[:, None]
    return parameters


def _mixed(task: _Task) -> Iterator[Circuit]:
    """The ramps lie end to end, alike in all channels. Each channel has its own weights for them."""
    density, channels = task.density.astype(np.float64), len(task.density)
    for knots in _best_knots((density * task.wanted).sum(0) / density.sum(0), density.sum(0)):
        rises = np.minimum(255 / np.diff(knots), 127)
        shapes = [_ramp(rise, centre) for rise, centre in zip(rises, (knots[1:] + knots[:-1]) / 2, strict=True)]
        basis = np.array([values for _, values in shapes] + [np.ones(256)])
        moments = (density @ (basis[:, None] * basis).reshape(-1, 256).T).reshape(channels, len(basis), len(basis))
        np.einsum("cii->ci", moments)[:] *= 1 + 1e-7
        np.einsum("cii->ci", moments)[:] += 1e-7
        solution = np.linalg.solve(moments, ((density * task.wanted) @ basis.T)[:, :, None])[:, :, 0]
        plain = _affine(solution[:, :-1].T, solution[:, -1])
        # The weights and the bias are rounded in turn, so that the later ones make up for the earlier.
        units = np.array([2.0**-plain.cut] * len(shapes) + [2.0 ** (plain.bias_shift - plain.cut)])
        rounded = nearest_plane((solution / units)[:, :, None], moments * units * units[:, None])[:, :, 0].astype(int)
        mix = IntegerAffine(rounded[:, :-1].T.tolist(), rounded[:, -1].tolist(), plain.cut, plain.bias_shift)
        ramps = (IntegerAffine([r.weights[0] * channels], r.bias * channels, r.cut, r.bias_shift) for r, _ in shapes)
        yield Circuit(tuple(ramps), mix)


def _ramp(rise: float, centre: float) -> tuple[IntegerAffine, np.ndarray]:
    """Returns a signed ramp of one channel, and what it makes of each input."""
    cut = int(np.clip(finest_position_of(np.array([rise])), 0, MAX_CUT))
    rise = round(rise * 2**cut) / 2**cut
    ramp = _affine(np.array([[rise]]), np.array([-rise * centre]), cut)
    sums = ramp.weights[0][0] * INT8_VALUES + ramp.bias[0] * 2.0**ramp.bias_shift
    return ramp, np.clip(np.floor(sums / 2**cut + 0.5), -128, 127)


def _best_knots(curve: np.ndarray, density: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the inputs at which to bend a line that is flat at both ends, for ever more pieces.

    Dynamic programming gives each piece its own best line. Those nearly meet, and the mix is fitted anew anyway.
    """
    x = INT8_VALUES.astype(np.float64)
    terms = density * np.array([np.ones(256), x, curve, x * x, x * curve, curve * curve])
    totals = np.pad(terms.cumsum(1), ((0, 0), (1, 0)))
    # Entry (i, j) is about the inputs i to j, both included.
    mass, sx, sy, sxx, sxy, syy = totals[:, None, 1:] - totals[:, :-1, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        flat = syy - sy * sy / mass
        sloped = flat - np.square(sxy - sx * sy / mass) / (sxx - sx * sx / mass)
    sloped[np.tril_indices(256)] = math.inf
    errors, choices = flat[0], []
    for count in range(1, _MIXED_RAMPS[-1] + 1):
        extended = errors[:, None] + sloped
        choices.append(extended.argmin(0))
        errors = extended.min(0)
        if count in _MIXED_RAMPS:
            knots = [(errors + flat[:, -1]).argmin()]
            for choice in reversed(choices):
                knots.append(choice[knots[-1]])
            yield x[knots[::-1]]


def _affine(weights: np.ndarray, bias: np.ndarray, cut: int | None = None) -> IntegerAffine:
    """Rounds real weights (tap, channel) and a bias, in steps of the output, as finely as the shifters allow."""
    cut = int(np.clip(finest_position_of(weights), 0, MAX_CUT)) if cut is None else cut
    bias_shift = int(np.clip(cut - finest_position_of(bias), -1, MAX_BIAS_SHIFT))
    integers = nearest(weights * 2.0**cut).astype(int).tolist()
    return IntegerAffine(integers, nearest(bias * 2.0 ** (cut - bias_shift)).astype(int).tolist(), cut, bias_shift)
