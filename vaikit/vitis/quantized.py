"""Reads the quantized xmodel of vai_q_pytorch: float operators, with a `fix` wherever a tensor is rounded."""

import os
from collections.abc import Mapping

import onnx_ir as ir

from vaikit import xmodel
from vaikit.errors import ModelError
from vaikit.records import Note
from vaikit.vitis.model_reader import (
    ModelReader,
    PythonNodeMaker,
    bind_advice,
    is_custom,
    needed_ops,
    returned_names,
    unread_ops,
)


def read_quantized(
    path: str | os.PathLike[str], *, bindings: Mapping[str, str], python_node: PythonNodeMaker
) -> tuple[ir.Model, list[Note]]:
    """Standard ONNX with FixPoint nodes. `bindings` maps an operator's name or type to the user's function."""
    graph = xmodel.read_xmodel(path)
    returned = set(returned_names(graph))
    results = [op for op in graph.ops if op.name in returned] or unread_ops(graph)
    needed = needed_ops(graph, results)
    reader = ModelReader(graph, bindings, python_node)
    if unbound := [op for op in needed if is_custom(op) and not reader.binding(op)]:
        raise ModelError(bind_advice(unbound))
    for op in needed:
        reader.add(op)
    return reader.finish(results), []
