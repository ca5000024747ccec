"""Cost chooses, among the nodes that are on the DPU in a trial partition, those that the CPU would finish sooner.

A candidate is a group of lowered nodes that can leave the DPU together: a whole subgraph, a connected part of one, or
an operator that the DPU is slow at, alone or with all before or after it. Its gain is what it costs now, with its
crossings, less what the original nodes would cost on the CPU, with theirs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from vaikit.cost.estimate import RunTimes
from vaikit.cost.macs import macs_of, size_of
from vaikit.ir.matching import VIEWS, is_op
from vaikit.ir.nodes import computed_inputs
from vaikit.ir.subgraphs import Subgraph
from vaikit.ir.traversal import components, reachable

# The real cycles may be fewer than the rough ones, and a node leaves the DPU only if it gains even then.
_DPU_TRUST = 0.75
# The CPU's rates are uncertain too, so a subgraph is cut into only for a gain that a slower CPU would share.
_CUTTING_MARGIN = 1.25
_MOST_SLOW_OPERATORS = 8

Origins = Mapping[ir.Node, frozenset[str]]
_Edges = Callable[[ir.Node], Iterable[ir.Node]]


@dataclass(frozen=True)
class Demotion:
    """A demotion moves these nodes of the simplified model, given by name, back to the CPU."""

    names: frozenset[str]
    gain_ms: float
    macs: float


class Chooser:
    def __init__(self, times: RunTimes, origins: Origins, original_ms: Mapping[str, float]) -> None:
        """`origins` names the nodes that each lowered node came from, and `original_ms` has their times on the CPU."""
        self._times, self._origins, self._original_ms = times, origins, original_ms

    def choose(self, least_macs: float, most_subgraphs: int | None, *, for_speed: bool = True) -> frozenset[str]:
        """Returns the nodes to demote, so that at least `least_macs` and at most `most_subgraphs` stay on the DPU."""
        parts = [part for part in self._times.parts if part.device == "DPU"]
        whole = {part: self._demotion(part, set(part.nodes)) for part in parts}
        spare = sum(demotion.macs for demotion in whole.values()) - least_macs
        surplus = 0 if most_subgraphs is None else len(parts) - most_subgraphs
        chosen: list[Demotion] = []
        # Where there are too many subgraphs, those that gain least by the DPU go, whatever that costs.
        for part in sorted(parts, key=lambda part: -whole[part].gain_ms):
            if surplus > 0 and whole[part].macs <= spare:
                chosen.append(whole.pop(part))
                surplus, spare = surplus - 1, spare - chosen[-1].macs
        best = [max(self._candidates(part, whole[part]), key=lambda each: each.gain_ms) for part in whole if for_speed]
        for demotion in sorted(best, key=lambda each: -each.gain_ms / (each.macs + 1)):
            if demotion.gain_ms > 0 and demotion.macs <= spare:
                chosen.append(demotion)
                spare -= demotion.macs
        return frozenset().union(*(demotion.names for demotion in chosen))

    def _candidates(self, part: Subgraph, whole: Demotion) -> Iterator[Demotion]:
        """Yields the whole subgraph, its connected parts, and each slow operator with all before or after it."""
        yield whole
        inside = set(part.nodes)
        by_origin: dict[str, list[ir.Node]] = {}
        for node in part.nodes:
            for name in self._origins.get(node, ()):
                by_origin.setdefault(name, []).append(node)

        def siblings(node: ir.Node) -> list[ir.Node]:
            """Nodes that were lowered from one original can only leave together."""
            return [other for name in self._origins.get(node, ()) for other in by_origin[name]]

        def along(*edges: _Edges) -> _Edges:
            """Follows these edges, and always the siblings, within the subgraph."""
            return lambda node: inside & {other for edge in (siblings, *edges) for other in edge(node)}

        before, after = ir.Node.predecessors, ir.Node.successors
        options = components(part.nodes, along(before, after))
        units = components(part.nodes, along())
        losses = [(self._dpu_ms(unit) - _CUTTING_MARGIN * self._cpu_ms(unit), unit) for unit in units]
        for loss, unit in sorted(losses, key=lambda entry: -entry[0])[:_MOST_SLOW_OPERATORS]:
            options += [unit, reachable(unit, along(before)), reachable(unit, along(after))] if loss > 0 else []
        yield from (self._demotion(part, nodes) for nodes in options if nodes != inside)

    def _demotion(self, part: Subgraph, nodes: set[ir.Node]) -> Demotion:
        rates, runs = self._times.target.costs.host, self._times.runs[part.nodes[0]]
        staying = set(part.nodes) - nodes
        gain = self._dpu_ms(nodes) + self._crossings_ms(set(part.nodes)) - self._crossings_ms(staying)
        # A subgraph is one step of the runtime's, and cuts the CPU's work into one more.
        call_ms = runs * (part.calls * rates.call_ms + 2 * rates.step_ns / 1e6)
        if staying:
            gain -= _CUTTING_MARGIN * self._cpu_ms(nodes)
            # CPU work in the middle of a subgraph cuts it in two.
            is_inner = all(
                any(staying.intersection(edge(node)) for node in nodes)
                for edge in (ir.Node.predecessors, ir.Node.successors)
            )
            gain -= call_ms * is_inner
        else:
            gain += call_ms - self._cpu_ms(nodes)
        return Demotion(self._names(nodes), gain, runs * sum(map(macs_of, nodes)))

    def _names(self, nodes: Iterable[ir.Node]) -> frozenset[str]:
        return frozenset().union(*(self._origins.get(node, ()) for node in nodes))

    # Sets have no fixed order, so their times are summed exactly, and the choice is the same in every run.
    def _dpu_ms(self, nodes: set[ir.Node]) -> float:
        return _DPU_TRUST * math.fsum(self._times.placed[node] for node in nodes)

    def _cpu_ms(self, nodes: set[ir.Node]) -> float:
        return math.fsum(self._original_ms.get(name, 0) for name in self._names(nodes))

    def _crossings_ms(self, nodes: set[ir.Node]) -> float:
        """Returns the cost of carrying values to and from these nodes, if they alone of their subgraph stay."""
        rates = self._times.target.costs.host
        entering = {value for node in nodes for value in computed_inputs(node) if value.producer() not in nodes}
        made = (value for node in nodes for value in node.outputs)
        leaving = [value for value in made if value.is_graph_output() or not nodes.issuperset(value.consumers())]
        times = [size_of(value) * rates.entering_ns / 1e6 for value in entering]
        times += [size_of(value) * rates.leaving_ns / 1e6 for value in leaving]
        runs = self._times.runs[next(iter(nodes))] if nodes else 0
        # The changes of layout that lowering put at the edges go with the nodes that need them.
        edges = {node for value in (*entering, *leaving) for node in (value.producer(), *value.consumers()) if node}
        views = [node for node in edges if node in self._origins and is_op(node, *VIEWS)]
        return runs * math.fsum(times) + math.fsum(self._times.placed[node] for node in views)
