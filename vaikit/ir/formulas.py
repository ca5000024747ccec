"""A formula is a function of one number, written as standard element-wise ONNX operators.

Its text is a JSON list of [operator, operands, attributes]. An operand is a float for a constant, null for one that is
left out, or an integer for a value: 0 is the input, and n the result of the nth operator.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.ir.builder import FLOAT, GraphBuilder
from vaikit.ir.expansions import emit_formula
from vaikit.ir.export import to_standard_onnx
from vaikit.ir.matching import attributes_of
from vaikit.ir.nodes import constant_of
from vaikit.ir.sessions import plain_session


def formula_of(root: ir.Value, nodes: Sequence[ir.Node]) -> str:
    """Returns what the nodes compute from `root`. Each of their constants must hold one number."""
    values = [root, *(node.outputs[0] for node in nodes)]

    def operand(value: ir.Value | None) -> float | None:
        constant = constant_of(value)
        return float(constant.item()) if constant is not None else None if value is None else values.index(value)

    return json.dumps([[node.op_type, list(map(operand, node.inputs)), attributes_of(node)] for node in nodes])


def evaluate(formula: str, values: np.ndarray) -> np.ndarray:
    """Applies a formula in float32. onnxruntime computes it, so it means just what it meant in the model."""
    flat = np.ascontiguousarray(values, np.float32).reshape(-1)
    return _session(formula).run(None, {"x": flat})[0].reshape(np.shape(values))


@lru_cache(maxsize=64)
def _session(formula: str) -> Any:
    graph, x = GraphBuilder(), ir.val("x", FLOAT, [None])
    return plain_session(to_standard_onnx(graph.finish("formula", [x], [emit_formula(formula, x, graph.op)])))
