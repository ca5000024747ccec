"""Each rounding's harm is measured by running the float model with that rounding alone.

The errors of different roundings are independent, so their harms add up to the whole model's.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir.metadata import extra_bits_of, position_of, real_constant
from vaikit.ir.nodes import known_shape
from vaikit.precision.widening import sole_entry
from vaikit.quantize.comparison import Noise
from vaikit.quantize.network import DpuLayer, DpuNetwork, finest_position_of, scales_of
from vaikit.quantize.rounding import nearest
from vaikit.records import Progress
from vaikit.reference import FloatExecutor, kernels
from vaikit.reference.executors import Feeds
from vaikit.reference.stages import Stack, as_batch, stack
from vaikit.runtime import quantize

# This is about half a minute of one core.
_PROBING_MACS = 6e11
# Further samples only steady the result, so they get this share of that time.
_REPEATING_SHARE = 0.1
_MOST_SAMPLES = 4
# Fitted weights leave about this share of the noise of weights that are rounded to nearest.
_AFTER_FITTING = 0.6


@dataclass(frozen=True, eq=False)
class Rounding:
    """This is the rounding of these layers' weights, which read one value, or else that of these values."""

    values: tuple[ir.Value, ...]
    layers: tuple[DpuLayer, ...] = ()


class Grids:
    """The grids give the step of each rounding, from a quantized twin of the model, or else from known positions."""

    def __init__(self, positions: Mapping[ir.Value, int], twin: ir.Model | None = None) -> None:
        network = None if twin is None else DpuNetwork(twin.graph)
        self._twins = {value.name: value for value in network.values} if network else {}
        self._makers, self._positions = network.maker if network else {}, positions

    def position(self, value: ir.Value) -> int | None:
        twin = self._twins.get(value.name)
        return self._positions.get(value) if twin is None else position_of(twin)

    def scales(self, value: ir.Value) -> np.ndarray:
        return scales_of(self._twins.get(value.name, value))

    def rounded(self, value: ir.Value, array: np.ndarray) -> np.ndarray:
        position, scales = self.position(value), self.scales(value)
        assert position is not None
        return quantize(array * scales, position) * (np.float32(2.0**-position) / scales)

    def weight_errors(self, layer: DpuLayer) -> np.ndarray:
        weights = real_constant(layer.inputs[1])
        twin = self._makers.get(self._twins.get(layer.output.name, layer.output))
        by_output = (-1,) if layer.op.is_depthwise else (-1, 1, 1, 1)
        if twin is None:
            steps = np.float32(2.0 ** -finest_position_of(weights))
        else:
            positions = np.add(position_of(twin.inputs[1]) or 0, extra_bits_of(twin.inputs[1]) or 0)
            steps = (np.exp2(-positions) / scales_of(twin.output)).reshape(by_output) * scales_of(twin.inputs[0])
        return ((nearest(weights / steps) * steps - weights) * _AFTER_FITTING**0.5).astype(np.float32)


def roundings_of(network: DpuNetwork, grids: Grids) -> list[Rounding]:
    """Convolutions that read one value, such as those for queries, keys and values, are taken together."""
    siblings: dict[ir.Value, list[DpuLayer]] = {}
    found = [Rounding((value,)) for value in network.entries]
    for layer in network.layers:
        if layer.is_convolution:
            siblings.setdefault(layer.inputs[0], []).append(layer)
        elif not layer.op.selects:
            found.append(Rounding((layer.output,)))
    for layers in siblings.values():
        found.append(Rounding(tuple(layer.output for layer in layers)))
        if inexact := tuple(layer for layer in layers if not layer.has_exact_weights):
            found.append(Rounding(tuple(layer.output for layer in inexact), inexact))
    return [each for each in found if all(grids.position(value) is not None for value in each.values)]


def measure_harms(
    model: ir.Model, roundings: Sequence[Rounding], grids: Grids, samples: Sequence[Feeds], progress: Progress
) -> dict[Rounding, float]:
    """Returns each rounding's error over the signal, as a mean over the model's real-valued outputs."""
    executor, network = FloatExecutor(model), DpuNetwork(model.graph)
    probes = _probes(roundings, network)
    # A run starts at its rounding, so on average it covers half of the model.
    runs = _PROBING_MACS / max(network.macs / 2, 1)
    count = int(np.clip(_REPEATING_SHARE * runs / max(len(probes), 1), 1, _MOST_SAMPLES))
    chosen, affordable = samples[:: math.ceil(len(samples) / count)], _affordable(probes, runs)
    errors: dict[Rounding, list[float]] = {}
    for done, found in enumerate(each for feeds in chosen for each in _run(executor, affordable, grids, feeds)):
        for rounding, ratio in found.items():
            errors.setdefault(rounding, []).append(ratio)
        progress("Measuring each layer's harm", done + 1, len(affordable) * len(chosen))
    harms, latest = {}, dict[tuple[object, ...], float]()
    for probe in probes:  # One that was passed over is taken to be like the last of its kind.
        for role, each in enumerate(probe.roundings):
            if each is not None:
                kind = (role, *probe.kind)
                harms[each] = latest[kind] = float(np.mean(errors.get(each) or latest.get(kind, 0)))
    return harms


