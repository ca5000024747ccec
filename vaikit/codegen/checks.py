"""Checks what must hold after each stage of code generation, so that a fault is reported where it arises.

The finished machine code is checked again, independently, by `vaikit.sim`.
"""

from collections.abc import Iterable, Sequence

from vaikit.arch import Target
from vaikit.codegen.operations import EngineOp, producers_of
from vaikit.codegen.planning.tiles import LiveRange
from vaikit.codegen.scheduling.tasks import Task
from vaikit.errors import MachineCodeError
from vaikit.ir.dpu_graph import OUTPUT_REGION, WORKSPACE_REGION


def check_lowered(ops: Sequence[EngineOp]) -> None:
    """Every operation fits an engine, and reads only inputs, constants and what an earlier one wrote."""
    for op, producers in producers_of(ops).items():
        _require(op.fits_banks, "Lowering left too large a window")
        for view, sources in zip(op.reads, producers, strict=True):
            is_computed = view.buffer.region in (WORKSPACE_REGION, OUTPUT_REGION)
            _require(bool(sources) or not is_computed, "Lowering reads an image before it is written")


def check_planned(live_ranges: Iterable[LiveRange], target: Target) -> None:
    """Every block lies inside its banks, and shares no line with another that is in use at the same time."""
    busy_until = [[0] * target.bank_depth for _ in range(target.image_groups)]
    blocks = [(block, live_range.block_lines) for live_range in live_ranges for block in live_range.blocks]
    for block, size in sorted(blocks, key=lambda pair: pair[0].start):
        lines = slice(block.address, block.address + size)
        _require(lines.stop <= target.bank_depth, "Planning put a block outside its bank")
        _require(max(busy_until[block.bank_group][lines]) <= block.start, "Planning put two live blocks in one place")
        busy_until[block.bank_group][lines] = [block.end] * size


def check_scheduled(tasks: Iterable[Task]) -> None:
    """Every task starts after those that it waits for have ended."""
    in_order = all(earlier.start + earlier.cycles <= task.start for task in tasks for earlier in task.after)
    _require(in_order, "Scheduling started a task too early")


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise MachineCodeError(f"{fault}. This is a fault in vaikit; please report it.")
