"""Finds where a quantized model differs from its float form, and says what to do about it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.dpu_graph import reals_of_constant
from vaikit.ir.interface import interface_of
from vaikit.ir.metadata import extra_bits_of, layers_of, placed_position, real_constant
from vaikit.ir.names import as_typed
from vaikit.ir.nodes import computed_inputs
from vaikit.ir.steps import LOW_BITS, low_weights_of
from vaikit.quantize.circuits import circuit_error
from vaikit.quantize.network import DpuLayer, DpuNetwork, scales_of
from vaikit.quantize.runs import chunks
from vaikit.quantize.saturation import felt
from vaikit.records import LayerError, Progress, main_layer, no_progress
from vaikit.reference import kernels
from vaikit.reference.executors import Feeds, FloatExecutor, QuantizedExecutor, integers_of
from vaikit.reference.stages import Stack, as_batch
from vaikit.runtime import quantize

# Reported for no error at all, since JSON has no infinity.
LARGEST_DB = 150.0
COLLAPSE_DB = 10.0
# Below this, float32 may have lost the squares.
_UNDERFLOW = 1e-20


@dataclass
class Noise:
    signal: float = 0.0
    error: float = 0.0

    def add(self, exact: np.ndarray, found: np.ndarray) -> None:
        """Adds a tensor's error. Values that the float model itself makes infinite, such as a mask's, are left out."""
        if found.shape != exact.shape:  # A tensor whose length depends on the data counts as lost where that differs.
            found = np.zeros_like(exact)
        with np.errstate(invalid="ignore", over="ignore"):
            difference = found - exact
            signal, error = float(np.vdot(exact, exact).real), float(np.vdot(difference, difference).real)
        if not math.isfinite(signal + error) or signal < _UNDERFLOW:
            finite = np.isfinite(exact)
            exact = exact[finite].astype(np.promote_types(exact.dtype, np.float64))
            difference = np.where(np.isfinite(difference[finite]), difference[finite], exact)
            signal, error = float(np.vdot(exact, exact).real), float(np.vdot(difference, difference).real)
        self.signal += signal
        self.error += error

    @property
    def ratio(self) -> float:
        limit = 10 ** (LARGEST_DB / 10)
        return min(max(self.error / (self.signal or 1e-300), 1 / limit), limit)

    @property
    def sqnr_db(self) -> float:
        return round(-10 * math.log10(self.ratio), 2)


class OutputNoise:
    """Sums the error of each real-valued output. Whole numbers, such as indices, have no SQNR."""

    def __init__(self, model: ir.Model) -> None:
        self._names = [port.name for port in interface_of(model).outputs]
        self.noise: dict[str, Noise] = defaultdict(Noise)

    def add(self, exact: Mapping[str, Stack], found: Mapping[str, Stack]) -> None:
        for name in self._names:
            for first, second in zip(exact[name], found[name], strict=True):
                if first.dtype.kind == "f":
                    self.noise[name].add(first, second)

    @property
    def sqnr_db(self) -> dict[str, float]:
        return {name: noise.sqnr_db for name, noise in self.noise.items()}

    @property
    def has_collapsed(self) -> bool:
        return any(sqnr < COLLAPSE_DB for sqnr in self.sqnr_db.values())


@dataclass
class _Tally:
    total: Noise
    own: Noise
    weights: Noise
    clipping: float = 0.0
    clipped: int = 0
    values: int = 0


class LayerComparison:
    """Compares a float model with the quantized form of the very same graph."""

    def __init__(self, floats: FloatExecutor, quantized: QuantizedExecutor) -> None:
        self._floats, self._quantized = floats, quantized
        self._network = DpuNetwork(quantized.graph)
        passing_on = {layer.output for layer in self._network.layers if layer.op.selects}
        self._rounded = {value.name: value for value in self._network.values if value not in passing_on}
        self._tallies = {name: _Tally(Noise(), Noise(), Noise()) for name in self._rounded}
        self._harm: dict[str | None, float] = {}
        self.outputs = OutputNoise(quantized.model)

    def measure(self, samples: Sequence[Feeds]) -> None:
        for chunk in chunks(self._floats, samples):
            exact, found = self._floats.start(chunk), self._quantized.start(chunk)
            steps = zip(self._floats.steps(exact, len(chunk)), self._quantized.steps(found, len(chunk)), strict=True)
            for made, _ in steps:
                for value in made:
                    if (twin := self._rounded.get(value.name)) is not None:
                        self._tally(value, exact, integers_of(twin, found[twin]))
            self.outputs.add(self._floats.results(exact, len(chunk)), self._quantized.results(found, len(chunk)))

    def _unrounded(self, value: ir.Value, floats: Mapping[ir.Value, Stack]) -> np.ndarray:
        """Computes a value from float inputs with the quantized constants, in its equalized scale."""
        twin, node = self._rounded[value.name], value.producer()
        layer = self._network.maker.get(twin)
        if layer is not None and node is not None and isinstance(layer.op, ops.Pointwise):
            (source,) = computed_inputs(node)
            return as_batch(floats[value]) * scales_of(twin) + circuit_error(layer, as_batch(floats[source]))
        if layer is None or node is None or not (layer.constants or isinstance(layer.op, ops.AveragePool)):
            return as_batch(floats[value]) * scales_of(twin)
        inputs = [
            as_batch(floats[source]) * scales_of(operand) if source and source in floats else real_constant(operand)
            for source, operand in zip(node.inputs, layer.inputs, strict=True)
        ]
        if isinstance(layer.op, ops.AveragePool):
            multiplier, shift = layer.op.factor
            return kernels.pool(layer.op, inputs[0]) * (multiplier / 2**shift)
        if layer.is_convolution and (low := low_weights_of(layer.inputs[1])) is not None:
            position, extra_bits = placed_position(layer.inputs[1]), extra_bits_of(layer.inputs[1])
            inputs[1] = inputs[1] + reals_of_constant(low, position + LOW_BITS, extra_bits)
        result = kernels.compute_float(layer.op, inputs)
        # A scaled ReLU6 is clipped by saturation.
        return np.minimum(result, 6 * scales_of(twin)) if layer.op.fused_activation == "relu6" else result

    def _tally(self, value: ir.Value, floats: Mapping[ir.Value, Stack], integers: np.ndarray) -> None:
        twin, tally = self._rounded[value.name], self._tallies[value.name]
        position, scales = placed_position(twin), scales_of(twin)
        units = np.float32(2.0**-position) / scales
        exact, unrounded = as_batch(floats[value]), self._unrounded(value, floats)
        rounded = quantize(unrounded, position) * units
        unrounded /= scales
        clipped = np.abs(unrounded - rounded) > units
        exact, unrounded, rounded, found = (
            felt(twin, array).reshape(clipped.shape)
            for array in (exact, unrounded, rounded, as_batch(integers) * units)
        )
        tally.total.add(exact, found)
        tally.own.add(exact, rounded)
        tally.weights.add(exact, unrounded)
        lost = unrounded[clipped] - rounded[clipped]
        tally.clipping += float(lost @ lost)
        tally.clipped += lost.size
        tally.values += exact.size

    def measure_harm(self, samples: Sequence[Feeds], most: int, progress: Progress = no_progress) -> None:
        """Runs the float model with one layer quantized at a time, for the `most` layers with the worst own error."""
        suspects = set(sorted(self._tallies, key=lambda name: -self._tallies[name].own.ratio)[:most])
        outputs = {name: OutputNoise(self._floats.model) for name in suspects}
        runs = len(suspects) * len(list(chunks(self._floats, samples)))
        for done, (name, exact, found) in enumerate(self._runs_with_one_rounded(samples, suspects)):
            outputs[name].add(exact, found)
            progress("Ranking layers", done + 1, runs)
        if any(output.noise for output in outputs.values()):
            self._harm = {name: sum(noise.ratio for noise in outputs[name].noise.values()) for name in suspects}

    def _runs_with_one_rounded(
        self, samples: Sequence[Feeds], suspects: set[str | None]
    ) -> Iterator[tuple[str | None, Mapping[str, Stack], Mapping[str, Stack]]]:
        for chunk in chunks(self._floats, samples):
            exact, floats = self._floats.run_many(chunk), self._floats.start(chunk)
            for done, made in enumerate(self._floats.steps(floats, len(chunk))):
                for value in (value for value in made if value.name in suspects):
                    twin = self._rounded[value.name]
                    position = placed_position(twin)
                    rounded = quantize(self._unrounded(value, floats), position) * (2.0**-position / scales_of(twin))
                    changed = {**floats, value: rounded.reshape(np.shape(floats[value]))}
                    for _ in self._floats.steps(changed, len(chunk), first=done):
                        pass
                    yield value.name, exact, self._floats.results(changed, len(chunk))

    def ranking(self) -> tuple[LayerError, ...]:
        """Ranks the layers by measured harm if there is any, and otherwise by each layer's own error."""
        harm = self._harm or {name: tally.own.ratio for name, tally in self._tallies.items()}
        total = sum(harm[name] for name in self._tallies if name in harm)
        errors = []
        for name, tally in self._tallies.items():
            value = self._rounded[name]
            layer = self._network.maker.get(value)
            node = value.producer()
            errors.append(
                LayerError(
                    node=(node.name if node else name) or "",
                    layers=layers_of(node) if node else (name or "",),
                    position=placed_position(value),
                    sqnr_db=tally.total.sqnr_db,
                    own_sqnr_db=tally.own.sqnr_db,
                    clipped_share=tally.clipped / max(tally.values, 1),
                    remedy=_remedy(layer, tally),
                    harm_share=round(harm.get(name, 0) / total, 6),
                )
            )
        return tuple(sorted(errors, key=lambda error: (-error.harm_share, error.own_sqnr_db)))


def _remedy(layer: DpuLayer | None, tally: _Tally) -> str:
    if tally.clipping > tally.own.error / 2:
        return "Its values run past the range of int8. Calibrate on more data, and on data like this."
    if layer is None:
        return "It is rounded to 8 bits as it enters the DPU. Centre and normalize it, or use --cpu on its readers."
    keep_in_float = "keep it in float with " + as_typed(
        "--cpu", main_layer(layer.node.name or "", layers_of(layer.node))
    )
    if tally.weights.error <= tally.own.error / 2:
        return f"Its output loses most in rounding. Bound or normalize it in training, or {keep_in_float}."
    if isinstance(layer.op, ops.Pointwise):
        remedies = f"If you passed --approximate, leave it out. Otherwise pass --exact-activations, or {keep_in_float}."
        return f"Its circuit only approximates it. {remedies}"
    if isinstance(layer.op, ops.AveragePool):
        return f"The DPU only approximates its divisor. Pool over a power of two of pixels, or {keep_in_float}."
    return f"Its weights lose most in rounding. Try --effort high or quantization-aware training, or {keep_in_float}."
