"""The schedule orders nodes into phases that alternate between the CPU (even) and the DPU (odd).

No node's phase is before that of what it reads, so the subgraphs cannot form a cycle.
"""

import itertools
from collections.abc import Collection

import onnx_ir as ir

from vaikit.ir.nodes import computed_inputs, is_python, known_shape
from vaikit.ir.subgraphs import is_stepped
from vaikit.ir.traversal import components

Phases = dict[ir.Node, int]


class Flow:
    """The data flow says who reads what in a graph. A loop or a conditional reads what its bodies capture."""

    def __init__(self, graph: ir.Graph) -> None:
        self.nodes = list(graph)
        self.inputs = {node: computed_inputs(node) for node in self.nodes}
        self.producers = {
            node: [producer for value in values if (producer := value.producer()) and producer.graph is graph]
            for node, values in self.inputs.items()
        }
        self.readers: dict[ir.Value, list[ir.Node]] = {}
        for node, values in self.inputs.items():
            for value in values:
                self.readers.setdefault(value, []).append(node)

    def consumers(self, node: ir.Node) -> list[ir.Node]:
        return [reader for value in node.outputs for reader in self.readers.get(value, ())]


def schedule(flow: Flow, on_dpu: Collection[ir.Node]) -> Phases:
    """Running every node as early as it can gives the fewest phases. Some then move later, to save crossings."""
    phases: Phases = {}
    for node in flow.nodes:
        ready = max((phases[producer] for producer in flow.producers[node]), default=0)
        phases[node] = ready if ready % 2 == (node in on_dpu) else ready + 1
    for cluster in reversed(clusters(flow, phases)):
        _join_consumers(flow, phases, cluster)
    # A DPU node whose inputs all go through DDR anyway can run beside its readers, so that its result need not.
    leaving = {producer for node in flow.nodes for producer in flow.producers[node] if phases[producer] != phases[node]}
    for node in reversed(flow.nodes):
        if node in on_dpu and all(producer in leaving for producer in flow.producers[node]):
            _join_consumers(flow, phases, {node})
    _postpone_first_cpu_phase(flow, phases)
    return phases


def clusters(flow: Flow, phases: Phases) -> list[set[ir.Node]]:
    """Returns the connected groups of DPU nodes within each phase, by phase."""

    def neighbours(node: ir.Node) -> list[ir.Node]:
        return [other for other in (*flow.producers[node], *flow.consumers(node)) if phases[other] == phases[node]]

    return components(sorted((node for node in flow.nodes if phases[node] % 2), key=phases.__getitem__), neighbours)


def _join_consumers(flow: Flow, phases: Phases, group: set[ir.Node]) -> None:
    """DPU work whose result is first needed by a later DPU phase is done there."""
    needed = [phases[reader] for node in group for reader in flow.consumers(node) if reader not in group]
    if needed and min(needed) % 2:
        phases.update(dict.fromkeys(group, min(needed)))


def _postpone_first_cpu_phase(flow: Flow, phases: Phases) -> None:
    """CPU work that the first DPU phase does not wait for needs no subgraph of its own."""
    first = [node for node in flow.nodes if phases[node] == 0]
    if 2 in phases.values() and all(phases[reader] != 1 for node in first for reader in flow.consumers(node)):
        phases.update(dict.fromkeys(first, 2))


def groups_in_order(flow: Flow, phases: Phases) -> list[tuple[str, list[ir.Node]]]:
    """Returns the kind and the nodes of each subgraph.

    A DPU phase is split by number of calls. In a CPU phase, each node that onnxruntime cannot run stands alone, and
    the others take turns between them.
    """
    standalone = {
        node: "python" if is_python(node) else "loop" for node in flow.nodes if is_python(node) or is_stepped(node)
    }
    # Nodes with equal keys form a subgraph. A key is the phase, and then the DPU's number of calls, or else how many
    # standalone nodes come before on the CPU, and a standalone node's own place.
    keys: dict[ir.Node, tuple[int, int, int]] = {}
    for index, node in enumerate(flow.nodes, 1):
        phase = phases[node]
        if phase % 2:
            keys[node] = (phase, known_shape(node.outputs[0])[0], 0)
            continue
        before = [producer for producer in flow.producers[node] if phases[producer] == phase]
        turn = max((keys[producer][1] + (producer in standalone) for producer in before), default=0)
        keys[node] = (phase, turn, index if node in standalone else 0)

    groups: list[tuple[str, list[ir.Node]]] = []
    for (phase, _, _), run in itertools.groupby(sorted(flow.nodes, key=keys.__getitem__), keys.__getitem__):
        nodes = list(run)
        kind = "dpu" if phase % 2 else standalone.get(nodes[0], "cpu")
        if kind == "cpu" and groups and groups[-1][0] == "cpu":
            groups[-1][1].extend(nodes)
        else:
            groups.append((kind, nodes))
    return groups
