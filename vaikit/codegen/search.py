"""Schedules the operations under several strategies, and then under the best parts of each."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from vaikit.codegen.operations import EngineOp, Kind
from vaikit.codegen.planning.addresses import assign_addresses
from vaikit.codegen.planning.candidates import CandidateTable
from vaikit.codegen.planning.cascades import Cascade, CascadeChooser, Strategy, cheapest_path
from vaikit.codegen.planning.contention import preferred_groups
from vaikit.codegen.planning.layouts import OpGraph
from vaikit.codegen.planning.residency import choose_residency
from vaikit.codegen.planning.tiles import TileOrder
from vaikit.codegen.scheduling.builder import TaskBuilder
from vaikit.codegen.views import ImageView
from vaikit.errors import MachineCodeError
from vaikit.isa import Engine
from vaikit.records import Progress, no_progress

# The cascade chooser's estimate rests on guesses, and each strategy errs in another direction. They are heuristics,
# tuned on the networks of docs/performance.md. Their order matters, since a large graph gets only the first few.
STRATEGIES = (
    Strategy(),
    Strategy(room=0.8, largest_kept=0.25, traffic_price=0.1, chunk=0.48),  # Free lines let loads run ahead.
    Strategy(room=1.25, chunk=0.25),  # The estimate of bank use counts spare blocks, which a plan can do without.
    Strategy(shares_depthwise=False, chunk=0.48),  # Sharing costs weights, and can put both engines on one bank.
    Strategy(chunk=0.06),  # Small chunks start a layer early, where it waits for its weights.
    Strategy(room=0.6, chunk=0.12),  # Narrow strips start and end sooner.
    Strategy(largest_kept=0.7, traffic_price=0.5, chunk=0.02),  # Traffic is dear, as where weights fill the DDR.
    Strategy(room=0.9, largest_kept=0.1, traffic_price=0.03),  # Traffic is cheap, as where it all hides.
)
# Strategies are tried until this many tasks have been scheduled, so a large graph gets fewer of them.
_TASK_BUDGET = 30_000
_FEWEST_STRATEGIES = 2
_GOOD_ENOUGH = 1.02
# Of two schedules that are nearly as fast, the one with less traffic suffers less from other users of the DDR.
_TRAFFIC_PRICE = 0.08
# Whether two engines can use a bank at once is unknown, so such cycles count in part as lost.
_CONTENTION_PRICE = 0.25
_SQUEEZE = 0.85
_ATTEMPTS = 60

Chooser = Callable[[Sequence[float]], list[Cascade]]


class TilingPlan(NamedTuple):
    cascades: list[Cascade]
    squeeze: list[float]
    """Each operation was planned with this share of its usual room."""


KnownPlans = dict[Hashable, TilingPlan]
"""These are the best plans so far, by the shapes of their graphs."""


class Schedule(NamedTuple):
    plan: TilingPlan
    order: TileOrder
    built: TaskBuilder

    @property
    def cycles(self) -> int:
        """The last task waits for all the others."""
        return self.built.tasks[-1].start + self.built.tasks[-1].cycles

    def costed_cascades(self) -> list[tuple[float, Cascade]]:
        """A cascade's time runs from the end of the one before it."""
        costed, end, clashes = [], 0, self.built.tasks.clashes()
        for cascade, tasks in zip(self.plan.cascades, self.built.tasks_by_cascade(), strict=True):
            start, end = end, max([end, *(task.start + task.cycles for task in tasks)])
            traffic = sum(task.cycles for task in tasks if task.engine in (Engine.LOAD, Engine.SAVE))
            contended = sum(clashes.get(task, 0) for task in tasks)
            costed.append((end - start + _TRAFFIC_PRICE * traffic + _CONTENTION_PRICE * contended, cascade))
        return costed


