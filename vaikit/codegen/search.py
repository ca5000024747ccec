"""Schedules the operations under several strategies, and then under the best parts of each."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vaikit.arch import Target
from vaikit.codegen.operations import EngineOp
from vaikit.codegen.planning.addresses import assign_addresses
from vaikit.codegen.planning.candidates import CandidateTable
from vaikit.codegen.planning.cascades import Cascade, CascadeChooser, Strategy, cheapest_path
from vaikit.codegen.planning.layouts import OpGraph
from vaikit.codegen.planning.residency import choose_residency
from vaikit.codegen.planning.tiles import TileOrder
from vaikit.codegen.scheduling.builder import TaskBuilder
from vaikit.codegen.views import Buffer
from vaikit.errors import MachineCodeError
from vaikit.isa import Engine
from vaikit.records import Progress

# The cascade chooser's estimate rests on guesses, and each strategy errs in another direction. They are heuristics,
# tuned on the networks of docs/performance.md. Their order matters, since a large graph gets only the first few.
STRATEGIES = (
    Strategy(),
    Strategy(room=0.8, largest_kept=0.25, traffic_price=0.1, chunk=0.48),  # Free lines let loads run ahead.
    Strategy(room=1.25, chunk=0.25),  # The estimate of bank use counts spare blocks, which a plan can do without.
    Strategy(shares_depthwise=False, chunk=0.48),
    Strategy(chunk=0.06),  # Small chunks start a layer early, where it waits for its weights.
    Strategy(room=0.6, chunk=0.12),
    Strategy(largest_kept=0.7, traffic_price=0.5, chunk=0.02),
    Strategy(room=0.9, largest_kept=0.1, traffic_price=0.03),
)
# Strategies are tried until this many tasks have been scheduled, so a large graph gets fewer of them.
_TASK_BUDGET = 30_000
_FEWEST_STRATEGIES = 2
# Of two schedules that are nearly as fast, the one with less traffic suffers less from other users of the DDR.
_TRAFFIC_PRICE = 0.08
_SQUEEZE = 0.85
_ATTEMPTS = 60

Chooser = Callable[[Sequence[float]], list[Cascade]]


class Schedule(NamedTuple):
    cascades: Sequence[Cascade]
    order: TileOrder
    built: TaskBuilder

    def costed_cascades(self) -> list[tuple[float, Cascade]]:
        """A cascade's time runs from the end of the one before it."""
        costed, end = [], 0
        for cascade, tasks in zip(self.cascades, self.built.tasks_by_cascade(), strict=True):
            start, end = end, max([end, *(task.start + task.cycles for task in tasks)])
            traffic = sum(task.cycles for task in tasks if task.engine in (Engine.LOAD, Engine.SAVE))
            costed.append((end - start + _TRAFFIC_PRICE * traffic, cascade))
        return costed


def best_schedule(ops: Sequence[EngineOp], ports: Sequence[Buffer], target: Target, progress: Progress) -> Schedule:
    graph = OpGraph(ops, target)
    candidates = CandidateTable(graph)
    measured: list[tuple[float, Cascade]] = []
    best: tuple[float, Schedule] | None = None
    spent = 0

    def choosers() -> Iterator[Chooser]:
        for tried, strategy in enumerate(STRATEGIES):
            if tried < _FEWEST_STRATEGIES or spent < _TASK_BUDGET:
                progress("Generating code", tried, len(STRATEGIES))
                yield CascadeChooser(candidates, target, strategy).choose
        if best and (mixed := cheapest_path(measured)) != best[1].cascades:
            yield lambda _: mixed

    for choose in choosers():
        if not (fitted := _fit(graph, candidates, choose)):
            continue
        cascades, order = fitted
        schedule = Schedule(cascades, order, TaskBuilder(order.tiles, ports, target))
        schedule.built.tasks.schedule()
        spent += len(schedule.built.tasks)
        costed = schedule.costed_cascades()
        measured += costed
        if (cost := sum(cost for cost, _ in costed)) < (best[0] if best else math.inf):
            best = cost, schedule
    progress("Generating code", len(STRATEGIES), len(STRATEGIES))
    if not best:
        raise MachineCodeError(
            f"No tiling fits the banks of a {target.size}. This is a fault in vaikit; please report it."
        )
    return best[1]


def _fit(graph: OpGraph, candidates: CandidateTable, choose: Chooser) -> tuple[list[Cascade], TileOrder] | None:
    """The room that a cascade needs is only estimated, so those that turn out too large are planned again with less."""
    squeeze = [1.0] * len(graph.ops)
    for _ in range(_ATTEMPTS):
        cascades = choose(squeeze)
        order = TileOrder(graph, candidates.twins, cascades, choose_residency(cascades, squeeze, graph.target))
        crowded = assign_addresses(list(order.live_ranges.values()), graph.target)
        if not crowded:
            return cascades, order
        for index in crowded:
            for op in range(cascades[index].candidate.first, cascades[index].candidate.stop):
                squeeze[op] *= _SQUEEZE
    return None
