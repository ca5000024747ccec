"""Chooses bank groups so that the conv and misc engines seldom both read one, or both write one.

Nothing public says whether a bank has a port for each engine. Code that keeps them apart is fast either way.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from vaikit.arch import Target
from vaikit.codegen.planning.tiles import LiveRange, TileOrder
from vaikit.isa import Engine

_ROUNDS = 3

Rivals = dict[LiveRange, dict[LiveRange, float]]


def preferred_groups(order: TileOrder, target: Target) -> dict[LiveRange, int]:
    """Colours the graph of rival live ranges by local search. Those with no rival get no preference."""
    rivals, leaning = _rivals(order.uses)
    # In a chain that alternates between the engines, each reads from one group and writes to the other.
    chosen = {live_range: int(leaning[live_range] < 0) for live_range in rivals}
    for _, live_range in product(range(_ROUNDS), rivals):
        clashes = [0.0] * target.image_groups
        for rival, cycles in rivals[live_range].items():
            clashes[chosen[rival]] += cycles
        if min(clashes) < clashes[chosen[live_range]]:
            chosen[live_range] = clashes.index(min(clashes))
    return chosen


def _rivals(uses: Sequence[dict[tuple[Engine, bool, LiveRange], int]]) -> tuple[Rivals, dict[LiveRange, float]]:
    """Returns the cycles for which two live ranges would clash in one group, and how each leans towards group 0."""
    rivals: Rivals = defaultdict(lambda: defaultdict(float))
    leaning: dict[LiveRange, float] = defaultdict(float)
    for cascade in uses:
        sides: dict[tuple[Engine, bool], dict[LiveRange, int]] = defaultdict(dict)
        for (engine, is_write, live_range), cycles in cascade.items():
            sides[engine, is_write][live_range] = cycles
        duration = max((sum(sides[engine, True].values()) for engine in Engine), default=0)
        for is_write in (False, True):
            conv, misc = sides[Engine.CONV, is_write], sides[Engine.MISC, is_write]
            for one, other in product(conv, misc):
                if one is not other:
                    # Each engine's work is taken to be spread evenly over the cascade's time.
                    overlap = conv[one] * misc[other] / duration
                    rivals[one][other] += overlap
                    rivals[other][one] += overlap
                    leaning[one] += -overlap if is_write else overlap
                    leaning[other] += overlap if is_write else -overlap
    return rivals, leaning
