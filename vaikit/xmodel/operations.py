"""This module states vaikit's DPU operators as XIR operators, for the compiled and the quantized file alike."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from vaikit.ir import ops
from vaikit.ir.dpu_graph import Step, Tensor
from vaikit.xmodel import conventions

_CONVOLUTION_TYPES = {kind: name for name, kind in conventions.CONVOLUTIONS.items()}
_NONLINEAR = {activation: name for name, activation in conventions.ACTIVATIONS.items()}
_PAD_MODES = {mode: name for name, mode in conventions.PAD_MODES.items()} | {"edge": "SYMMETRIC"}


@dataclass(frozen=True)
class Operation:
    """An Operation is an XIR operator in its fixed-point form."""

    type: str
    arguments: dict[str, list[Tensor]]
    output: Tensor
    attributes: dict[str, Any] = field(default_factory=dict)


def operations(step: Step) -> list[Operation]:
    """Returns a step's XIR operators, of which the last gives its output."""
    if isinstance(step.op, ops.Convolution):
        return [_convolution(step, step.op)]
    if isinstance(step.op, ops.Tile):
        return list(_concatenations(step, step.op))
    if isinstance(step.op, ops.Pad):
        return list(_paddings(step, step.op))
    op_type, attributes = _type_and_attributes(step)
    return [Operation(op_type, {"input": list(step.inputs)}, step.output, attributes)]


def _convolution(step: Step, op: ops.Convolution) -> Operation:
    image, weights, bias = step.inputs
    op_type = _CONVOLUTION_TYPES[type(op)]
    if op.is_transposed:
        assert weights.data is not None
        weights = replace(weights, data=conventions.flipped(weights.data))
    attributes = {
        "kernel": weights.shape[2:0:-1],
        "stride": op.strides[::-1],
        "dilation": getattr(op, "dilations", (1, 1))[::-1],
        "pad": conventions.xir_pads(op.pads),
        "pad_mode": "FLOOR",
        "nonlinear": _NONLINEAR[op.activation],
    }
    if op.activation == "leaky_relu":
        attributes["LEAKYRELU_alpha"] = ops.LEAKY_SLOPE
    return Operation(
        f"{op_type}-fix", {"input": [image], "weights": [weights], "bias": [bias]}, step.output, attributes
    )


def _concatenations(step: Step, op: ops.Tile) -> Iterator[Operation]:
    """The XIR of the boards' images has no tile, so the image is joined to itself along each axis in turn."""
    (image,) = step.inputs
    axes = [axis for axis in (1, 2, 3) if op.repeats[axis - 1] > 1] or [3]
    for axis in axes:
        shape = step.output.shape[: axis + 1] + image.shape[axis + 1 :]
        joined = step.output if axis == axes[-1] else Tensor(f"{step.name}_axis{axis}", shape, image.position)
        yield Operation("concat-fix", {"input": [image] * op.repeats[axis - 1]}, joined, {"axis": axis})
        image = joined


def _paddings(step: Step, op: ops.Pad) -> Iterator[Operation]:
    """XIR cannot repeat an edge. Mirroring does the same, for as many pixels as already equal the edge."""
    (image,) = step.inputs
    done = [0] * 4
    while image is not step.output:
        added = [
            min(pad - so_far, so_far + 1) if op.mode == "edge" else pad
            for pad, so_far in zip(op.pads, done, strict=True)
        ]
        done = [so_far + more for so_far, more in zip(done, added, strict=True)]
        top, left, bottom, right = added
        shape = ops.Pad((top, left, bottom, right)).output_shape([image.shape])
        padded = step.output if done == list(op.pads) else Tensor(f"{step.name}_part", shape, image.position)
        attributes = {
            "paddings": (0, 0, top, bottom, left, right, 0, 0),
            "mode": _PAD_MODES[op.mode],
            "constant_values": bytes(8),
        }
        yield Operation("pad-fix", {"input": [image]}, padded, attributes)
        image = padded


def _type_and_attributes(step: Step) -> tuple[str, dict[str, Any]]:
    """Uses only the types that XIR 2.5 defines, which has a slice and a transpose but none named "-fix"."""
    op = step.op
    match op:
        case ops.Pool():
            window = {"kernel": op.kernel[::-1], "stride": op.strides[::-1], "pad": conventions.xir_pads(op.pads)}
            return "pool-fix", {"type": "MAX" if isinstance(op, ops.MaxPool) else "AVG", **window}
        case ops.Add() | ops.Mul() | ops.Identity():
            kind = "MUL" if isinstance(op, ops.Mul) else "ADD"
            return "eltwise-fix", {"type": kind, "nonlinear": _NONLINEAR[op.activation]}
        case ops.BatchMatMul():
            return "matmul", {"transpose_a": False, "transpose_b": True}
        case ops.ChannelMul():
            return "depthwise-fix", {"type": "MUL"}
        case ops.HardSigmoid():
            position = step.inputs[0].position
            shift = ops.HARD_SIGMOID_SHIFT + position - step.output.position
            return "hard-sigmoid-fix", {"hsigmoid_in": position, "shift_hsigmoid": shift}
        case ops.Reshape():
            return "reshape-fix", {"shape": step.output.shape}
        case ops.Concat():
            return "concat-fix", {"axis": op.axis}
        case ops.Slice():
            return "strided_slice", {"begin": (0, *op.starts), "end": (1, *op.ends), "strides": (1, *op.steps)}
        case ops.Upsample():
            sampling = {"mode": "NEAREST", "align_corners": False, "half_pixel_centers": False}
            return "upsample-fix", {"scale": [float(scale) for scale in op.scales[::-1]], **sampling}
        case ops.DepthToSpace() | ops.SpaceToDepth():
            return "tile-fix", {"stride": op.block, "reverse": isinstance(op, ops.DepthToSpace)}
        case ops.SwapRowsAndColumns():
            return "transpose", {"order": (0, 2, 1, 3)}
    raise TypeError(f"{op} has no XIR form")
