"""The steps of quantization, in order."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from vaikit.data.samples import Samples
from vaikit.data.synthetic import synthetic_samples
from vaikit.errors import DataError
from vaikit.ir.memory import release_garbage
from vaikit.ir.steps import widen_weights
from vaikit.quantize.coherence import measure_coherence
from vaikit.quantize.comparison import LayerComparison
from vaikit.quantize.effort import EFFORTS, Effort
from vaikit.quantize.equalize import SATURATING_POSITION, equalize
from vaikit.quantize.exits import exit_noise, float_exits
from vaikit.quantize.fitting import FittingPlan, fit_constants, round_plainly
from vaikit.quantize.loops import IterationDraw
from vaikit.quantize.network import DpuNetwork, Snapshot, give_constants_one_reader
from vaikit.quantize.positions import Ties, best_positions, given_positions, settle_positions, weight_positions
from vaikit.quantize.profile import profile_network
from vaikit.quantize.runs import (
    Ranges,
    Reservoir,
    Stream,
    calibrated_ranges,
    chunks,
    largest_tensor,
    set_calibrated_ranges,
    widen_ranges,
)
from vaikit.quantize.statistics import Calibration
from vaikit.quantize.widths import worth_widening
from vaikit.records import Accuracy, Note, Progress, no_progress
from vaikit.reference import FloatExecutor, QuantizedExecutor
from vaikit.reference.executors import Feeds

# Samples of a small model cost next to nothing, and its Dense layers get only one row from each.
_FREE_VALUES, _MOST_FREE_SAMPLES = 1 << 20, 2048
_FEW_SAMPLES = 8
_SUSPECTS_OF_A_COLLAPSE = 12
_DEEPEST_GLOBAL_FIT = 32

Judge = Callable[[Samples, Accuracy, Sequence[Feeds], int], tuple[Accuracy, list[Note]]]
"""A judge measures the outputs, and warns of a collapse. It is told how many of the held calls were not fitted to."""

SYNTHETIC_WARNING = Note(
    "Calibrated on SYNTHETIC data, so the accuracy is not to be trusted. Give real inputs with --calib.", "warning"
)


def quantize(
    model: ir.Model,
    samples: Samples,
    *,
    effort: Effort = EFFORTS["default"],
    progress: Progress = no_progress,
    judge: Judge | None = None,
) -> tuple[Accuracy, list[Note]]:
    """Quantizes what a partitioned model has on the DPU, in place, and measures the error."""
    give_constants_one_reader(model, model.graph)
    network = DpuNetwork(model.graph)
    ties = Ties(network)
    given = given_positions(network, ties)
    draw = IterationDraw(model.graph)
    needs_data = effort.is_prescaled or bool(draw.bodies) or any(value not in given for value in ties.leaders)
    if not (network.layers or draw.bodies) or (samples.synthetic and not needs_data):
        intervals = settle_positions(network, ties, given)
        for layer in network.layers:
            round_plainly(layer, intervals)
        return Accuracy(0, False, {}, input_ranges=calibrated_ranges(model)), []

    has_float_weights = any(layer.is_convolution and not layer.has_exact_weights for layer in network.layers)
    original = model.clone()
    executor = FloatExecutor(model, watch=draw.watch)
    try:
        calibration, held, ranges = _calibrate(network, executor, samples, draw, effort, progress)
    except DataError:
        if not samples.synthetic:
            raise
        samples = synthetic_samples(samples.interface, positive=True)
        calibration, held, ranges = _calibrate(network, executor, samples, draw, effort, progress)
    notes = [*samples.notes, *_data_notes(network, samples, calibration, ranges, needs_data)]

    iterations = draw.finish()
    if network.layers:
        # Made-up data cannot tell one attempt from another, and given positions leave them nothing to differ in.
        one_attempt = dataclasses.replace(effort, weight_noises=effort.weight_noises[:1], global_macs=0)
        fitting = one_attempt if samples.synthetic or not needs_data else effort
        _fit(network, executor, calibration, held, fitting, progress)
    del executor  # Each executor holds copies of the weights.
    for body in list(iterations):
        release_garbage(model)
        quantize_body(model, body, iterations.pop(body), effort)
    release_garbage(model)

    if samples.synthetic:
        ranges = {}
    elif needs_data or has_float_weights:
        set_calibrated_ranges(model, ranges)
    comparison = _compare(original, model, held, _judges(held) or len(held), progress)
    accuracy = Accuracy(
        calibration.samples, samples.synthetic, comparison.outputs.sqnr_db, comparison.ranking(), ranges
    )
    del comparison
    release_garbage(model)
    if judge:
        accuracy, verdict = judge(samples, accuracy, held, _judges(held) or len(held))
        notes += verdict
    return accuracy, notes


def quantize_body(model: ir.Model, body: ir.Graph, iterations: Sequence[Feeds], effort: Effort) -> None:
    """Quantizes what a loop's body has on the DPU. Each iteration feeds its inputs and captured values, by name."""
    give_constants_one_reader(model, body)
    network, executor = DpuNetwork(body), FloatExecutor(model, body=body)
    calibration, reservoir = Calibration(network), Reservoir(_held_samples(network, body, effort))
    for chunk in chunks(executor, iterations):
        executor.run_many(chunk, calibration.observe)
    calibration.samples = len(iterations)
    for feeds in iterations:
        reservoir.offer(feeds)
    _fit(network, executor, calibration, reservoir.shuffled(), effort, no_progress)


