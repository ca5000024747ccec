"""The cost model says what a target's DPU and its host take for each piece of work. Every figure is an estimate.

Lowering, the schedule search, placement and the reports all read it from `Target.costs`, so a model that is changed
with `dataclasses.replace` changes them together.
"""

import math
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from vaikit.arch.host_costs import HostCosts

# The formulas price one instruction for the code generator, and whole columns of them for `isa.estimate`.
Count = TypeVar("Count", int, np.ndarray)


@dataclass(frozen=True)
class DpuCosts:
    """This is the DPU's part of the cost model, in cycles of its clock. docs/dpu.md gives the evidence."""

    compute_startup: int = 32
    """A CONV, ALU or ELEW takes this long before its first line."""
    write_cycles: int = 1
    """A compute engine takes this long to write one bank line, and writes its rows one after another."""
    transfer_startup: int = 45
    """A LOAD or a SAVE takes this long before its first line."""
    ddr_gap: int = 2
    """A LOAD or a SAVE pays this for each gap between its pixels in DDR."""
    ddr_bytes_per_cycle: float = 24
    """The two load ports share this bandwidth."""
    fetch_depth: int = 32
    """This many instructions can queue for one engine."""

    def compute_cycles(self, lines: Count, reads: Count, rows: Count) -> Count:
        """Returns the time of a CONV, ALU or ELEW that writes `lines` lines in each of `rows` rows.

        It reads `reads` lines for each, in all rows at once, and takes as long as the slower of reading and writing.
        """
        writes = rows * self.write_cycles
        return self.compute_startup + lines * (writes + (reads - writes) * (reads > writes))

    def transfer_cycles(self, lines: Count, gaps: Count) -> Count:
        """Returns how long a LOAD or a SAVE of `lines` bank lines, with `gaps` jumps in DDR, holds its port."""
        return self.transfer_startup + lines + self.ddr_gap * gaps

    def loads_cycles(self, count: int, lines: int, gaps: int, size: int) -> int:
        """Returns what `count` LOADs of `size` bytes each add to a stream of loads that keeps both ports busy."""
        return math.ceil(count * max(self.transfer_cycles(lines, gaps) / 2, size / self.ddr_bytes_per_cycle))


@dataclass(frozen=True)
class CostModel:
    """The model says what things cost on one target."""

    dpu: DpuCosts = field(default_factory=DpuCosts)
    host: HostCosts = field(default_factory=HostCosts)
