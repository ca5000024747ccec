"""Runs and checks DPU machine code.

Nothing here sees the graph or the code generator. It states the DPU's limits and arithmetic again on purpose, so that
a mistake in `constraints` or `ir` cannot pass its own check.
"""

from vaikit.sim.simulator import Simulator, simulate
from vaikit.sim.unproven import forms_used
from vaikit.sim.verifier import check_program, forms_of, risky_forms

__all__ = ["Simulator", "check_program", "forms_of", "forms_used", "risky_forms", "simulate"]