def _judges(held: Sequence[Feeds]) -> int:
    """Returns how many of the first samples are kept out of the fitting, to judge it by."""
    return 0 if len(held) < _FEW_SAMPLES // 2 else max(1, len(held) // _FEW_SAMPLES)


def _fit(
    network: DpuNetwork,
    executor: FloatExecutor,
    calibration: Calibration,
    held: Sequence[Feeds],
    effort: Effort,
    progress: Progress,
) -> None:
    """Equalizes, chooses positions and rounds the weights, once for each of the effort's attempts. The best is kept.

    A shallow network's weights are rounded twice in each attempt: by a local fit, and by a global one.
    """
    calibration.ignore_flat_tails(network)
    apart = _judges(held)
    exact = [float_exits(network, executor, feeds) for feeds in held[: apart or None]]
    # Only samples that were not fitted to can show that a global fit is the better one.
    may_be_global = apart > 0 and _suits_a_global_fit(network, effort)
    if not effort.is_prescaled:
        calibration.coherence = measure_coherence(network, executor, calibration, held[apart:])
    ties, profile, unquantized = Ties(network), profile_network(network, calibration), Snapshot(network)
    given = given_positions(network, ties)
    group = effort.target.channel_parallel if effort.target else None
    best_sqnr, best = -math.inf, unquantized
    for weight_noise in effort.weight_noises:
        unquantized.restore()
        clipped = () if weight_noise is None else equalize(network, calibration, profile, weight_noise)
        wanted = best_positions(
            network, ties, given | dict.fromkeys(clipped, SATURATING_POSITION), calibration, profile
        )
        by_channel = {
            layer.inputs[1]: weight_positions(layer, profile, group)
            for layer in network.layers
            if layer.is_convolution and not layer.has_exact_weights
        }
        # The layers that the CPU scales for have had their widths planned together with those scales.
        if effort.target and not effort.is_prescaled:
            positions = {value: wanted[ties.leader(value)] for value in network.values}
            for layer in worth_widening(network, profile, positions, by_channel, effort.target):
                widen_weights(layer.node)
                by_channel[layer.inputs[1]] = weight_positions(layer, profile, group)
        wanted |= {weights: int(own.min()) for weights, own in by_channel.items()}
        intervals, unfitted = settle_positions(network, ties, wanted), Snapshot(network)
        for is_global in (False, True) if may_be_global else (False,):
            unfitted.restore()
            plan = FittingPlan(intervals, by_channel, group, profile, is_global)
            found = fit_constants(network, executor, held, apart, plan, effort, progress)
            sqnr = float(np.mean([exit_noise(value, exact, stack).sqnr_db for value, stack in found.items()]))
            if sqnr > best_sqnr or best is unquantized:
                best_sqnr, best = sqnr, Snapshot(network)
        if best_sqnr >= effort.enough_db:
            break
    best.restore()


