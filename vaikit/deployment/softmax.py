"""The CPU's step between an attention's two products becomes tables, if it is the plain softmax with no mask."""

from collections.abc import Mapping

import numpy as np

from vaikit.constraints.fallbacks import is_in_softmax_table
from vaikit.ir.metadata import real_constant
from vaikit.ir.subgraphs import Subgraph
from vaikit.runtime import Json, quantize
from vaikit.runtime.softmax import REMAINDER_BITS
from vaikit.transforms.transformers.editing import LARGEST

# This is the softmax as the rewrite of attention leaves it.
_SPELLING = ["Mul", "ReduceMax", "Sub", "Sub", "Exp", "ReduceSum"]


def softmax_nodes(subgraph: Subgraph, inputs: Mapping[str, int]) -> list[Json] | None:
    """`inputs` has the positions of the values that the DPU gives."""
    nodes = subgraph.nodes
    if [node.op_type for node in nodes] != _SPELLING or not all(map(is_in_softmax_table, nodes)) or len(inputs) != 1:
        return None
    (scores, position), weights, total = *inputs.items(), nodes[4].outputs[0].name, nodes[5].outputs[0].name
    scales = nodes[0].inputs[1]
    if scales is None or scales.const_value is None or [value.name for value in subgraph.outputs] != [weights, total]:
        return None
    exact = LARGEST * np.exp(-(real_constant(scales).reshape(-1, 1) * 2.0**-position) * np.arange(256))
    rounded, both = quantize(exact, 0), f"{scores}/softmax"
    tables = {"weights": rounded, "remainders": quantize(exact - rounded, REMAINDER_BITS)}
    attributes = {name: [row.tobytes().hex() for row in table] for name, table in tables.items()}
    return [
        {"op": "SoftmaxTables", "inputs": [scores], "output": both, "attributes": attributes},
        {"op": "Item", "inputs": [both], "output": weights, "attributes": {"index": 0}},
        {"op": "Item", "inputs": [both], "output": total, "attributes": {"index": 1}},
    ]
