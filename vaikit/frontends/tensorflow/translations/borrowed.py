"""The rarer operators, which tf2onnx converts, one at a time.

Alone, an operator keeps its layer's name and fails by itself, and none of tf2onnx's whole-graph passes runs.
"""

import functools
from collections.abc import Callable
from typing import Any

import onnx
import onnx_ir as ir

from vaikit.frontends.tensorflow.translations.site import Site, onnx_type, translates
from vaikit.frontends.tensorflow.values import UnsupportedError
from vaikit.ir.nodes import OPSET

_OPERATORS = """
    CTCGreedyDecoder CombinedNonMaxSuppression
    MatrixDeterminant MaxPoolWithArgmax Multinomial
    RaggedRange Unique UniqueWithCounts
"""


@functools.cache
def _handlers() -> dict[str, tuple[Callable[..., None], dict[str, Any]]]:
    import tf2onnx.onnx_opset  # noqa: F401  Importing it registers the handlers.
    from tf2onnx import handler

    return dict(handler.tf_op.create_mapping(OPSET, None))


@translates(*_OPERATORS.split())
def through_tf2onnx(site: Site) -> list[ir.Value]:
    try:
        graph = ir.serde.deserialize_graph(_converted(site))
    except UnsupportedError:
        raise
    except Exception as error:  # tf2onnx refuses with any kind of error.
        reason = str(error).partition("\n")[0].removeprefix("make_sure failure: ")
        raise UnsupportedError(f"tf2onnx cannot convert it ({reason})") from error
    given = {f"input_{index}:0": value for index, value in enumerate(site.inputs)}
    for value in graph.inputs:
        value.replace_all_uses_with(given[str(value.name)])
    for value in graph.initializers.values():
        assert value.const_value is not None
        value.replace_all_uses_with(site.constant(value.const_value.numpy()))
    results, nodes = list(graph.outputs), list(graph)
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None  # What tf2onnx says of shapes is often wrong.
    graph.outputs.clear()
    graph.remove(nodes)
    site.nodes += nodes
    return [site.cast(value, tensor.dtype) for value, tensor in zip(results, site.operation.outputs, strict=True)]


def _converted(site: Site) -> onnx.GraphProto:
    """A graph whose inputs are named "input_N:0"."""
    from tf2onnx import graph as tf2onnx_graph
    from tf2onnx import tf_utils, utils

    operation = site.operation
    inputs = {f"input_{index}:0": tensor for index, tensor in enumerate(operation.inputs)}
    outputs = {f"node:{index}": tensor for index, tensor in enumerate(operation.outputs)}
    ends = {f"end_{index}:0": tensor for index, tensor in enumerate(operation.outputs)}
    nodes = []
    for index, name in enumerate(inputs):
        array = site.known(index)
        value = {} if array is None else {"value": onnx.numpy_helper.from_array(array, name)}
        nodes.append(onnx.helper.make_node("Const" if value else "Placeholder", [], [name], name[:-2], **value))
    attributes, _ = tf_utils.read_tf_node_attrs(operation)
    nodes.append(utils.make_onnx_node_with_attr(operation.type, list(inputs), list(outputs), name="node", **attributes))
    for output, end in zip(outputs, ends, strict=True):
        nodes.append(onnx.helper.make_node("Identity", [output], [end], end[:-2]))
    tensors = inputs | outputs | ends
    shapes = {name: None if x.shape.rank is None else x.shape.as_list() for name, x in tensors.items()}
    graph = tf2onnx_graph.Graph(
        nodes, shapes, {name: int(onnx_type(x.dtype)) for name, x in tensors.items()}, opset=OPSET
    )
    graph.outputs = list(ends)

    node = graph.get_node_by_name("node")
    convert, options = _handlers()[operation.type]
    node.type = options.get("onnx_op") or node.type
    convert(graph, node, **(options | {"tf_op": operation.type, "initialized_tables": {}, "dequantize": False}))
    return graph.make_graph("")
