"""A circuit is the DPU's stand-in for a pointwise function: a few ordinary operators, fitted by the quantizer.

Circuits are made of ramps. A ramp is a 1x1 depthwise convolution whose result int8 clips at both ends, for free.

- A gated circuit multiplies the input by a sum of ramps that rises from 0 to 1. It suits SiLU, GELU and their like.
- A mixed circuit adds up its ramps with a weight for each, which can follow any function.

The quantized model keeps one Pointwise node, with the circuit on its output. It is expanded only in a DpuGraph.
"""

import json
from dataclasses import dataclass

import msgspec
import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.dpu_graph import Step, Tensor

# At this position, int8 saturates just below 1.
GATE_POSITION = 7
_KEY = "vaikit.circuit"


@dataclass(frozen=True)
class IntegerAffine:
    """Each channel becomes round((the sum over taps of weight * input + bias * 2**bias_shift) / 2**cut)."""

    weights: list[list[int]]
    """Each tap has a weight for each channel."""
    bias: list[int]
    cut: int
    bias_shift: int

    def step(self, name: str, image: Tensor, output: Tensor, activation: ops.Activation = "none") -> Step:
        taps, bias = np.array(self.weights, np.int8)[None, None], np.array(self.bias, np.int8)
        sums = output.position + self.cut
        constants = (
            Tensor(f"{name}/weights", taps.shape, sums - image.position, taps),
            Tensor(f"{name}/bias", bias.shape, sums - self.bias_shift, bias),
        )
        op = ops.DepthwiseConv(strides=(1, len(self.weights)), activation=activation)
        return Step(name, op, (image, *constants), output)


def gate_shares(count: int) -> list[int]:
    """Returns, for each ramp of a gate, the exponent e such that it supplies 2**-e of the gate: ..., 1/4, 1/2."""
    return [count - max(index, 1) for index in range(count)]


@dataclass(frozen=True)
class Circuit:
    ramps: tuple[IntegerAffine, ...]
    mix: IntegerAffine | None = None
    """It has a tap for each ramp. Without it, the circuit is gated."""

    def expand(self, whole: Step) -> list[Step]:
        """Returns the steps that stand for a Pointwise step. The last has its name and its output."""
        (image,), steps = whole.inputs, []

        def add(part: str, op: ops.DpuOp, inputs: list[Tensor], position: int) -> Tensor:
            shape = op.output_shape([tensor.shape for tensor in inputs])
            output = Tensor(f"{whole.output.name}/{part}", shape, position)
            steps.append(Step(f"{whole.name}/{part}", op, tuple(inputs), output))
            return output

        def ramp(index: int, position: int, activation: ops.Activation) -> Tensor:
            output = Tensor(f"{whole.output.name}/ramp{index}", image.shape, position)
            steps.append(self.ramps[index].step(f"{whole.name}/ramp{index}", image, output, activation))
            return output

        if self.mix is None:
            first, *others = (GATE_POSITION + share for share in gate_shares(len(self.ramps)))
            gate = ramp(0, first, "relu")
            for index, position in enumerate(others, 1):
                gate = add(f"gate{index}", ops.Add(), [gate, ramp(index, position, "relu")], position - 1)
            steps.append(Step(whole.name, ops.Mul(), (image, gate), whole.output))
        else:
            row, *rest = (ramp(index, GATE_POSITION, "none") for index in range(len(self.ramps)))
            if rest:
                # A pixel's ramps become neighbouring columns, so that one depthwise window sums them with one rounding.
                _, rows, columns, channels = image.shape
                joined = add("ramps", ops.Concat(), [row, *rest], GATE_POSITION)
                row = add("taps", ops.Reshape((rows, columns * len(self.ramps), channels)), [joined], GATE_POSITION)
            steps.append(self.mix.step(whole.name, row, whole.output))
        return steps


def set_circuit(output: ir.Value, circuit: Circuit) -> None:
    output.metadata_props[_KEY] = json.dumps(circuit, default=vars, separators=(",", ":"))


def has_circuit(output: ir.Value) -> bool:
    return _KEY in output.metadata_props


def circuit_of(output: ir.Value) -> Circuit:
    return msgspec.json.decode(output.metadata_props[_KEY], type=Circuit)
