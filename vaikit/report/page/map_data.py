"""Words all that the map's script shows, so that the script only lays it out."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vaikit.records import PlacedNode, Reason, TensorInfo, main_layer
from vaikit.report.causes import cpu_causes
from vaikit.report.figures import (
    byte_size,
    compact,
    count,
    decibels,
    describe_share,
    duration,
    fine_share,
    int8_bytes,
    shape_text,
    some,
)
from vaikit.report.page.facts import Facts, Part
from vaikit.report.page.outline import MOST_SUBGRAPHS, Box, outline
from vaikit.runtime import printable

Json = dict[str, Any]

_DOT = " \N{MIDDLE DOT} "
_NOTABLE_HARM = 0.05


class MapData:
    """Boxes are known by number, never by name. The whole model is box 0."""

    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self.boxes = {box: number for number, box in enumerate(outline(facts).walk())}
        on_dpu = [part.subgraph for part in facts.parts if part.on_dpu]
        self._at_dpu = {tensor.name for subgraph in on_dpu for tensor in (*subgraph.inputs, *subgraph.outputs)}
        self._tensors: dict[tuple[str, str], int] = {}
        self._reasons: dict[Reason, int] = {}
        self._rewrites_of_layer: dict[str, list[int]] = defaultdict(list)
        for number, group in enumerate(facts.rewrites):
            for layer in group.layers:
                self._rewrites_of_layer[layer].append(number)

        self.of_subgraph = {box.part.subgraph.name: number for box, number in self.boxes.items() if box.part}
        self.of_node = {box.node.name: number for box, number in self.boxes.items() if box.node}
        self.of_layer = self.of_layers_among(facts.all_nodes)

    def of_layers_among(self, nodes: Sequence[PlacedNode]) -> dict[str, int]:
        """Returns for each layer of these nodes the box of the one that does most of its work."""
        by_work = sorted(nodes, key=lambda node: -node.macs)[::-1]
        return {layer: self.of_node[node.name] for node in by_work for layer in node.layers or (node.name,)}

    def document(self) -> Json:
        boxes = [{key: value for key, value in self._described(box).items() if value} for box in self.boxes]
        reasons = [(each.cause, each.rule, each.found, each.remedy) for each in self._reasons]
        rewrites = [(group.description, group.exact) for group in self._facts.rewrites]
        return _printable({"boxes": boxes, "tensors": list(self._tensors), "reasons": reasons, "rewrites": rewrites})

    def _described(self, box: Box) -> Json:
        if box.node:
            own = self._node(box.node, box.device == "DPU")
        elif box.part:
            own = self._subgraph(box.part)
        elif box.kind == "fold":
            own = self._fold(box.members)
        else:
            own = _port([*box.reads, *box.writes])
        label = self._facts.short(own["title"])
        return own | {
            "label": label if label != own["title"] else "",
            "kind": box.kind,
            "device": box.device,
            "reads": self._tensor_numbers(box.reads, box.device == "DPU"),
            "writes": self._tensor_numbers(box.writes, box.device == "DPU"),
            "children": [self.boxes[child] for child in box.children],
            "links": [self._link(box, *ends, tensors) for ends, tensors in box.links().items()],
        }

    def _link(self, owner: Box, source: Box, target: Box, tensors: Sequence[TensorInfo]) -> Json:
        link: Json = {"from": self.boxes[source], "to": self.boxes[target]}
        if owner.device is None:
            at_dpu = self._at_dpu if "fold" in (source.kind, target.kind) else ()
            on_dpu = "DPU" in (source.device, target.device)
            sizes = [_bytes_of(tensor, on_dpu or tensor.name in at_dpu) for tensor in tensors]
            what = shape_text(tensors[0]) if len(tensors) == 1 else count(len(tensors), "tensor")
            link["label"] = what if None in sizes else what + _DOT + byte_size(sum(filter(None, sizes)))
            link["names"] = some([tensor.name for tensor in tensors], 8)
        return link

    def _node(self, node: PlacedNode, on_dpu: bool) -> Json:
        facts = self._facts
        rows = [
            ("Operator", node.op),
            ("Node", "" if node.name == _label(node) else node.name),
            ("MACs", self._macs(node.macs)),
            ("Time", "" if on_dpu else self._time(node.ms)),
            ("Iterations", f"at most {node.iterations:,}" if node.iterations else ""),
        ]
        if node.name in facts.steps:
            step, calls = facts.steps[node.name]
            rows.append(("Busy cycles", f"{step.busy_cycles * calls:,}, estimated"))
            rows.append(("Bound by", step.bound if step.busy_cycles else ""))
        if error := facts.errors.get(node.name):
            rows.append(("SQNR", f"{decibels(error.sqnr_db)}; alone {decibels(error.own_sqnr_db)}"))
            rows.append(("Clipped", f"{fine_share(error.clipped_share)} of its values"))
            rows.append(("For less error", error.remedy if error.harm_share >= _NOTABLE_HARM else ""))
        size = count(len(node.body), "node") if node.body else ", ".join(map(shape_text, node.outputs[:2]))
        return {
            "title": _label(node),
            "lines": [node.op + _DOT + size],
            "name": node.name,
            "op": node.op,
            "ms": float(f"{node.ms:.3g}"),
            "layers": node.layers,
            "facts": [row for row in rows if row[1]],
            "constants": self._tensor_numbers(node.constants, on_dpu),
            "reasons": _numbered(self._reasons, node.reasons),
            "rewrites": sorted({rule for layer in node.layers for rule in self._rewrites_of_layer.get(layer, ())}),
        }

    def _subgraph(self, part: Part) -> Json:
        nodes, calls = part.subgraph.nodes, part.subgraph.calls
        rows = [
            ("Nodes", _census(nodes, 8)),
            ("MACs", self._macs(part.macs)),
            ("Calls", f"{calls:,} in each run" if part.on_dpu else ""),
            ("Time", self._time(part.time.own_ms)),
            ("Its calls", self._time(part.time.calls_ms)),
            ("Conversions", self._time(part.time.conversions_ms)),
            ("On this host", f"{duration(part.host_ms)}, measured" if part.host_ms else ""),
        ]
        if part.program:
            rows.append(("Cycles", f"{part.program.cycles:,} a call"))
            rows.append(("DDR traffic", f"{byte_size(part.program.ddr_bytes)} a call"))
        if part.is_too_small:
            rows.append(("Too small", f"The CPU would take about {duration(part.time.on_cpu_ms)}."))
        reasons = [cause.reason for cause in cpu_causes([part.subgraph])]
        work = f"{describe_share(self._facts.mac_share(part.macs))} of MACs" if part.macs else ""
        return {
            "title": part.subgraph.name,
            "aside": duration(part.total_ms) if part.total_ms else "",
            "lines": [
                _DOT.join(filter(None, [count(len(nodes), "node"), work, f"{calls:,} calls" if calls > 1 else ""])),
                reasons[0].cause if reasons else _census(nodes, 3),
            ],
            "facts": [row for row in rows if row[1]],
            "reasons": _numbered(self._reasons, reasons),
        }

    def _fold(self, members: Sequence[Box]) -> Json:
        parts = [member.part for member in members if member.part]
        nodes = [node for part in parts for node in part.subgraph.nodes]
        nodes += [member.node for member in members if member.node]  # The members are all subgraphs, or all nodes.
        on_dpu = sum(part.on_dpu for part in parts)
        title = count(len(nodes), "node")
        if parts:
            title = f"{on_dpu:,} DPU and {count(len(parts) - on_dpu, 'CPU subgraph')}"
        return {
            "title": title,
            "devices": [part.subgraph.device for part in parts[:MOST_SUBGRAPHS]],
            "lines": [f"from {self._facts.short(_label(nodes[0]))}", f"to {self._facts.short(_label(nodes[-1]))}"],
            "facts": [("Nodes", _census(nodes, 8)), ("MACs", self._macs(sum(node.macs for node in nodes)) or "0")],
        }

    def _time(self, ms: float) -> str:
        return f"{duration(ms)} ({describe_share(self._facts.time_share(ms))}), estimated" if ms else ""

    def _macs(self, macs: int) -> str:
        return f"{compact(macs)} ({describe_share(self._facts.mac_share(macs))})" if macs else ""

    def _tensor_numbers(self, tensors: Iterable[TensorInfo], on_dpu: bool) -> list[int]:
        return _numbered(self._tensors, [(tensor.name, _tensor_text(tensor, on_dpu)) for tensor in tensors])


def _numbered(numbers: dict[Any, int], things: Iterable[Any]) -> list[int]:
    """Returns each thing's number, which it gets at its first mention. The page then holds it once, for all boxes."""
    return [numbers.setdefault(thing, len(numbers)) for thing in things]


