"""Finds the early tensors whose rounding does far more harm than noise would, so that they get a narrower range.

Ranges are chosen on the assumption that rounding errors are independent. In a picture's flat areas they are not: a
whole area errs alike, and the next layers add that up. The first layers of trained networks also have long tails, from
sharp edges, which cost little to clip. Both depend on the rest of the network, so they are measured on a few samples.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.matching import only_reader
from vaikit.ir.metadata import position_of
from vaikit.ir.nodes import known_shape
from vaikit.quantize.exits import exit_noise, float_exits
from vaikit.quantize.network import DpuLayer, DpuNetwork
from vaikit.quantize.profile import reach_of
from vaikit.quantize.statistics import Calibration
from vaikit.reference.executors import Feeds, FloatExecutor

# Each trial runs as many samples as make about this much work, and at least three unless they would exceed the most.
_TRIAL_MACS, _MOST_TRIAL_MACS = 2e9, 1.3e10
_USUAL_SAMPLES, _MOST_SAMPLES = 3, 32
_SUSPECTS = 4
# A smaller tensor has too few values in its tail for a few samples to show what clipping costs.
_FEWEST_PIXELS = 48 * 48
_COHERENCES = (16, 256, 4096)
# A range is narrowed if that removes this share of all the harm from rounding, and this share of the tensor's own.
_LEAST_SHARE, _LEAST_OWN_SHARE = 0.05, 0.3


def measure_coherence(
    network: DpuNetwork, executor: FloatExecutor, calibration: Calibration, samples: Sequence[Feeds]
) -> dict[ir.Value, float]:
    """Returns, for some tensors, the weight that their rounding error deserves against their clipping error."""
    suspects = [tensors for layer in network.layers if (tensors := _suspect(layer, network))][:_SUSPECTS]
    if not suspects:
        return {}
    fewest = np.clip(_MOST_TRIAL_MACS / network.macs, 1, _USUAL_SAMPLES)
    few = samples[: int(np.clip(_TRIAL_MACS / network.macs, fewest, _MOST_SAMPLES))]
    exact = [float_exits(network, executor, feeds) for feeds in few]

    def harm(coherences: Mapping[ir.Value, float]) -> float:
        """Returns the relative error at the exits from rounding these tensors alone, with ideal channel scales."""
        steps = {
            value: (reach_of(value, network.maker[value], calibration, coherence) / 127).astype(np.float32)
            for value, coherence in coherences.items()
        }
        found = [float_exits(network, executor, feeds, steps) for feeds in few]
        return sum(exit_noise(value, exact, (exits[value] for exits in found)).ratio for value in exact[0])

    worthwhile = _LEAST_SHARE * harm({layer.output: 1 for layer in network.layers if not layer.op.selects})
    chosen: dict[ir.Value, float] = {}
    for tensors in suspects:
        least = harm(dict.fromkeys(tensors, 1))
        for coherence in _COHERENCES:
            goal = least - max(worthwhile, _LEAST_OWN_SHARE * least)
            if goal <= 0 or not (least := harm(dict.fromkeys(tensors, coherence))) < goal:
                break
            chosen |= dict.fromkeys(tensors, coherence)
    return chosen


def _suspect(layer: DpuLayer, network: DpuNetwork) -> list[ir.Value]:
    """Returns a large convolution's output, with that of the function after it, since the two share their scales."""
    if not layer.is_convolution or math.prod(known_shape(layer.output)[1:3]) < _FEWEST_PIXELS:
        return []
    reader = only_reader(layer.output)
    after = network.maker.get(reader.outputs[0]) if reader else None
    tensors = [layer.output, after.output] if after and isinstance(after.op, ops.Pointwise) else [layer.output]
    return [] if any(value in network.exits or position_of(value) is not None for value in tensors) else tensors
