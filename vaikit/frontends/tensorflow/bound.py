"""A NumPy function stands in for the nodes that the user binds, and for two beam-search operators."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from vaikit.errors import ModelError
from vaikit.frontends.bindings import python_node, read_binding
from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.tensorflow.graph_def import all_types, is_number, narrowed, op_def, output_types
from vaikit.frontends.tensorflow.lowering import Context, lowers
from vaikit.frontends.tensorflow.naming import title
from vaikit.frontends.tensorflow.nodes import TfNode
from vaikit.frontends.tensorflow.onnx_writer import describe
from vaikit.frontends.tensorflow.raw_graph import Tensor
from vaikit.frontends.tensorflow.values import Value
from vaikit.ir.matching import attributes_of
from vaikit.ir.names import suggestion
from vaikit.ir.nodes import DOMAIN, PYTHON, constant_value, numpy_type, sizes_or

PYTHON_CALLS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_GATHER_TREES = {"Addons>GatherTree", "GatherTree"}
_BACK_TRACE = "gather_tree"
_CTC_BEAM_SEARCH = f"{Path(__file__).with_name('ctc_beam_search.py')}:ctc_beam_search"


def assign_bindings(nodes: Sequence[TfNode], given: Mapping[str, str]) -> None:
    """A binding names a node, or else all the nodes of one operator that have no binding of their own."""
    by_name: dict[TfNode, str] = {}
    by_operator = {node: _BACK_TRACE for node in nodes if node.op in _GATHER_TREES}
    nodes = [node for node in nodes if node.definition and not node.bodies]
    for name, spec in given.items():
        wanted = name.removesuffix(":0")
        named = [node for node in nodes if wanted in (node.name, title(node))]
        found = named or [node for node in nodes if wanted in (node.definition.name, node.op)]
        if not found:
            calls = [title(node) for node in nodes if node.op in PYTHON_CALLS]
            hint = f" Its Python calls are: {', '.join(calls)}." if calls else suggestion(name, map(title, nodes))
            raise ModelError(f"--bind names {name!r}, which is no node that the model's outputs need.{hint}")
        (by_name if named else by_operator).update(dict.fromkeys(found, spec))
    for node, spec in (by_operator | by_name).items():
        node.binding = spec


def call_bound(context: Context, spec: str, inputs: Sequence[Value]) -> list[Tensor]:
    builder, node = context.builder, context.node
    if op_def(node.op) and not all(is_number(dtype) and not dtype.is_complex for dtype in all_types(node.definition)):
        raise UnsupportedError("a bound function takes and gives only arrays of real numbers")
    tensors = context.tensors(*inputs)
    values = [
        constant_value(value) if isinstance(value, np.ndarray) else describe(ir.Value(name=title(node)), tensor)
        for value, tensor in zip(inputs, tensors, strict=True)
    ]
    known = [(values[0].dtype, values[0].shape)] if spec == _BACK_TRACE and values else None
    called = python_node(spec, values, title(node), known)
    types = [tf.as_dtype(dtype) for dtype in output_types(node.definition)]
    types = types or [tf.as_dtype(numpy_type(value)) for value in called.outputs]
    if len(types) != len(called.outputs) or max(node.used or [0]) >= len(types):
        raise ModelError(
            f"The function bound to {title(node)!r} returns {len(called.outputs)} arrays, which is not the number of "
            "that node's outputs. Return one array for each."
        )
    taken = all_types(node.definition)[: len(inputs)] if op_def(node.op) else [tensor.dtype for tensor in tensors]
    context.signatures[node] = taken, types
    specs = [(narrowed(dtype), _sure_shape(y, tensors)) for dtype, y in zip(types, called.outputs, strict=True)]
    return builder.node(PYTHON, tensors, specs, DOMAIN, **attributes_of(called))


@lowers("CTCBeamSearchDecoder")
def search_ctc_beams(context: Context, logits: Value, lengths: Value) -> list[Tensor]:
    count, width = context.attribute("top_paths").i, context.attribute("beam_width").i
    settings = [np.array(width), np.array(count), np.array(context.attribute("merge_repeated").b)]
    specs = [(tf.int64, shape) for shape in ([None, 2], [None], [2]) for _ in range(count)]
    specs.append((tf.float32, [logits.shape[1], count]))
    function, source = read_binding(_CTC_BEAM_SEARCH)
    return context.builder.node(PYTHON, [logits, lengths, *settings], specs, DOMAIN, function=function, source=source)


def _sure_shape(output: ir.Value, inputs: Sequence[Tensor]) -> list[int | None] | None:
    """Probes give integer inputs only zeros, which cannot show that a size depends on the data."""
    if output.shape is None:
        return None
    dims = sizes_or(output, None)
    is_sure = any(x.dtype.is_floating or (x.shape.rank is not None and x.shape.as_list() == dims) for x in inputs)
    return dims if is_sure else [None] * len(dims)
