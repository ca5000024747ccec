"""Nests the model in boxes, each with few enough children for the map to lay out and for a reader to take in."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from vaikit.records import Device, PlacedNode, PlacedSubgraph, TensorInfo
from vaikit.report.page.facts import Facts, Part

MOST_SUBGRAPHS, MOST_NODES, MOST_PORTS = 24, 80, 6
# The time of a layout grows with the ranks that its wires pass, which in a densely connected block are many.
MOST_WIRE = 4000


@dataclass(eq=False)
class Box:
    kind: Literal["model", "subgraph", "node", "fold", "input", "output"]
    device: Device | None
    reads: Sequence[TensorInfo]
    writes: Sequence[TensorInfo]
    children: list["Box"] = field(default_factory=list)
    """They are in running order, between the ports by which tensors enter and leave this box."""
    node: PlacedNode | None = None
    part: Part | None = None

    @property
    def members(self) -> list["Box"]:
        """Returns the children without the ports, and with folds undone."""
        inner = (child for child in self.children if child.kind not in ("input", "output"))
        return [member for child in inner for member in (child.members if child.kind == "fold" else [child])]

    def walk(self) -> Iterator["Box"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def links(self) -> dict[tuple["Box", "Box"], list[TensorInfo]]:
        """Returns the tensors that pass from one child to another."""
        writer: dict[str, Box] = {}
        links = defaultdict(list)
        for child in self.children:
            for tensor in _distinct(child.reads):
                if tensor.name in writer:
                    links[writer[tensor.name], child].append(tensor)
            writer |= {tensor.name: child for tensor in child.writes}
        return links


def outline(facts: Facts) -> Box:
    subgraphs = [_subgraph(subgraph, facts) for subgraph in facts.report.subgraphs]
    read = {tensor.name for box in subgraphs for tensor in box.reads}
    # A recurrent layer's state is not in the model's interface, but it enters and leaves all the same.
    states = (tensor for box in subgraphs for tensor in box.writes if tensor.name not in read)
    inputs = _distinct([*facts.report.inputs, *_from_outside(subgraphs)])
    return _filled(Box("model", None, inputs, _distinct([*facts.report.outputs, *states])), subgraphs, MOST_SUBGRAPHS)


def _subgraph(subgraph: PlacedSubgraph, facts: Facts) -> Box:
    box = Box("subgraph", subgraph.device, subgraph.inputs, subgraph.outputs, part=facts.part_named[subgraph.name])
    return _filled(box, [_node(node, subgraph.device, facts) for node in subgraph.nodes], MOST_NODES)


def _node(node: PlacedNode, device: Device, facts: Facts) -> Box:
    box = Box("node", device, node.inputs, node.outputs, node=node)
    # A loop that calls the DPU is a chain of subgraphs, as the model is.
    body = [_subgraph(step, facts) for step in node.steps] or [_node(inner, device, facts) for inner in node.body]
    if body:
        # A body has names of its own for what it takes and gives.
        box.children = _filled(Box("node", device, _from_outside(body), ()), body, MOST_NODES).children
    return box


def _filled(box: Box, members: list[Box], most: int) -> Box:
    shown = members if len(members) <= most else _folds(members, box.writes, most)
    entries = [Box("input", box.device, (), tensors) for tensors in _ports(box.reads)]
    box.children = [*entries, *shown, *(Box("output", box.device, tensors, ()) for tensors in _ports(box.writes))]
    order = {child: index for index, child in enumerate(box.children)}
    if sum(order[target] - order[source] for source, target in box.links()) > MOST_WIRE:
        return _filled(box, members, len(shown) // 2)
    return box


def _folds(members: list[Box], leaving: Sequence[TensorInfo], most: int) -> list[Box]:
    last_reader = {tensor.name: index for index, member in enumerate(members) for tensor in member.reads}
    last_reader |= {tensor.name: len(members) for tensor in leaving}
    folds = []
    for start, stop in itertools.pairwise(_cuts(members, last_reader, most)):
        run = members[start:stop]
        writes = [tensor for member in run for tensor in member.writes if last_reader.get(tensor.name, 0) >= stop]
        devices = {member.device for member in run}
        fold = Box("fold", devices.pop() if len(devices) == 1 else None, _from_outside(run), writes)
        folds.append(_filled(fold, run, most))
    return folds


def _cuts(members: Sequence[Box], last_reader: dict[str, int], most: int) -> list[int]:
    """Cuts the members into runs of about one length, where few tensors cross, such as at a block's end."""
    changes = [0] * (len(members) + 2)
    for index, member in enumerate(members):
        for tensor in member.writes:
            if last_reader.get(tensor.name, 0) > index:
                changes[index + 1] += 1
                changes[last_reader[tensor.name] + 1] -= 1
    crossing = list(itertools.accumulate(changes))
    runs = min(most, math.ceil(2 * len(members) / most))
    reach = len(members) // runs // 3
    even = (index * len(members) // runs for index in range(1, runs))
    moves = sorted(range(-reach, reach + 1), key=abs)
    return [0, *(min((cut + move for move in moves), key=crossing.__getitem__) for cut in even), len(members)]


def _from_outside(boxes: Sequence[Box]) -> list[TensorInfo]:
    written = {tensor.name for box in boxes for tensor in box.writes}
    return _distinct(tensor for box in boxes for tensor in box.reads if tensor.name not in written)


def _ports(tensors: Sequence[TensorInfo]) -> list[list[TensorInfo]]:
    """Makes a port for each tensor, but the last takes all that are too many."""
    distinct = _distinct(tensors)
    groups = [*([tensor] for tensor in distinct[: MOST_PORTS - 1]), distinct[MOST_PORTS - 1 :]]
    return [group for group in groups if group]


def _distinct(tensors: Iterable[TensorInfo]) -> list[TensorInfo]:
    first: dict[str, TensorInfo] = {}
    for tensor in tensors:
        first.setdefault(tensor.name, tensor)
    return list(first.values())
