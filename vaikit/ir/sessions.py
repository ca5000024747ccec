"""Runs parts of a graph on onnxruntime, for what ONNX's schemas cannot tell."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnx_ir as ir

from vaikit.ir.analysis.facts import Fact, state_fact, static_only
from vaikit.ir.export import export_nodes
from vaikit.ir.nodes import constant_value
from vaikit.runtime.sessions import open_session


def plain_session(model: onnx.ModelProto) -> Any:
    """Opens a model with no optimizer, which would change the results of quantized graphs."""
    return open_session(model.SerializeToString(), optimize=False)


def probe_session(node: ir.Node, facts: Sequence[Fact]) -> Any:
    """Opens one node alone. Its inputs are as the facts say; those that are not constant are named in0, in1, ..."""

    def stand_in(name: str, fact: Fact) -> ir.Value:
        if fact.constant is not None:
            return constant_value(fact.constant, name)
        value = ir.Value(name=name)
        state_fact(value, Fact(fact.type, static_only(fact.dims)))
        return value

    inputs = [value and stand_in(f"in{index}", facts[index]) for index, value in enumerate(node.inputs)]
    outputs = [ir.Value(name="" if value.name == "" else f"out{index}") for index, value in enumerate(node.outputs)]
    probe = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs)
    fed = [value for value in inputs if value is not None and value.const_value is None]
    return plain_session(export_nodes([probe], fed, [value for value in outputs if value.name]))
