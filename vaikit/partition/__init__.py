"""Decides what runs on the DPU, from the model and the target alone, and says why the rest does not."""

from collections.abc import Collection, Iterable
from dataclasses import replace

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints import cpu_reasons
from vaikit.constraints.holds import Hold
from vaikit.errors import ModelError
from vaikit.ir.names import suggestion
from vaikit.ir.nodes import (
    bodies_of,
    computed_inputs,
    dpu_op,
    is_on_dpu,
    layers_of,
    position_of,
    set_subgraph,
)
from vaikit.ir.subgraphs import subgraphs
from vaikit.partition.choices import CHOICES, final_concats, idle_clusters, joins_of_cpu_values
from vaikit.partition.macs import macs_of
from vaikit.partition.schedule import Flow, named_groups, schedule
from vaikit.records import PlacedNode, PlacedSubgraph, Reason, TensorInfo

__all__ = ["check_cpu_layers", "describe", "partition"]

# Later stages cannot work the choice out again, since quantization makes every position look pinned.
_CHOICE = "vaikit.cpu_choice"


def partition(model: ir.Model, target: Target, *, cpu_layers: Collection[str] = (), approximate: bool = False) -> None:
    """Tags each top-level node with its subgraph, and puts the nodes in execution order."""
    check_cpu_layers(model, cpu_layers)
    flow = Flow(model.graph)
    on_dpu = {
        node
        for node in flow.nodes
        if dpu_op(node) is not None
        and flow.inputs[node]
        and not _requested(node, cpu_layers)
        and not cpu_reasons(node, target, approximate=approximate)
    }
    choices = final_concats(flow, on_dpu)
    while True:
        on_dpu.difference_update(choices)
        phases = schedule(flow, on_dpu)
        more = idle_clusters(flow, phases) or joins_of_cpu_values(flow, on_dpu)
        if not more:
            break
        choices |= more

    for name, nodes in named_groups(flow, phases).items():
        model.graph.remove(nodes)
        model.graph.extend(nodes)
        for node in nodes:
            set_subgraph(node, name)
            node.metadata_props.pop(_CHOICE, None)
    for node, choice in choices.items():
        node.metadata_props[_CHOICE] = choice


def check_cpu_layers(model: ir.Model, cpu_layers: Collection[str]) -> None:
    if not cpu_layers:
        return
    known = dict.fromkeys(layer for node in model.graph.all_nodes() for layer in layers_of(node))
    for name in cpu_layers:
        if name not in known:
            raise ModelError(
                f"--cpu names {name!r}, but no layer of that name computes anything in this model."
                f"{suggestion(name, known)} `vaikit inspect --json` lists the layers."
            )


def _requested(node: ir.Node, cpu_layers: Collection[str]) -> list[str]:
    return [layer for layer in layers_of(node) if layer in cpu_layers] if cpu_layers else []


def describe(
    model: ir.Model, target: Target, *, cpu_layers: Collection[str] = (), approximate: bool = False
) -> tuple[PlacedSubgraph, ...]:
    """A loop's MACs include its body's, whose nodes give theirs for one iteration."""

    def reasons(node: ir.Node, inside: ir.Node | None) -> list[Reason]:
        if is_on_dpu(node):
            return []
        if inside is not None:
            return [_inside_reason(inside)]
        if _CHOICE in node.metadata_props:
            return [CHOICES[node.metadata_props[_CHOICE]]]
        requested = _requested(node, cpu_layers)
        if requested:
            return [_requested_reason(requested[0])]
        return cpu_reasons(node, target, approximate=approximate) or [_LEFT_ON_CPU]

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

    return tuple(
        PlacedSubgraph(
            part.name,
            part.device,
            tuple(map(placed, part.nodes)),
            _tensors(part.inputs),
            _tensors(part.outputs),
            part.calls,
        )
        for part in subgraphs(model)
    )


_LEFT_ON_CPU = Reason(
    "Kept in float",
    "The DPU could run this node.",
    "It was left on the CPU when the model was partitioned.",
    "Compile from the original model, without --cpu, to move it.",
)


def _requested_reason(layer: str) -> Reason:
    return replace(
        Hold.REQUESTED.value,
        found=f"This node is part of {layer!r}.",
        remedy=f"Leave out --cpu {layer} to let it move.",
    )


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
