"""Random graphs of every operator, on every DPU size: no race, no unproven form, no differing byte."""

from dataclasses import replace

import pytest

from tests.codegen.graphs import TARGETS, random_graph
from tests.codegen.running import assert_exact
from vaikit.arch import UnprovenForm
from vaikit.codegen import search
from vaikit.codegen.planning.cascades import Strategy

# With little room, small graphs are tiled as large ones are.
PLANS = (*search.STRATEGIES, Strategy(room=0.3), Strategy(room=0.1, chunk=0.01), Strategy(room=2, largest_kept=1))


def check(seed, monkeypatch):
    """Only the best schedule is ever written, so each seed forces one strategy to be that."""
    target = TARGETS[seed % len(TARGETS)]
    if seed % 5 == 4:
        target = replace(target, unlocked=frozenset(UnprovenForm))
    monkeypatch.setattr(search, "STRATEGIES", [PLANS[seed % len(PLANS)]])
    assert_exact(random_graph(seed, target), target)


@pytest.mark.parametrize("seed", range(4 * len(TARGETS)))
def test_a_sample(seed, monkeypatch):
    check(seed, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 3100, 100))
def test_thousands(first, monkeypatch):
    for seed in range(first, first + 100):
        check(seed, monkeypatch)