def best_schedule(graph: OpGraph, progress: Progress = no_progress, known: KnownPlans | None = None) -> Schedule:
    candidates, shapes = CandidateTable(graph), (graph.target, shapes_of(graph.ops))
    known = {} if known is None else known
    if plan := known.get(shapes):
        cascades = [cascade._replace(candidate=candidates.like(cascade.candidate)) for cascade in plan.cascades]
        best = _schedule(candidates, lambda _: cascades, list(plan.squeeze), set())
    else:
        best = _search(candidates, progress)
    if not best:
        raise MachineCodeError(
            f"No tiling fits the banks of a {graph.target.size}. This is a fault in vaikit; please report it."
        )
    known[shapes] = best.plan
    return best


def shapes_of(ops: Sequence[EngineOp]) -> Hashable:
    """Returns all that a plan depends on: everything about the operations but their values and their arithmetic."""
    numbers: dict[object, int] = {}

    def shape(view: ImageView) -> Hashable:
        return numbers.setdefault(view.buffer, len(numbers)), view.buffer.shape, view.buffer.region, view[1:]

    return tuple(
        (
            op.kind,
            op.window,
            op.arithmetic.get("exec_mode"),
            op.parameters and numbers.setdefault(op.parameters, len(numbers)),
            tuple(map(shape, op.reads)),
            tuple(map(shape, op.writes)),
        )
        for op in ops
    )


def _search(candidates: CandidateTable, progress: Progress) -> Schedule | None:
    ops = candidates.graph.ops
    measured: list[tuple[float, Cascade]] = []
    best: tuple[float, Schedule] | None = None
    spent = 0
    seen: set[object] = set()
    # No plan gives the conv engine less than this to do.
    least = sum(op.cycles for op in ops if op.engine == Engine.CONV)

    def choosers() -> Iterator[Chooser]:
        for tried, strategy in enumerate(STRATEGIES):
            if tried < _FEWEST_STRATEGIES or spent < _TASK_BUDGET:
                progress("Generating code", tried, len(STRATEGIES))
                yield CascadeChooser(candidates, strategy).choose
        if best and (mixed := cheapest_path(measured)) != best[1].plan.cascades:
            yield lambda _: mixed

    for choose in choosers():
        if schedule := _schedule(candidates, choose, [1.0] * len(ops), seen):
            spent += len(schedule.built.tasks)
            costed = schedule.costed_cascades()
            measured += costed
            if (cost := sum(cost for cost, _ in costed)) < (best[0] if best else math.inf):
                best = cost, schedule
            if cost < _GOOD_ENOUGH * least:
                break
    progress("Generating code", len(STRATEGIES), len(STRATEGIES))
    return best[1] if best else None


def _schedule(candidates: CandidateTable, choose: Chooser, squeeze: list[float], seen: set[object]) -> Schedule | None:
    """Plans and schedules the graph, unless that leads to a plan in `seen` or to none.

    The room that a cascade needs is only estimated, so those that turn out too large are planned again with less.
    """
    graph, target = candidates.graph, candidates.graph.target
    depths = [target.bank_depth] * target.image_groups
    depths[-1] -= {Kind.ALU, Kind.ELEW} <= {op.kind for op in graph.ops}  # Spacers between those two need a line.
    for _ in range(_ATTEMPTS):
        cascades = choose(squeeze)
        residency = choose_residency(cascades, squeeze, target)
        key = (tuple(cascade._replace(room=0) for cascade in cascades), frozenset(residency.items()))
        if key in seen:
            return None
        order = TileOrder(graph, candidates.twins, cascades, residency)
        crowded = assign_addresses(list(order.live_ranges.values()), preferred_groups(order, target), depths)
        if not crowded:
            seen.add(key)
            built = TaskBuilder(order.tiles, graph.ports, target)
            built.tasks.schedule()
            return Schedule(TilingPlan(cascades, squeeze), order, built)
        for index in crowded:
            for op in range(cascades[index].candidate.first, cascades[index].candidate.stop):
                squeeze[op] *= _SQUEEZE
    return None
