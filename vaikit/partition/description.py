"""A partitioned model is described in records, which give each CPU node its reasons."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints import cpu_reasons
from vaikit.constraints.fallbacks import Fallback
from vaikit.cost.macs import macs_of
from vaikit.ir.nodes import bodies_of, computed_inputs, is_on_dpu, layers_of, position_of
from vaikit.ir.subgraphs import Subgraph, subgraphs
from vaikit.records import PlacedNode, PlacedSubgraph, Reason, TensorInfo


def describe(
    model: ir.Model, target: Target, *, cpu_layers: Collection[str] = (), approximate: bool = False
) -> tuple[PlacedSubgraph, ...]:
    """A loop's MACs include its body's, whose nodes give theirs for one iteration."""

    def reasons(node: ir.Node, inside: ir.Node | None) -> list[Reason]:
        if is_on_dpu(node):
            return []
        if inside is not None:
            return [_inside_reason(inside)]
        if layer := next((layer for layer in layers_of(node) if layer in cpu_layers), None):
            found, remedy = f"This node is part of {layer!r}.", f"Leave out --cpu {layer} to let it move."
            return [replace(Fallback.REQUESTED.value, found=found, remedy=remedy)]
        return cpu_reasons(node, target, approximate=approximate) or [Fallback.UNRECORDED.value]

    def placed(node: ir.Node, inside: ir.Node | None = None) -> PlacedNode:
        return PlacedNode(
            name=node.name or "",
            op=node.op_type,
            layers=layers_of(node),
            macs=macs_of(node),
            inputs=_tensors(computed_inputs(node)),
            outputs=_tensors(value for value in node.outputs if value.name),
            constants=_tensors(value for value in node.inputs if value and value.const_value is not None),
            reasons=tuple(reasons(node, inside)),
            body=tuple(placed(inner, inside or node) for body in bodies_of(node) for inner in body),
        )

    def placed_subgraph(part: Subgraph) -> PlacedSubgraph:
        nodes = tuple(map(placed, part.nodes))
        return PlacedSubgraph(part.name, part.device, nodes, _tensors(part.inputs), _tensors(part.outputs), part.calls)

    return tuple(map(placed_subgraph, subgraphs(model)))


def _inside_reason(owner: ir.Node) -> Reason:
    if owner.op_type == "If":
        return Reason(
            "Inside a conditional",
            "The DPU runs a fixed program, with no branches.",
            f"This node is in a branch of {owner.name!r}.",
            "Compute it before the conditional if it is heavy.",
        )
    return Reason(
        "Inside a loop",
        "The DPU runs a fixed program, with no loops.",
        f"This node runs in each iteration of {owner.name!r}.",
        "If it is heavy, unroll the loop, or compile one step as a model and call that from your own loop.",
    )


def _tensors(values: Iterable[ir.Value]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(
            value.name or "",
            None if value.shape is None else tuple(size if isinstance(size, int) else None for size in value.shape),
            "unknown" if value.dtype is None else value.dtype.numpy().name,
            position_of(value),
        )
        for value in values
    )
