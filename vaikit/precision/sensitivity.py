"""Each rounding's harm is measured by running the float model with that rounding alone.

The errors of different roundings are independent, so their harms add up to the whole model's.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir.nodes import extra_bits_of, known_shape, position_of, real_constant
from vaikit.quantize.comparison import Noise
from vaikit.quantize.network import DpuLayer, DpuNetwork, finest_position_of, scales_of
from vaikit.records import Progress
from vaikit.reference import FloatExecutor, kernels
from vaikit.reference.executors import Feeds
from vaikit.reference.stages import Stack, as_batch, stack
from vaikit.runtime import quantize

# This is about half a minute of one core.
_PROBING_MACS = 1.2e12
_MOST_SAMPLES = 4
# Fitted weights leave about this share of the noise of weights that are rounded to nearest.
_AFTER_FITTING = 0.6


@dataclass(frozen=True, eq=False)
class Rounding:
    """This is the rounding of these layers' weights, which read one value, or else that of these values."""

    values: tuple[ir.Value, ...]
    layers: tuple[DpuLayer, ...] = ()

    @property
    def kind(self) -> tuple[object, ...]:
        return bool(self.layers), *(known_shape(value) for value in self.values)


class Grids:
    """The grids give the step of each rounding, from a quantized twin of the model, or else from known positions."""

    def __init__(self, positions: Mapping[ir.Value, int], twin: ir.Model | None = None) -> None:
        network = None if twin is None else DpuNetwork(twin.graph)
        self._twins = {value.name: value for value in network.values} if network else {}
        self._makers, self._positions = network.maker if network else {}, positions

    def position(self, value: ir.Value) -> int | None:
        twin = self._twins.get(value.name)
        return self._positions.get(value) if twin is None else position_of(twin)

    def rounded(self, value: ir.Value, array: np.ndarray) -> np.ndarray:
        position, scales = self.position(value), scales_of(self._twins.get(value.name, value))
        assert position is not None
        return quantize(array * scales, position) * (np.float32(2.0**-position) / scales)

    def weight_errors(self, layer: DpuLayer) -> np.ndarray:
        weights, twin = (
            real_constant(layer.inputs[1]),
            self._makers.get(self._twins.get(layer.output.name, layer.output)),
        )
        by_output = (-1,) if layer.op.is_depthwise else (-1, 1, 1, 1)
        if twin is None:
            steps = np.float32(2.0 ** -finest_position_of(weights))
        else:
            positions = np.add(position_of(twin.inputs[1]) or 0, extra_bits_of(twin.inputs[1]) or 0)
            steps = (np.exp2(-positions) / scales_of(twin.output)).reshape(by_output) * scales_of(twin.inputs[0])
        return ((np.clip(np.rint(weights / steps), -128, 127) * steps - weights) * _AFTER_FITTING**0.5).astype(
            np.float32
        )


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
    executor = FloatExecutor(model)
    # A run starts at its rounding, so on average it covers half of the model.
    runs = _PROBING_MACS / max(DpuNetwork(model.graph).macs / 2, 1)
    count = int(np.clip(runs / max(len(roundings), 1), 1, _MOST_SAMPLES))
    chosen = samples[:: math.ceil(len(samples) / count)]
    probed = _affordable(roundings, runs)
    errors: dict[Rounding, list[float]] = {each: [] for each in probed}
    for done, (each, ratio) in enumerate(pair for feeds in chosen for pair in _probes(executor, probed, grids, feeds)):
        errors[each].append(ratio)
        progress("Measuring each layer's harm", done + 1, len(probed) * len(chosen))
    harms, latest = {}, dict[tuple[object, ...], float]()
    for each in roundings:  # One that was passed over is taken to be like the last of its kind.
        harms[each] = latest[each.kind] = float(np.mean(errors[each])) if errors.get(each) else latest.get(each.kind, 0)
    return harms


def _affordable(roundings: Sequence[Rounding], runs: float) -> list[Rounding]:
    """Of many alike, the first two are the most apt to differ. The others are thinned out evenly."""
    stride, alike = math.ceil(len(roundings) / runs), dict[tuple[object, ...], list[Rounding]]()
    for each in roundings:
        alike.setdefault(each.kind, []).append(each)
    # An odd stride does not fall into step with kinds that come twice in each block.
    return [each for group in alike.values() for each in (*group[:2], *group[2 :: stride | 1])]


def _probes(
    executor: FloatExecutor, roundings: Sequence[Rounding], grids: Grids, feeds: Feeds
) -> Iterator[tuple[Rounding, float]]:
    exact, values = executor.run(feeds), executor.start([feeds])
    stage_of = {value: index for index, stage in enumerate(executor.stages, 1) for value in stage.outputs}
    starting: dict[int, list[Rounding]] = {}
    for each in roundings:
        starting.setdefault(min(stage_of.get(value, 0) for value in each.values), []).append(each)
    for done, _ in enumerate(executor.steps(values, 1)):
        for each in starting.get(done, ()):
            changed = dict(values)
            for index, made in enumerate(executor.steps(changed, 1, first=done)):
                # The first step yields all values at hand, and each later one what a stage has just made.
                for value in each.values:
                    if value in made and (index or stage_of.get(value, 0) == done):
                        changed[value] = _with_rounding(each, value, changed, grids)
            found = executor.results(changed, 1)
            ratios = [
                _ratio(array, np.asarray(found[name][0])) for name, array in exact.items() if array.dtype.kind == "f"
            ]
            yield each, float(np.mean(ratios or [0]))


def _with_rounding(rounding: Rounding, value: ir.Value, values: Mapping[ir.Value, Stack], grids: Grids) -> Stack:
    if not rounding.layers:
        return stack([grids.rounded(value, values[value][0])])
    layer = rounding.layers[rounding.values.index(value)]
    weights = real_constant(layer.inputs[1]) + grids.weight_errors(layer)
    return stack(
        [kernels.compute_float(layer.op, [as_batch(values[layer.inputs[0]]), weights, real_constant(layer.inputs[2])])]
    )


def _ratio(exact: np.ndarray, found: np.ndarray) -> float:
    noise = Noise()
    noise.add(exact, found if found.shape == exact.shape else np.zeros_like(exact))
    return noise.ratio
