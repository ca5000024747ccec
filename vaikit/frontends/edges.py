"""Every reader makes the inputs and outputs of its graph, and the ports that describe them, with these functions."""

from collections.abc import Container

import onnx_ir as ir

from vaikit.ir.analysis.facts import stated_fact, static_only
from vaikit.ir.builder import GraphBuilder
from vaikit.ir.interface import Port


def own_value(builder: GraphBuilder, value: ir.Value, outputs: Container[ir.Value]) -> ir.Value:
    """An output must be made by a node of its own graph, and be none of the other `outputs`. Any other is copied."""
    is_own = value.producer() is not None and value.graph is builder.graph and value not in outputs
    return value if is_own else builder.op("Identity", value)


def port_of(value: ir.Value, dtype: str, batched: bool = False) -> Port:
    """`dtype` is the type in the user's model. A complex port lacks the value's last axis, which holds its parts."""
    shape = static_only(stated_fact(value).dims)
    return Port(str(value.name), dtype, shape[:-1] if shape and "complex" in dtype else shape, batched)
