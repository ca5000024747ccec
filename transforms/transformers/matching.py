"""These functions find a transformer's parts from the shape of its graph, whichever exporter spelled them."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import TypeGuard

import numpy as np
import onnx_ir as ir

from vaikit.constraints.contraction import contraction_of
from vaikit.constraints.fallbacks import is_reserved
from vaikit.constraints.precision import needing_float
from vaikit.constraints.standard import CONVOLUTIONS, PRODUCTS
from vaikit.ir.builder import dims
from vaikit.ir.matching import VIEWS, computed_operands, is_op, only_local_reader, operand, optional_operand
from vaikit.ir.nodes import constant_of, known_shape, static_shape

# A narrower layer has too few channels for some to be outliers among the rest.
LEAST_WIDTH = 64

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_ON_SCORES = (*VIEWS, *_ARITHMETIC, "Where", "Cast")
_IN_A_STEM = (*VIEWS, *_ARITHMETIC, "Sum", "Concat", "Erf", "Tanh", "Pow")
_STEM_DEPTH = 2
_MOST_STEPS_ON_SCORES = 8
_SPELLED_NORM_DEPTH = 8


@dataclass(eq=False)
class Projection:
    """A projection is a layer with weights. It gives (x @ weights + own_bias) * gain + offset, with channels last."""

    node: ir.Node
    weights: np.ndarray
    """The last two axes are the inputs and the outputs. A convolution has its kernel before them."""
    own_bias: np.ndarray
    gain: np.ndarray = field(init=False)
    offset: np.ndarray = field(init=False)
    nodes: list[ir.Node] = field(init=False)
    """These are the layer, and the scales and shifts after it."""
    is_final: bool = False
    """The result reaches no other product or norm, as a classifier's does not."""
    is_rectified: bool = False
    """A ReLU reads the result, or a smoothed one such as GELU."""
    common: np.ndarray | None = None
    """This column was taken out of every column of `weights`, so x @ common is to be added to `own_bias`."""

    @property
    def source(self) -> ir.Value:
        return operand(self.node)

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    @property
    def is_convolution(self) -> bool:
        return is_op(self.node, "Conv")

    def absorb(self) -> None:
        """Takes in the scales and shifts that alone read the layer's result, as the graph is now."""
        self.gain, self.offset, self.nodes = np.ones_like(self.own_bias), np.zeros_like(self.own_bias), [self.node]
        while not self.is_convolution and (reader := only_local_reader(self.result)) is not None:
            if (step := channel_affine(reader, len(self.gain))) is None:
                return
            self.gain, self.offset = self.gain * step[0], self.offset * step[0] + step[1]
            self.nodes.append(reader)


@dataclass(frozen=True, eq=False)
class Attention:
    """Queries times keys give scores, whose softmax weighs the values."""

    scoring: ir.Node
    steps: tuple[ir.Node, ...]
    """These scale and mask the scores, in order."""
    softmax: ir.Node
    after: tuple[ir.Node, ...]
    """These reshape the softmax's result, or turn its NaN into zero."""
    weighing: ir.Node


