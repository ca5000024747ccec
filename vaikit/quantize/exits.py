"""The quantizer judges its own choices by the error in the exits: the tensors that leave the DPU."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from vaikit.quantize.comparison import Noise
from vaikit.quantize.network import DpuNetwork
from vaikit.quantize.saturation import felt
from vaikit.reference.executors import Feeds, FloatExecutor

Exits = Mapping[ir.Value, np.ndarray]


def float_exits(
    network: DpuNetwork, executor: FloatExecutor, feeds: Feeds, steps: Mapping[ir.Value, np.ndarray] | None = None
) -> Exits:
    """Runs the float model on one sample. Tensors in `steps` are rounded to int8, with a step for each channel."""
    values, exits = executor.start([feeds]), dict[ir.Value, np.ndarray]()
    for made in executor.steps(values, 1):
        for value in made:
            if steps and value in steps:
                values[value] = np.rint(np.asarray(values[value]) / steps[value]).clip(-128, 127) * steps[value]
            if value in network.exits:
                exits[value] = values[value][0]
        if len(exits) == len(network.exits):
            break
    return exits


def exit_noise(value: ir.Value, exact: Sequence[Exits], found: Iterable[np.ndarray]) -> Noise:
    """Compares one exit over some samples, as the rest of the model feels it."""
    noise = Noise()
    for exits, array in zip(exact, found, strict=True):
        noise.add(felt(value, exits[value]), felt(value, array))
    return noise
