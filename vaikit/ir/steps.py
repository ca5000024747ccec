"""Turns a quantized node into the steps that the DPU runs for it. Most nodes are one step."""

import base64
import dataclasses
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.circuits import IntegerAffine, circuit_of, has_circuit
from vaikit.ir.dpu_graph import Step, Tensor
from vaikit.ir.metadata import extra_bits_of, layers_of, placed_position
from vaikit.ir.nodes import constant_of, dpu_op, known_shape

# Wide weights have this many bits below those of int8.
LOW_BITS = 3
_WIDE, _LOW_WEIGHTS = "vaikit.wide_weights", "vaikit.low_weights"


def widen_weights(node: ir.Node) -> None:
    """Asks the quantizer to give a Conv's weights LOW_BITS more bits, for twice the multiplications."""
    node.metadata_props[_WIDE] = "1"


def has_wide_weights(node: ir.Node) -> bool:
    return _WIDE in node.metadata_props


def set_low_weights(weights: ir.Value, integers: np.ndarray) -> None:
    weights.metadata_props[_LOW_WEIGHTS] = base64.b64encode(integers.astype(np.int8).tobytes()).decode()


def low_weights_of(weights: ir.Value) -> np.ndarray | None:
    """Returns what is to be added to the int8 weights, in steps of 2**-LOW_BITS of theirs."""
    stored = weights.metadata_props.get(_LOW_WEIGHTS)
    return None if stored is None else np.frombuffer(base64.b64decode(stored), np.int8).reshape(known_shape(weights))


def dpu_tensor(value: ir.Value) -> Tensor:
    """Returns a quantized value as one call of the DPU sees it."""
    position, data = placed_position(value), constant_of(value)
    shape = (1, *known_shape(value)[1:]) if data is None else data.shape
    return Tensor(value.name or "", shape, position, data, extra_bits_of(value))


def has_parts(node: ir.Node) -> bool:
    """Tells whether the quantizer has made several steps of a node."""
    return has_circuit(node.outputs[0]) or any(_LOW_WEIGHTS in x.metadata_props for x in filter(None, node.inputs))


def steps_of(node: ir.Node, tensor: Callable[[ir.Value], Tensor]) -> list[Step]:
    """`tensor` is a cached `dpu_tensor`, since tensors are told apart by identity."""
    op, inputs = dpu_op(node), list(filter(None, node.inputs))
    assert op is not None
    whole = Step(node.name or "", op, tuple(map(tensor, inputs)), tensor(node.outputs[0]), layers_of(node))
    if isinstance(op, ops.Pointwise):
        steps = circuit_of(node.outputs[0]).expand(whole)
    elif isinstance(op, ops.Conv) and (low := low_weights_of(inputs[1])) is not None:
        steps = _widened(whole, low)
    else:
        return [whole]
    return [dataclasses.replace(step, layers=whole.layers, part_of=whole.name) for step in steps]


def _widened(whole: Step, low: np.ndarray) -> list[Step]:
    """The low bits multiply a second copy of the input, which is smaller by as many bits.

    That copy is rounded, but so little of the result comes from it that this hardly counts.
    """
    image, weights, bias = whole.inputs
    assert weights.data is not None
    channels = image.shape[3]
    small = Tensor(f"{whole.output.name}/small", image.shape, image.position)
    both = Tensor(f"{whole.output.name}/both", (*image.shape[:3], 2 * channels), image.position)
    data = np.concatenate([weights.data, low], 3)
    return [
        IntegerAffine([[1] * channels], [0] * channels, LOW_BITS, 0).step(f"{whole.name}/small", image, small),
        Step(f"{whole.name}/both", ops.Concat(), (image, small), both),
        dataclasses.replace(whole, inputs=(both, dataclasses.replace(weights, shape=data.shape, data=data), bias)),
    ]
