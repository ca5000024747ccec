"""Reads each fixed-point operator of a DPU subgraph as vaikit's operators, with the same bytes."""

from vaikit.vitis.to_dpu import arithmetic, movement
from vaikit.vitis.to_dpu.call import DpuCall
from vaikit.vitis.to_dpu.steps import StepBuilder

__all__ = ["READERS", "DpuCall", "StepBuilder"]

# By operator type, less its "-fix".
READERS = arithmetic.READERS | movement.READERS
