"""The partitioner decides what runs on the DPU, from the model, the target and the flags alone.

Its three parts each answer one question, and `compiler.placing` repeats them in trials:

- `selection`: which standard nodes are legal and precise enough for the DPU, and lie by its weight layers? Lowering
  turns exactly those into DPU operators.
- `pruning`: which lowered operators are left stranded, and would only add a call or a crossing? That shows only after
  lowering, which folds some nodes away and turns others into moves. `schedule` then cuts the graph into subgraphs.
- `choice`: which of the rest would the CPU finish sooner, by the cost model? The next trial leaves those out.

Whatever the DPU could run, but does not, carries a `Fallback`.
"""

from collections import Counter
from collections.abc import Collection

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.fallbacks import Fallback, set_fallback
from vaikit.constraints.hardware import HARDWARE
from vaikit.errors import ModelError
from vaikit.ir.metadata import joined_layers, layers_of, set_subgraph
from vaikit.ir.names import suggestion
from vaikit.ir.nodes import bodies_of, dpu_op
from vaikit.partition.description import describe
from vaikit.partition.pruning import final_concats, idle_clusters, joins_of_cpu_values
from vaikit.partition.schedule import Flow, groups_in_order, schedule

__all__ = ["check_cpu_layers", "describe", "partition", "reserve_layers"]


def check_cpu_layers(model: ir.Model, cpu_layers: Collection[str]) -> None:
    known = joined_layers(model.graph.all_nodes())
    for name in cpu_layers:
        if name not in known:
            raise ModelError(
                f"--cpu names {name!r}, but no layer of that name computes anything in this model."
                f"{suggestion(name, known)} `vaikit inspect --json` lists the layers."
            )


def reserve_layers(graph: ir.Graph, cpu_layers: Collection[str]) -> None:
    """Tags the nodes of the layers that --cpu names, so that no rule touches them."""
    for node in graph.all_nodes():
        if _is_requested(node, cpu_layers):
            set_fallback(node, Fallback.REQUESTED)


def partition(model: ir.Model, target: Target, *, cpu_layers: Collection[str] = ()) -> None:
    """Tags each node of a lowered model with its subgraph, and puts the nodes in execution order."""
    _partition_graph(model.graph, target, cpu_layers, Counter())


def _partition_graph(graph: ir.Graph, target: Target, cpu_layers: Collection[str], counts: Counter[str]) -> None:
    flow = Flow(graph)
    lowered = [node for node in flow.nodes if dpu_op(node) and flow.inputs[node]]
    # A DPU operator can inherit a layer that --cpu names, from a rounding that it has absorbed.
    on_dpu = {node for node in lowered if not _is_requested(node, cpu_layers) and not HARDWARE.violations(node, target)}
    pruned = final_concats(flow, on_dpu)
    # Each node that leaves the DPU can strand its neighbours, so pruning repeats until it finds nothing.
    while True:
        on_dpu.difference_update(pruned)
        phases = schedule(flow, on_dpu)
        if not (more := idle_clusters(flow, phases) or joins_of_cpu_values(flow, on_dpu)):
            break
        pruned |= more

    for node in lowered:
        set_fallback(node, pruned.get(node))
    for kind, nodes in groups_in_order(flow, phases):
        graph.remove(nodes)
        graph.extend(nodes)
        for node in nodes:
            set_subgraph(node, f"{kind}_{counts[kind]}", "DPU" if node in on_dpu else "CPU")
        counts[kind] += 1
        for body in bodies_of(nodes[0]) if kind == "loop" else ():
            _partition_graph(body, target, cpu_layers, counts)


def _is_requested(node: ir.Node, cpu_layers: Collection[str]) -> bool:
    return bool(cpu_layers) and any(layer in cpu_layers for layer in layers_of(node))