@dataclass(frozen=True, eq=False)
class _Probe:
    """One run tries the roundings of some layers' result, weights and input, and shares the harm by their sizes."""

    result: Rounding
    weights: Rounding | None = None
    entry: Rounding | None = None
    layers: tuple[DpuLayer, ...] = ()

    @property
    def roundings(self) -> tuple[Rounding | None, ...]:
        return self.result, self.weights, self.entry

    @property
    def kind(self) -> tuple[object, ...]:
        inputs = (known_shape(layer.inputs[0]) for layer in self.layers)
        return *inputs, *(known_shape(value) for value in self.result.values)


def _probes(roundings: Sequence[Rounding], network: DpuNetwork) -> list[_Probe]:
    weights = {value: each for each in roundings if each.layers for value in each.values}
    plain = {each.values[0]: each for each in roundings if not each.layers}
    probes, entries = [], set()
    for result in plain.values():
        layers = tuple(layer for value in result.values if (layer := network.maker.get(value)) and layer.is_convolution)
        entry = plain.get(source) if layers and (source := sole_entry([each.node for each in layers])) else None
        own = next((weights[value] for value in result.values if value in weights), None)
        probes.append(_Probe(result, own, entry, layers))
        entries.add(entry)
    return [probe for probe in probes if probe.result not in entries]


def _affordable(probes: Sequence[_Probe], runs: float) -> list[_Probe]:
    """Of many alike, the first two are the most apt to differ. The others are thinned out evenly."""
    stride, alike = math.ceil(len(probes) / runs), dict[tuple[object, ...], list[_Probe]]()
    for each in probes:
        alike.setdefault(each.kind, []).append(each)
    return [each for group in alike.values() for each in (*group[:2], *group[2::stride])]


def _run(
    executor: FloatExecutor, probes: Sequence[_Probe], grids: Grids, feeds: Feeds
) -> Iterator[dict[Rounding, float]]:
    exact, values = executor.run(feeds), executor.start([feeds])
    stage_of = {value: index for index, stage in enumerate(executor.stages, 1) for value in stage.outputs}
    starting: dict[int, list[_Probe]] = {}
    for probe in probes:
        starting.setdefault(min(stage_of.get(value, 0) for value in probe.result.values), []).append(probe)
    for done, _ in enumerate(executor.steps(values, 1)):
        for probe in starting.get(done, ()):
            changed, sizes = dict(values), np.zeros(3)
            for stage, _ in enumerate(executor.steps(changed, 1, first=done), done):
                for value in (value for value in probe.result.values if stage_of.get(value, 0) == stage):
                    errors = _errors(probe, value, changed, grids)
                    changed[value] = stack([changed[value][0] + sum(errors)])
                    sizes += [np.square(error * grids.scales(value)).sum() for error in errors]
            found = executor.results(changed, 1)
            ratios = [
                _ratio(array, np.asarray(found[name][0])) for name, array in exact.items() if array.dtype.kind == "f"
            ]
            shares = np.mean(ratios or [0]) * sizes / (sizes.sum() or 1)
            yield {each: float(share) for each, share in zip(probe.roundings, shares, strict=True) if each}


def _errors(probe: _Probe, value: ir.Value, values: Mapping[ir.Value, Stack], grids: Grids) -> list[np.ndarray]:
    """Returns what each of the probe's roundings adds to one of its results."""
    exact = values[value][0]
    errors = [grids.rounded(value, exact) - exact, np.zeros(1, np.float32), np.zeros(1, np.float32)]
    for layer in (layer for layer in probe.layers if layer.output is value):
        image, (weights, bias) = as_batch(values[layer.inputs[0]]), map(real_constant, layer.inputs[1:])
        if probe.weights and value in probe.weights.values:
            errors[1] = kernels.compute_float(layer.op, [image, weights + grids.weight_errors(layer), bias]) - exact
        if probe.entry:
            rounded = grids.rounded(probe.entry.values[0], image.reshape(known_shape(probe.entry.values[0])))
            errors[2] = kernels.compute_float(layer.op, [rounded.reshape(image.shape), weights, bias]) - exact
    return errors


def _ratio(exact: np.ndarray, found: np.ndarray) -> float:
    noise = Noise()
    noise.add(exact, found)
    return noise.ratio
