"""Gives the instruction fields that turn tensors' positions into shifts, once the shift limits are known to hold."""

import numpy as np

from vaikit.arch import Target
from vaikit.errors import MachineCodeError
from vaikit.ir import ops
from vaikit.ir.dpu_graph import Step, Tensor
from vaikit.isa import Activation, AluMode


def convolution(step: Step, target: Target) -> tuple[dict[str, int], np.ndarray | None]:
    """Returns the fields, and what each output channel adds to the two shifts where the channels differ."""
    image, weights, bias = step.inputs
    extra = np.zeros((bias.shape[0], 2), np.int64)
    extra += np.reshape(weights.extra_bits or 0, (-1, 1))
    extra[:, 1] -= bias.extra_bits or 0
    sums = image.position + weights.position
    fields = {
        "act_type": _activation(step, target.conv_leaky_relu and not step.op.is_depthwise),
        "shift_cut": sums - step.output.position + int(extra[0, 0]),
        "shift_bias": sums - bias.position + 1 + int(extra[0, 1]),
    }
    fields |= {"exec_mode": AluMode.DEPTHWISE} if step.op.is_depthwise else {}
    return fields, extra - extra[0] if (extra != extra[0]).any() else None


def pool(op: ops.Pool, exponent: int) -> dict[str, int]:
    """Returns the fields of a pool whose result is scaled by 2**exponent."""
    if not isinstance(op, ops.AveragePool):
        return {"exec_mode": AluMode.MAX_POOL, "shift_cut": _signed(exponent, 8)}
    multiplier, shift = op.factor
    return {"exec_mode": AluMode.AVERAGE_POOL, "multi_factor": multiplier, "shift_cut": _signed(exponent - shift, 8)}


def product_cut(step: Step) -> int:
    """Returns how far right the product of a step's two inputs is shifted."""
    return sum(tensor.position for tensor in step.inputs) - step.output.position


def hard_sigmoid(step: Step) -> dict[str, int]:
    cut = ops.HARD_SIGMOID_SHIFT + step.inputs[0].position - step.output.position
    return {"exec_mode": AluMode.HARD_SIGMOID, "shift_bias": step.inputs[0].position, "shift_cut": cut}


def elementwise(step: Step, operands: tuple[Tensor, ...]) -> tuple[dict[str, int], tuple[int, ...]]:
    """Returns the fields of a product, a sum or a copy, and each operand's read shift."""
    positions = [tensor.position for tensor in operands]
    is_product = isinstance(step.op, ops.Mul)
    common = sum(positions) if is_product else min(positions)
    reads = tuple(0 if is_product else position - common for position in positions)
    fields = {
        "elew_type": int(is_product),
        "act_type": _activation(step, has_leaky_relu=False),
        "shift_write": _signed(step.output.position - common, 16),
    }
    return fields, reads


def _signed(exponent: int, sign: int) -> int:
    return exponent if exponent >= 0 else sign - exponent


def _activation(step: Step, has_leaky_relu: bool) -> Activation:
    name = step.op.fused_activation
    if name == "leaky_relu" and not has_leaky_relu:
        raise MachineCodeError(
            f"{step.name!r} has a leaky ReLU, which this DPU cannot apply there. Compile from the float model."
        )
    # From position 5 up, int8 saturates below 6.
    saturates = name == "relu6" and step.output.position > ops.RELU6_POSITION
    return Activation.RELU if saturates else Activation[name.upper()]
