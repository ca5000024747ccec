"""A formula is a function of one number, written as standard element-wise ONNX operators.

Its text is a JSON list of [operator, operands, attributes]. An operand is a float for a constant, null for one that is
left out, or an integer for a value: 0 is the input, and n the result of the nth operator.
"""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from vaikit.ir.nodes import IR_VERSION, OPSET, constant_of
from vaikit.runtime.sessions import open_session


def formula_of(root: ir.Value, nodes: Sequence[ir.Node]) -> str:
    """Returns what the nodes compute from `root`. Each of their constants must hold one number."""
    values = [root, *(node.outputs[0] for node in nodes)]

    def operand(value: ir.Value | None) -> float | None:
        constant = constant_of(value)
        return float(constant.item()) if constant is not None else None if value is None else values.index(value)

    return json.dumps(
        [
            [node.op_type, list(map(operand, node.inputs)), {name: a.value for name, a in node.attributes.items()}]
            for node in nodes
        ]
    )


def emit_formula(formula: str, value: Any, emit: Callable[..., str]) -> str:
    """Emits the formula's operators, and returns the last result."""
    values = [value]
    for op_type, operands, attributes in json.loads(formula):
        inputs = (values[x] if isinstance(x, int) else None if x is None else np.array(x, np.float32) for x in operands)
        values.append(emit(op_type, *inputs, **attributes))
    return values[-1]


def evaluate(formula: str, values: np.ndarray) -> np.ndarray:
    """Applies a formula in float32. onnxruntime computes it, so it means just what it meant in the model."""
    flat = np.ascontiguousarray(values, np.float32).reshape(-1)
    return _session(formula).run(None, {"x": flat})[0].reshape(np.shape(values))


@lru_cache(maxsize=64)
def _session(formula: str) -> Any:
    graph = onnx.GraphProto(name="formula")

    def stored(array: np.ndarray) -> str:
        graph.initializer.append(onnx.numpy_helper.from_array(array, f"constant{len(graph.initializer)}"))
        return graph.initializer[-1].name

    def emit(op_type: str, *inputs: str | np.ndarray | None, **attributes: Any) -> str:
        names = [stored(x) if isinstance(x, np.ndarray) else x or "" for x in inputs]
        graph.node.append(onnx.helper.make_node(op_type, names, [f"value{len(graph.node)}"], **attributes))
        return graph.node[-1].output[0]

    for ports, name in ((graph.input, "x"), (graph.output, emit_formula(formula, "x", emit))):
        ports.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None]))
    model = onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", OPSET)])
    return open_session(model.SerializeToString(), optimize=False)
