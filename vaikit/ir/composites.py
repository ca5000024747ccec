"""Opset 17 has no operator for these functions, so every reader writes them with the nodes here."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from vaikit.ir.builder import GraphBuilder


def gelu(graph: GraphBuilder, x: ir.Value, approximate: bool = False) -> ir.Value:
    if approximate:
        cubic = graph.op("Add", x, graph.op("Mul", graph.op("Pow", x, np.float32(3)), np.float32(0.044715)))
        curve = graph.op("Tanh", graph.op("Mul", cubic, np.float32(math.sqrt(2 / math.pi))))
    else:
        curve = graph.op("Erf", graph.op("Div", x, np.float32(math.sqrt(2))))
    return graph.op("Mul", graph.op("Mul", x, graph.op("Add", curve, np.float32(1))), np.float32(0.5))


def swish(graph: GraphBuilder, x: ir.Value, slope: float = 1) -> ir.Value:
    return graph.op("Mul", x, graph.op("Sigmoid", x if slope == 1 else graph.op("Mul", x, np.float32(slope))))


def mish(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    return graph.op("Mul", x, graph.op("Tanh", graph.op("Softplus", x)))


def l2_normalize(graph: GraphBuilder, x: ir.Value, axes: Sequence[int], epsilon: float = 1e-12) -> ir.Value:
    squares = graph.op("ReduceSumSquare", x, axes=axes)
    return graph.op("Div", x, graph.op("Sqrt", graph.op("Max", squares, np.float32(epsilon))))