def _suits_a_global_fit(network: DpuNetwork, effort: Effort) -> bool:
    depth = sum(layer.is_convolution for layer in network.layers)
    return 1 < depth <= _DEEPEST_GLOBAL_FIT and network.macs <= effort.global_macs and not effort.is_prescaled


def _held_samples(network: DpuNetwork, graph: ir.Graph, effort: Effort) -> int:
    size = largest_tensor(graph)
    most = max(effort.samples, min(_FREE_VALUES // size, _MOST_FREE_SAMPLES))
    return int(np.clip(min(effort.macs / max(network.macs, 1), effort.held_values / size), 4, most))


def _calibrate(
    network: DpuNetwork,
    executor: FloatExecutor,
    samples: Samples,
    draw: IterationDraw,
    effort: Effort,
    progress: Progress,
) -> tuple[Calibration, list[Feeds], Ranges]:
    """Makes one pass over all the data, and also draws the samples and iterations to fit the weights to."""
    stream, calibration = Stream(executor), Calibration(network)
    reservoir = Reservoir(_held_samples(network, executor.graph, effort))
    ranges: Ranges = {}
    draw.start()
    for chunk in chunks(executor, samples.calls()):
        for call in chunk:
            reservoir.offer(stream.with_state(call.feeds))
            widen_ranges(ranges, call.feeds)
            calibration.samples += len(call.samples)
        stream.run([call.feeds for call in chunk], calibration.observe)
        draw.runs_left -= len(chunk)
        progress("Calibrating", calibration.samples, max(samples.expected, calibration.samples + 1))
    progress("Calibrating", calibration.samples, calibration.samples)
    return calibration, reservoir.shuffled(), ranges


def _compare(
    original: ir.Model, model: ir.Model, samples: list[Feeds], count: int, progress: Progress
) -> LayerComparison:
    progress("Measuring the error", 0, 1)
    comparison = LayerComparison(FloatExecutor(original), QuantizedExecutor(model))
    comparison.measure(samples[:count])
    if comparison.outputs.has_collapsed:
        # After a softmax, one sample near a tie can pass for a collapse.
        comparison.measure(samples[count : 4 * count])
    if comparison.outputs.has_collapsed:
        comparison.measure_harm(samples[:2], _SUSPECTS_OF_A_COLLAPSE)
    progress("Measuring the error", 1, 1)
    return comparison


def _data_notes(
    network: DpuNetwork, samples: Samples, calibration: Calibration, ranges: Ranges, needs_data: bool
) -> list[Note]:
    if samples.synthetic:
        return [SYNTHETIC_WARNING]
    texts = []
    if needs_data and calibration.samples < _FEW_SAMPLES:
        texts.append(f"Only {calibration.samples} calibration samples: other inputs may saturate. Give 32 or more.")
    for name, (low, high) in ranges.items():
        if low == high and len(ranges) == 1:
            texts.append(f"Every calibration value of input {name!r} is {low:g}. Give real, varied data.")
        elif low >= 0 and 100 < high <= 255 and _is_overdriven(network, calibration):
            texts.append(
                f"Input {name!r} has values in {low:g}..{high:g}, which drive the model far past the usual range of "
                "activations. If it was trained on scaled pixels (0..1 or -1..1), scale the calibration data alike."
            )
    return [Note(text, "warning") for text in texts]


def _is_overdriven(network: DpuNetwork, calibration: Calibration) -> bool:
    """Trained activations are of the order of 1."""
    convolutions = [layer for layer in network.layers if layer.is_convolution]
    levels = [float(np.sqrt(calibration.statistics[layer.output].power.mean())) for layer in convolutions]
    if convolutions and convolutions[0].op.fused_activation == "relu6":
        return levels[0] > 3.5
    return bool(levels) and float(np.median(levels)) > 15