def channel_affine(node: ir.Node | None, channels: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the gain and the offset of a node that scales or shifts the last axis by a constant."""
    if not is_op(node, *_ARITHMETIC) or is_reserved(node) or len(computed_operands(node)) != 1:
        return None
    side = int(constant_of(node.inputs[0]) is None)
    constant, shape = np.asarray(constant_of(node.inputs[side])), static_shape(node.outputs[0])
    if shape is None or shape != static_shape(node.inputs[1 - side]) or constant.dtype != np.float32:
        return None
    if constant.size != (constant.shape[-1:] or (1,))[0] or constant.size not in (1, channels):
        return None
    ones = np.ones(channels, np.float32)
    constant = constant.ravel() * ones
    if is_op(node, "Div"):
        return (1 / constant, 0 * ones) if side and constant.all() else None
    if is_op(node, "Sub"):
        return (ones, -constant) if side else (-ones, constant)
    return (constant, 0 * ones) if is_op(node, "Mul") else (ones, constant)


def is_normalized(value: ir.Value) -> bool:
    """Tells whether a layer norm or an RMS norm makes the value, as one operator or spelled out."""
    reached = [value]
    for _ in range(_SPELLED_NORM_DEPTH):
        nodes = [node for each in reached if (node := each.producer()) is not None]
        if any(map(is_norm, nodes)):
            return True
        passing = (node for node in nodes if is_op(node, *VIEWS, *_ARITHMETIC, "Reciprocal", "Cast"))
        reached = list({each for node in passing for each in computed_operands(node)})
    return False


def is_norm(node: ir.Node) -> bool:
    """A norm that is spelled out is known by its root of one number for each token."""
    shape = node.outputs[0].shape
    return is_op(node, "LayerNormalization") or (
        is_op(node, "Sqrt", "Pow") and bool(shape) and dims(node.outputs[0])[-1] == 1
    )


def attentions(graph: ir.Graph) -> list[Attention]:
    found = []
    for softmax in (node for node in graph if is_op(node, "Softmax")):
        steps, scoring = _path(softmax, _scores_read, _ON_SCORES)
        after, weighing = _path(softmax, _reader_of_weights, ("Where", *VIEWS))
        if _is_product_of_activations(scoring) and _is_product_of_activations(weighing):
            found.append(Attention(scoring, tuple(reversed(steps)), softmax, tuple(after), weighing))
    return found


def _path(
    node: ir.Node, step: Callable[[ir.Node], ir.Node | None], passed: Collection[str]
) -> tuple[list[ir.Node], ir.Node | None]:
    """Steps on while the operators are of those types, and returns them and the node that ends the path."""
    path, reached = [], step(node)
    while is_op(reached, *passed):
        path.append(reached)
        reached = step(reached)
    return path, reached


def _scores_read(node: ir.Node) -> ir.Node | None:
    """Of a node's inputs, the scores are the one nearest to a product. The others are masks and biases."""
    reached = {each: each for each in node.predecessors()}
    for _ in range(_MOST_STEPS_ON_SCORES):
        for behind, start in reached.items():
            if _is_product_of_activations(behind):
                return start
        passing = ((behind, start) for behind, start in reached.items() if is_op(behind, *_ON_SCORES))
        reached = {each: start for behind, start in passing for each in behind.predecessors()}
    return None


def _reader_of_weights(node: ir.Node) -> ir.Node | None:
    """PyTorch's exporters test the softmax for NaN, which it gives for a row that is wholly masked."""
    return next((reader for reader in node.outputs[0].consumers() if not is_op(reader, "IsNaN")), None)


def _is_product_of_activations(node: ir.Node | None) -> TypeGuard[ir.Node]:
    return is_op(node, "MatMul", "Einsum") and len(computed_operands(node)) == 2


def is_transformer(graph: ir.Graph) -> bool:
    scopes = (graph, *graph.subgraphs())
    return any(map(is_norm, graph.all_nodes())) and any(map(attentions, scopes))


def projections(graph: ir.Graph) -> list[Projection]:
    """Returns the graph's dense layers, and the convolutions that make its tokens, in order."""
    in_float, stem = needing_float(graph), set(_stem(graph))
    layers = (node for node in graph if is_op(node, *PRODUCTS) or node in stem)
    found = (_projection(node) for node in layers if node not in in_float and not is_reserved(node))
    return [each for each in found if each is not None]


def _stem(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yields the convolutions that lead to the first norm with no ReLU or pool, which would make them a CNN's."""
    first = next(filter(is_norm, graph), None)
    pending = [] if first is None else [(operand(first), 0)]
    seen: set[ir.Node] = set()
    while pending:
        value, depth = pending.pop()
        if (node := value.producer()) is None or node in seen:
            continue
        seen.add(node)
        if is_op(node, *CONVOLUTIONS) and depth < _STEM_DEPTH:
            yield node
            pending.append((operand(node), depth + 1))
        elif is_op(node, *_IN_A_STEM, "ReduceMean"):
            pending += [(each, depth) for each in computed_operands(node)]


def _projection(node: ir.Node) -> Projection | None:
    weights = _weights(node)
    if weights is None or math.prod(weights.shape[:-1]) < LEAST_WIDTH:
        return None
    channels = weights.shape[-1]
    zeros = np.zeros(channels, np.float32)
    bias = constant_of(node.inputs[2]) if optional_operand(node, 2) else zeros
    if bias is None or bias.size not in (1, channels) or bias.size != (bias.shape[-1:] or (1,))[0]:
        return None
    found = Projection(node, weights, zeros + bias.ravel() * node.attributes.get_float("beta", 1.0))
    found.absorb()
    return found


def _weights(node: ir.Node) -> np.ndarray | None:
    """Returns the weights of a layer that maps channels to channels, whatever else the axes of its input are."""
    weights = constant_of(optional_operand(node, 1))
    shapes = [static_shape(value) for value in (node.inputs[0], node.outputs[0])]
    if weights is None or weights.dtype != np.float32 or not all(shapes) or not np.isfinite(weights).all():
        return None
    if is_op(node, *CONVOLUTIONS):
        is_plain = is_op(node, "Conv") and node.attributes.get_int("group", 1) == 1
        return weights.transpose(*range(2, weights.ndim), 1, 0) if is_plain else None
    if (contraction := contraction_of(node)) is None:
        return None
    (data, matrix), output = contraction.operands, contraction.output
    if len(matrix) != 2 or data[:-1] != output[:-1] or {data[-1], output[-1]} != set(matrix):
        return None
    weights, alpha = weights if matrix[0] == data[-1] else weights.T, node.attributes.get_float("alpha", 1.0)
    if len(weights) != known_shape(node.inputs[0])[-1]:
        return None
    return weights if alpha == 1 else weights * np.float32(alpha)
