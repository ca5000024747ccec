"""Sums up what each run of consecutive operations would need if it went down the image together, stripe by stripe."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from vaikit.codegen.geometry import load_cycles, transfer_cycles
from vaikit.codegen.operations import EngineOp
from vaikit.codegen.planning.layouts import BankLayout, OpGraph
from vaikit.codegen.planning.sharing import twin_of
from vaikit.codegen.views import ImageView, ceil_div
from vaikit.isa import Engine

_MAX_OPS = 20
_MAX_OPS_WITH_STREAMED_WEIGHTS = 4


class Cycles(NamedTuple):
    """Each further strip repeats some start-ups, and some columns at its edge."""

    whole: float = 0
    per_cut: float = 0

    def plus(self, other: "Cycles") -> "Cycles":
        return Cycles(self.whole + other.whole, self.per_cut + other.per_cut)

    def at(self, strips: int) -> float:
        return self.whole + (strips - 1) * self.per_cut


class Reach(NamedTuple):
    """A layout's users lie some stripes ahead of the last operation, and some columns beyond its strip."""

    front: int
    tail: int
    halo: int

    def joined(self, other: "Reach | None") -> "Reach":
        other = other or self
        return Reach(max(self.front, other.front), min(self.tail, other.tail), max(self.halo, other.halo))

    def blocks(self, layout: BankLayout) -> int:
        return 1 + ceil_div(self.front, layout.rows_per_bank) - self.tail // layout.rows_per_bank


class Crossing(NamedTuple):
    """An image enters or leaves the candidate."""

    layout: BankLayout
    engine: Engine
    cycles: Cycles
    can_stay: bool
    """Its other end uses the same layout, so it could stay in the banks."""


class Workload(NamedTuple):
    conv: Cycles = Cycles()
    misc: Cycles = Cycles()
    weight_lines: int = 0
    weight_cycles: int = 0
    streamed_weights: tuple[tuple[int, int], ...] = ()
    """For each convolution, its stripes and the cycles that loading its weights takes."""

    def plus(self, other: "Workload") -> "Workload":
        return Workload(
            self.conv.plus(other.conv),
            self.misc.plus(other.misc),
            self.weight_lines + other.weight_lines,
            self.weight_cycles + other.weight_cycles,
            self.streamed_weights + other.streamed_weights,
        )

    def with_halo(self, halo: int, columns: int) -> "Workload":
        """Adds the columns that neighbouring strips both compute."""
        conv, misc = (Cycles(whole, per_cut + whole * halo / columns) for whole, per_cut in (self.conv, self.misc))
        return self._replace(conv=conv, misc=misc)


class BankUse(NamedTuple):
    """Strips divide some lines of the image banks, and each strip needs the others in full."""

    divisible: int = 0
    fixed: int = 0

    def strips(self, room: float) -> int | None:
        if self.divisible <= room:
            return 1
        return ceil_div(self.divisible, int(room) - self.fixed) if int(room) > self.fixed else None


@dataclass(frozen=True, eq=False)
class CascadeCandidate:
    """The operations from `first` up to `stop` could form a cascade, with these needs."""

    first: int
    stop: int
    stripes: int
    columns: int
    work: Workload
    depthwise: Workload
    """The part of `work` that the conv engine could take over, on both engines."""
    layouts: dict[BankLayout, Reach]
    crossings: tuple[Crossing, ...]
    _needs: dict[tuple[int, int], "BankNeeds"] = field(default_factory=dict)

    def needs(self, batch: int, spare: int = 1) -> "BankNeeds":
        """Returns what it takes of the banks. A spare block of each layout lets its writer run ahead."""
        if (batch, spare) not in self._needs:
            held, divisible, fixed, largest = {}, 0, 0, BankUse()
            for layout, reach in self.layouts.items():
                under_window = reach.blocks(layout)
                held[layout] = blocks = min(layout.blocks, under_window + batch - 1 + spare)
                block, edge = layout.block_lines, layout.column_lines * (reach.halo + 1)
                divisible, fixed = divisible + blocks * block, fixed + blocks * edge
                together = blocks if under_window > 1 else 1
                if together * block >= largest.divisible:
                    largest = max(largest, BankUse(together * block, together * edge))
            self._needs[batch, spare] = BankNeeds(held, BankUse(divisible, fixed), largest)
        return self._needs[batch, spare]


class BankNeeds(NamedTuple):
    held: dict[BankLayout, int]
    """So many blocks of each layout are in the banks at once."""
    in_all: BankUse
    largest: BankUse
    """This is the most that has to lie in a single bank group."""


class CandidateTable:
    """The table holds every cascade candidate of a graph, by the index at which it stops."""

    def __init__(self, graph: OpGraph) -> None:
        self.graph = graph
        self.twins = {op: twin for op in graph.ops if (twin := twin_of(op, graph))}
        self.work = {op: _work(op) for op in (*graph.ops, *self.twins.values())}
        self.ending = {stop: list(_Growth(self, stop)) for stop in range(1, len(graph.ops) + 1)}

    def like(self, other: CascadeCandidate) -> CascadeCandidate:
        """Returns the candidate with the same operations as one from another graph of the same shapes."""
        return self.ending[other.stop][other.stop - 1 - other.first]


