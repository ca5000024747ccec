"""A partitioned model is described in records, which give each CPU node its reasons."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints import cpu_reasons
from vaikit.constraints.fallbacks import Fallback, is_reserved
from vaikit.constraints.standard import can_rewrite, is_weight_layer, shape_remedy
from vaikit.cost.estimate import RunTimes
from vaikit.cost.loops import iterations
from vaikit.cost.macs import macs_of
from vaikit.ir.metadata import is_on_dpu, layers_of, position_of
from vaikit.ir.names import as_typed
from vaikit.ir.nodes import bodies_of, computed_inputs, is_python, sizes_or
from vaikit.ir.subgraphs import Subgraph, subgraphs
from vaikit.ir.traversal import reachable
from vaikit.partition.schedule import Flow
from vaikit.records import PlacedNode, PlacedSubgraph, Reason, TensorInfo


def describe(
    model: ir.Model,
    target: Target,
    *,
    cpu_layers: Collection[str] = (),
    times: RunTimes | None = None,
) -> tuple[PlacedSubgraph, ...]:
    """A loop's MACs include its body's, whose nodes give theirs for one iteration."""
    run, between = times or RunTimes(model, target), set[ir.Node]().union(*map(_between_dpu_layers, model.graphs()))

    def reasons(node: ir.Node, inside: ir.Node | None) -> list[Reason]:
        if is_on_dpu(node):
            return []
        if layer := next((layer for layer in layers_of(node) if layer in cpu_layers), None):
            found, remedy = (
                f"This node is part of {layer!r}.",
                f"Leave out {as_typed('--cpu', layer)} to let it move.",
            )
            return [replace(Fallback.REQUESTED.value, found=found, remedy=remedy)]
        # In a loop, a weight layer that the DPU cannot take has reasons of its own. The rest follows from that.
        has_own = is_reserved(node) or is_python(node) or (is_weight_layer(node) and not can_rewrite(node, target))
        if inside and not has_own:
            return [_inside_reason(inside)]
        own = cpu_reasons(node, target, at_an_end=node not in between) or [Fallback.UNRECORDED.value]
        return own if node.graph is model.graph else [_for_a_body(each, model.graph) for each in own]

    def placed(node: ir.Node, inside: ir.Node | None = None, parts: Sequence[Subgraph] = ()) -> PlacedNode:
        # A body that is stepped through only for its Python nodes is on the CPU for being a body, as any other is.
        uses_dpu = any(is_on_dpu(inner) for body in bodies_of(node) for inner in body.all_nodes())
        steps = tuple(placed_subgraph(part, None if uses_dpu else node) for part in parts)
        # The bodies of a loop that onnxruntime runs whole have no subgraphs.
        unstepped = (placed(inner, inside or node) for body in bodies_of(node) for inner in body)
        return PlacedNode(
            name=node.name or "",
            op=node.op_type,
            layers=layers_of(node),
            macs=macs_of(node),
            inputs=_tensors(computed_inputs(node)),
            outputs=_tensors(value for value in node.outputs if value.name),
            constants=_tensors(value for value in node.inputs if value and value.const_value is not None),
            reasons=tuple(reasons(node, inside)),
            body=tuple((inner for step in steps for inner in step.nodes) if steps else unstepped),
            steps=steps,
            device="DPU" if is_on_dpu(node) else "CPU",
            ms=run.placed[node],
            cpu_ms=run.on_cpu[node],
            iterations=iterations(node),
        )

    def placed_subgraph(part: Subgraph, inside: ir.Node | None = None) -> PlacedSubgraph:
        nodes = tuple(placed(node, inside, sum(part.bodies, ())) for node in part.nodes)
        return PlacedSubgraph(part.name, part.device, nodes, _tensors(part.inputs), _tensors(part.outputs), part.calls)

    return tuple(map(placed_subgraph, subgraphs(model)))


def _between_dpu_layers(graph: ir.Graph) -> set[ir.Node]:
    """Returns the nodes that come after one DPU layer and before another."""
    flow, on_dpu = Flow(graph), list(filter(is_on_dpu, graph))
    return reachable(on_dpu, flow.consumers) & reachable(on_dpu, flow.producers.__getitem__)


def _for_a_body(reason: Reason, main: ir.Graph) -> Reason:
    """A constraint sees only its node's graph, but flags act on the main one."""
    if reason.flag == "--shape":
        remedy, flag = shape_remedy(main.inputs)
        return replace(reason, remedy=remedy, flag=flag)
    if reason.flag == "--attention":
        return replace(reason, remedy="No flag moves an attention inside a loop or a conditional.", flag="")
    return reason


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
        "Under --placement fastest, a Loop's body uses the DPU for weight layers that repay a call in each iteration. "
        "A Scan's never does.",
        f"This node runs in each iteration of {owner.name!r}.",
        "Give each iteration more work, as with a larger batch, or unroll a short loop.",
    )


def _tensors(values: Iterable[ir.Value]) -> tuple[TensorInfo, ...]:
    return tuple(
        TensorInfo(
            value.name or "",
            None if value.shape is None else tuple(sizes_or(value, None)),
            "unknown" if value.dtype is None else value.dtype.numpy().name,
            position_of(value),
        )
        for value in values
    )
