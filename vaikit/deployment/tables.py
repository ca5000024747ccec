"""This module turns a CPU subgraph of pointwise functions between DPU calls into tables, since int8 has 256 values."""

import math
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from vaikit.runtime import Json, dequantize, quantize
from vaikit.runtime.cpu import LOOKUP
from vaikit.runtime.sessions import open_session
from vaikit.transforms.patterns.pointwise import POINTWISE

# A table is indexed by the byte, so -128 comes after 127.
_EVERY_BYTE = np.arange(256).astype(np.int8)


def lookup_nodes(model: onnx.ModelProto, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> list[Json] | None:
    """Returns a look-up for each output, if all are int8 and each is a pointwise function of one int8 input.

    `inputs` and `outputs` have the positions of those that cross as int8.
    """
    graph, sources = model.graph, _sole_sources(model.graph, inputs)
    if sources is None or not all(value.name in outputs and sources.get(value.name) for value in graph.output):
        return None
    on_bytes = onnx.ModelProto()
    on_bytes.CopyFrom(model)
    for value in (*on_bytes.graph.input, *on_bytes.graph.output):
        value.CopyFrom(helper.make_tensor_value_info(value.name, onnx.TensorProto.FLOAT, None))
    feeds = {name: dequantize(_EVERY_BYTE, position) for name, position in inputs.items()}
    tables = dict(zip(outputs, open_session(on_bytes.SerializeToString()).run(list(outputs), feeds), strict=True))
    if any(np.isnan(table).any() for table in tables.values()):
        return None  # A table could not refuse the inputs that give NaN.
    nodes: list[Json] = []
    for name, table in tables.items():
        source = str(sources[name])
        digits = quantize(table, outputs[name]).tobytes().hex()
        attributes = {"from": inputs[source], "to": outputs[name], "table": digits}
        nodes.append({"op": LOOKUP, "inputs": [source], "output": name, "attributes": attributes})
    return nodes


def _sole_sources(graph: onnx.GraphProto, inputs: Mapping[str, int]) -> dict[str, str | None] | None:
    """Names the one input that each value is a pointwise function of, which is None for a scalar constant."""
    sources: dict[str, str | None] = {name: name for name in inputs}
    scalars = [each.name for each in graph.initializer if math.prod(each.dims) == 1]
    sources |= dict.fromkeys(["", *scalars])
    for node in graph.node:
        if node.domain or node.op_type not in POINTWISE or not sources.keys() >= set(node.input):
            return None
        source, *others = {sources[name] for name in node.input} - {None} or [None]
        if others:
            return None
        sources[node.output[0]] = source
    return sources
