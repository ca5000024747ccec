"""Reads from the end of a model's graph what its outputs' values alone leave open."""

import numpy as np
import onnx_ir as ir

from vaikit.evaluate.outputs import makers_of
from vaikit.ir.matching import VIEWS, is_op, operand, source_behind
from vaikit.ir.nodes import static_shape
from vaikit.ir.traversal import reachable

_MOVING = {*VIEWS, "Cast", "Resize", "Split", "Slice"}
_NO_DECODING = _MOVING | {"Conv", "Concat", "Constant", "Shape", "Gather", "Sigmoid", "Softmax"}


def is_probability(model: ir.Model, name: str) -> bool:
    """Tells whether an output comes from a softmax or a sigmoid."""
    return _is_squashed(_output(model, name))


def probabilities_in(model: ir.Model, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """Marks the elements of one sample's output that are known to come from a softmax or a sigmoid."""
    makers = makers_of(_output(model, name), numbers := dict[ir.Value, int]())
    if makers is None or makers.shape[-len(shape) :] != shape:
        return np.zeros(shape, bool)
    return np.array([_is_squashed(value) for value in numbers])[makers.reshape(-1, *shape)[0]]


def has_box_distribution(model: ir.Model, name: str) -> bool:
    """Heads that give a box's edges as a softmax over distances, as YOLOv8's does, have no objectness."""
    return "Softmax" in _last_operators(model, name)


def is_undecoded(model: ir.Model, name: str) -> bool:
    """A convolution does not know where in the image it is, so its boxes are relative until arithmetic adds a grid."""
    return {"Conv"} <= _last_operators(model, name) <= _NO_DECODING


def _output(model: ir.Model, name: str) -> ir.Value:
    return next(value for value in model.graph.outputs if value.name == name)


def _is_squashed(value: ir.Value) -> bool:
    source = source_behind(value, lambda node: node.op_type in _MOVING)
    return is_op(source.producer(), "Softmax", "Sigmoid", "HardSigmoid")


def _last_operators(model: ir.Model, name: str) -> set[str]:
    """Returns the operators from the head's own convolutions to an output."""
    values = reachable([_output(model, name)], _inputs_within_head)
    return {node.op_type for value in values if (node := value.producer())}


def _inputs_within_head(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    if node is None or (node.op_type == "Conv" and not _takes_mean(node)):
        return []
    return [each for each in node.inputs if each]


def _takes_mean(conv: ir.Node) -> bool:
    """A convolution that takes the mean of a distribution has a single output, and follows its softmax."""
    return (static_shape(conv.inputs[1]) or (0,))[0] == 1 and _is_squashed(operand(conv))
