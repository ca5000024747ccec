"""Schedules the layers under several strategies, and then under the best parts of each."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from vaikit.arch import Target
from vaikit.codegen.layers import Layer
from vaikit.codegen.planning.allocation import allocate
from vaikit.codegen.planning.cascades import Cascade, CascadeChooser, Strategy, cheapest_path
from vaikit.codegen.planning.frames import Layout
from vaikit.codegen.planning.residency import choose_stays
from vaikit.codegen.planning.spans import Spans
from vaikit.codegen.planning.visits import Tour
from vaikit.codegen.scheduling.builder import TaskBuilder
from vaikit.codegen.views import Buffer
from vaikit.errors import MachineCodeError
from vaikit.records import Progress

STRATEGIES = (
    Strategy(),
    Strategy(shares_depthwise=False, chunk=0.48),
    Strategy(room=1.25, chunk=0.25),
    Strategy(room=0.8, largest_kept=0.25, traffic_price=0.1),
)
_SQUEEZE = 0.85
_ATTEMPTS = 60


class Schedule(NamedTuple):
    cycles: int
    cascades: Sequence[Cascade]
    built: TaskBuilder

    def timed_cascades(self) -> Iterator[tuple[float, Cascade]]:
        lasts = self.built.last_of_cascade.values()
        ends = accumulate((task.start + task.cycles for task in lasts), max, initial=0)
        return ((end - start, cascade) for (start, end), cascade in zip(pairwise(ends), self.cascades, strict=True))


def best_schedule(layers: Sequence[Layer], ports: Sequence[Buffer], target: Target, progress: Progress) -> Schedule:
    layout = Layout(layers, target)
    spans = Spans(layout)
    timed: list[tuple[float, Cascade]] = []
    best: Schedule | None = None
    choosers: list[Callable[[Sequence[float]], list[Cascade]]] = [
        *(CascadeChooser(spans, target, strategy).choose for strategy in STRATEGIES),
        lambda _: cheapest_path(timed),
    ]
    for done, choose in enumerate(choosers):
        progress("Generating code", done, len(choosers))
        if not (fitted := _fit(layout, spans, choose)):
            continue
        cascades, tour = fitted
        built = TaskBuilder(tour.visits, ports, target)
        schedule = Schedule(built.tasks.schedule(), cascades, built)
        timed += schedule.timed_cascades()
        best = schedule if not best or schedule.cycles < best.cycles else best
    progress("Generating code", len(choosers), len(choosers))
    if not best:
        raise MachineCodeError(
            f"No tiling fits the banks of a {target.size}. This is a fault in vaikit; please report it."
        )
    return best


def _fit(
    layout: Layout, spans: Spans, choose: Callable[[Sequence[float]], list[Cascade]]
) -> tuple[list[Cascade], Tour] | None:
    """The room that a cascade needs is only estimated, so those that turn out too large are planned again with less."""
    squeeze = [1.0] * len(layout.layers)
    for _ in range(_ATTEMPTS):
        cascades = choose(squeeze)
        tour = Tour(layout, spans.twins, cascades, choose_stays(cascades, squeeze, layout.target))
        crowded = allocate(list(tour.stays.values()), layout.target)
        if not crowded:
            return cascades, tour
        for index in crowded:
            for layer in range(cascades[index].span.first, cascades[index].span.stop):
                squeeze[layer] *= _SQUEEZE
    return None