def _label(node: PlacedNode) -> str:
    return main_layer(node.name, node.layers) or node.op


def _port(tensors: Sequence[TensorInfo]) -> Json:
    if len(tensors) != 1:
        return {"title": count(len(tensors), "tensor")}
    return {"title": tensors[0].name, "lines": [shape_text(tensors[0])]}


def _census(nodes: Iterable[PlacedNode], most: int) -> str:
    """Says how many there are of each operator, the heaviest first."""
    ops = Counter(node.op for node in sorted(nodes, key=lambda node: -node.macs)).items()
    counts = [f"{number:,} {op}" for op, number in ops]
    return ", ".join(counts[:most]) + ("\N{HORIZONTAL ELLIPSIS}" if len(counts) > most else "")


def _bytes_of(tensor: TensorInfo, on_dpu: bool) -> int | None:
    if on_dpu:
        return int8_bytes([tensor]) or None
    try:
        return tensor.size and tensor.size * np.dtype(tensor.dtype).itemsize
    except TypeError:
        return None


def _tensor_text(tensor: TensorInfo, on_dpu: bool) -> str:
    size = _bytes_of(tensor, on_dpu)
    position = "" if tensor.position is None else f"position {tensor.position}"
    words = [shape_text(tensor), "int8" if on_dpu else tensor.dtype, byte_size(size) if size else "", position]
    return _DOT.join(filter(None, words))


def _printable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _printable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_printable(item) for item in value]
    return printable(value) if isinstance(value, str) and not value.isprintable() else value
