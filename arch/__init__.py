"""This package describes the DPU configurations that vaikit compiles for, and the ways to name one."""

from vaikit.arch.boards import BOARDS, Board
from vaikit.arch.costs import CostModel, DpuCosts
from vaikit.arch.forms import UnprovenForm
from vaikit.arch.host_costs import HostCosts
from vaikit.arch.resolve import resolve_target
from vaikit.arch.target import Target

__all__ = ["BOARDS", "Board", "CostModel", "DpuCosts", "HostCosts", "Target", "UnprovenForm", "resolve_target"]
