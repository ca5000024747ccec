"""The instruction fields that turn tensors' positions into shifts."""

from vaikit.arch import Target
from vaikit.constraints.hardware import MAX_BIAS_SHIFT, MAX_CONV_CUT, MAX_ELEMENTWISE_SHIFT
from vaikit.errors import MachineCodeError
from vaikit.ir import ops
from vaikit.ir.dpu_graph import Step, Tensor
from vaikit.isa import Activation, AluMode


def convolution(step: Step, op: ops.Convolution, target: Target, *, on_alu: bool) -> dict[str, int]:
    image, weights, bias = (tensor.position for tensor in step.inputs)
    fields = {
        "act_type": _activation(step, op.activation, target.conv_leaky_relu and not on_alu),
        "shift_cut": _within(step, "output", image + weights - step.output.position, 0, MAX_CONV_CUT),
        "shift_bias": _within(step, "bias", image + weights - bias + 1, 0, MAX_BIAS_SHIFT + 1),
    }
    return fields | {"exec_mode": AluMode.DEPTHWISE} if on_alu else fields


def pool(step: Step, op: ops.Pool) -> dict[str, int]:
    exponent = step.output.position - step.inputs[0].position
    if not isinstance(op, ops.AveragePool):
        return max_pool(_within(step, "output", exponent, -55, 7))
    multiplier, shift = op.factor
    cut = _signed(_within(step, "output", exponent - shift, -55, 7), 8)
    return {"exec_mode": AluMode.AVERAGE_POOL, "multi_factor": multiplier, "shift_cut": cut}


def max_pool(exponent: int) -> dict[str, int]:
    return {"exec_mode": AluMode.MAX_POOL, "shift_cut": _signed(exponent, 8)}


def channel_product(step: Step) -> dict[str, int]:
    shift = sum(tensor.position for tensor in step.inputs) - step.output.position
    return {"exec_mode": AluMode.DEPTHWISE_NO_BIAS, "shift_cut": _within(step, "output", shift, 0, MAX_CONV_CUT)}


def hard_sigmoid(step: Step) -> dict[str, int]:
    position = step.inputs[0].position
    return {
        "exec_mode": AluMode.HARD_SIGMOID,
        "shift_bias": _within(step, "input", position, 0, 20),
        "shift_cut": _within(step, "output", ops.HARD_SIGMOID_SHIFT + position - step.output.position, 0, 31),
    }


def elementwise(step: Step, operands: tuple[Tensor, ...]) -> tuple[dict[str, int], tuple[int, ...]]:
    """The fields of a product, a sum or a copy, and each operand's read shift."""
    positions = [tensor.position for tensor in operands]
    is_product = isinstance(step.op, ops.Mul)
    common = sum(positions) if is_product else min(positions)
    most = MAX_ELEMENTWISE_SHIFT
    reads = tuple(0 if is_product else _within(step, "input", position - common, 0, most) for position in positions)
    fields = {
        "elew_type": int(is_product),
        "act_type": _activation(step, getattr(step.op, "activation", "none"), has_leaky_relu=False),
        "shift_write": _signed(_within(step, "output", step.output.position - common, -most, most), 16),
    }
    return fields, reads


def _signed(exponent: int, sign: int) -> int:
    return exponent if exponent >= 0 else sign - exponent


def _activation(step: Step, name: str, has_leaky_relu: bool) -> Activation:
    if name == "relu6" and step.output.position < ops.RELU6_POSITION:
        raise MachineCodeError(
            f"{step.name!r} has a ReLU6 with output position {step.output.position}, and the DPU's needs at least "
            f"{ops.RELU6_POSITION}. Compile from the float model."
        )
    if name == "leaky_relu" and not has_leaky_relu:
        raise MachineCodeError(
            f"{step.name!r} has a leaky ReLU, which this DPU cannot apply there. Compile from the float model."
        )
    # From position 5 up, int8 saturates below 6.
    saturates = name == "relu6" and step.output.position > ops.RELU6_POSITION
    return Activation.RELU if saturates else Activation[name.upper()]


def _within(step: Step, subject: str, shift: int, lowest: int, highest: int) -> int:
    if not lowest <= shift <= highest:
        raise MachineCodeError(
            f"The positions of {step.name!r} need a shift of {shift} for its {subject}, and the DPU has {lowest} to "
            f"{highest}. Compile from the float model, so that vaikit chooses the positions."
        )
    return shift