class _Growth:
    """Yields the candidates that stop at one index, each one operation longer at its front than the last.

    Going backwards, an operation's readers are known before it is, and so is how far ahead of them it has to run.
    """

    def __init__(self, table: CandidateTable, stop: int) -> None:
        self._graph, self._twins, self._work_of, self._stop = table.graph, table.twins, table.work, stop
        self._layouts: dict[BankLayout, Reach] = {}
        self._loads: dict[tuple[BankLayout, ImageView], tuple[Crossing, list[EngineOp]]] = {}
        self._saves: list[Crossing] = []
        self._work = self._depthwise = Workload()

    def __iter__(self) -> Iterator[CascadeCandidate]:
        graph, stop, target = self._graph, self._stop, self._graph.target
        most_stripes, columns = 1, graph.ops[stop - 1].output.columns
        for first in reversed(range(max(0, stop - _MAX_OPS), stop)):
            op = graph.ops[first]
            inside = [reading for reading in graph.readers[op] if graph.index[reading.op] < stop]
            if not all(graph.hands_over(op, reading) for reading in inside):
                return  # Its result reaches a reader only through DDR, which ends a cascade.
            lead, halo = self._add_output(op, len(inside))
            self._add_work(op, halo)
            if self._work.weight_lines > target.bank_depth and stop - first > _MAX_OPS_WITH_STREAMED_WEIGHTS:
                return  # Weights that overfill the banks are loaded again for each stripe, so this never pays.
            self._add_inputs(op, _input_reach(op, lead, halo))
            crossings = (*self._saves, *(crossing for crossing, _ in self._loads.values()))
            most_stripes = max(most_stripes, op.stripes)
            layouts = dict(self._layouts)
            yield CascadeCandidate(first, stop, most_stripes, columns, self._work, self._depthwise, layouts, crossings)

    def _add_output(self, op: EngineOp, readers_inside: int) -> tuple[int, int]:
        """Returns how many stripes ahead of the last operation this one runs, and how many columns wider."""
        graph, target = self._graph, self._graph.target
        layout = graph.output[op].layout
        lead, _, halo = self._layouts[layout] if readers_inside else Reach(0, 0, 0)
        self._layouts[layout] = Reach(lead, lead, halo).joined(self._layouts.get(layout))
        if graph.is_always_saved(op) or readers_inside < len(graph.readers[op]):
            whole = len(op.writes) * transfer_cycles(op.output, target)
            cycles = Cycles(whole, op.output.rows * target.costs.dpu.transfer_startup / 2)
            self._saves.append(Crossing(layout, Engine.SAVE, cycles, not graph.is_always_saved(op)))
        return lead, halo

    def _add_work(self, op: EngineOp, halo: int) -> None:
        own = self._work_of[op].with_halo(halo, op.output.columns)
        self._work = self._work.plus(own)
        if twin := self._twins.get(op):
            both = self._work_of[twin].with_halo(halo, op.output.columns)._replace(misc=own.misc)
            self._depthwise = self._depthwise.plus(both)

    def _add_inputs(self, op: EngineOp, reach: Reach) -> None:
        graph, target = self._graph, self._graph.target
        for view, (layout, _), sources in zip(op.inputs, graph.inputs[op], graph.sources[op], strict=False):
            self._layouts[layout] = reach.joined(self._layouts.get(layout))
            whole = load_cycles(view, target)
            per_cut = view.rows * target.costs.dpu.transfer_startup / 2 + whole * reach.halo / view.columns
            can_stay = bool(sources) and all(graph.output[source].layout is layout for source in sources)
            self._loads[layout, view] = (Crossing(layout, Engine.LOAD, Cycles(whole, per_cut), can_stay), sources)
        # An image needs no load once all of its writers have joined the candidate.
        first = graph.index[op]
        self._loads = {key: load for key, load in self._loads.items() if not load[1] or graph.index[load[1][0]] < first}


def _work(op: EngineOp) -> Workload:
    cycles = Cycles(op.cycles, op.cycles_in_strips(2) - op.cycles)
    if op.engine == Engine.MISC:
        return Workload(misc=cycles)
    return Workload(cycles, Cycles(), op.weight_lines * op.groups, op.weight_cycles, ((op.stripes, op.weight_cycles),))


def _input_reach(op: EngineOp, lead: int, halo: int) -> Reach:
    (height, width), (down, across), top, _ = op.window
    below = ceil_div(max(0, height - top - down), op.target.pixel_parallel)
    above = ceil_div(max(0, top), op.target.pixel_parallel)
    return Reach(lead * down + below, lead * down - above, max(0, halo * across + width - across))
