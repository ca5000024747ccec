"""Runs and checks DPU machine code.

Nothing here sees the graph or the code generator. It states the DPU's limits and arithmetic again on purpose, so that
a mistake in `constraints` or `ir` cannot pass its own check.
"""

from vaikit.sim.checks import check_program
from vaikit.sim.races import find_races
from vaikit.sim.simulator import Simulator, simulate
from vaikit.sim.verifier import find_unproven_forms

__all__ = ["Simulator", "check_program", "find_races", "find_unproven_forms", "simulate"]
