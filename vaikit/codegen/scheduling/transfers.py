"""Makes the LOAD and SAVE instructions that move images between DDR and the banks."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from vaikit.arch import Target
from vaikit.codegen.geometry import MAX_LENGTH, channels_of, groups, pieces
from vaikit.codegen.operations import EngineOp
from vaikit.codegen.planning.tiles import TileOperand
from vaikit.codegen.scheduling.ddr import Ddr
from vaikit.codegen.scheduling.tasks import Emitter, Task, Tasks
from vaikit.codegen.views import ImageView, ceil_div
from vaikit.ir.dpu_graph import Address
from vaikit.isa import Engine, Instruction

_MAX_DDR_JUMP = 1 << 16

Fields = dict[str, int]


class Burst(NamedTuple):
    """A burst is `transfers` like transfers to or from different banks, each of so many lines, DDR gaps and bytes."""

    transfers: int
    lines: int
    gaps: int
    size: int


def add_loads(tasks: Tasks, burst: Burst, after: Sequence[Task], emit: Emitter, op: EngineOp) -> Task:
    """Adds a task for some loads. It ends a little after it has made way for the next."""
    costs = op.target.costs.dpu
    holding = costs.loads_cycles(*burst)
    on_ports = ceil_div(burst.transfers, 2) * costs.transfer_cycles(burst.lines, burst.gaps)
    in_ddr = costs.transfer_startup + int(burst.transfers * burst.size / costs.ddr_bytes_per_cycle)
    task = tasks.add(Engine.LOAD, max(holding, on_ports, in_ddr), after, emit, op.step)
    task.overlap = task.cycles - holding
    return task


def image_burst(view: ImageView, rows: int, target: Target) -> Burst:
    size = (view.columns - 1) * min(view.column_stride, view.channels) + view.channels
    return Burst(rows, view.columns * groups(view, target), view.gaps, size)


def row_loads(
    source: Address, count: int, size: int, jump: int, bank: int, line: int, pitch: int, target: Target
) -> list[Instruction]:
    """Loads `count` pixels of `size` bytes that start `jump` bytes apart in DDR."""
    loads = []
    for run, fields in _ddr_runs(source, range(count), size, jump, "jump_read"):
        first_line = (line + run.start * pitch) % target.bank_depth
        fields |= {"bank_id": bank, "bank_addr": first_line, "jump_write": pitch if len(run) > 1 else 1}
        loads.append(Instruction("LOAD", fields))
    return loads


def image_loads(
    view: ImageView, held: TileOperand, rows: Sequence[int], which: range, ddr: Ddr, target: Target
) -> list[Instruction]:
    """Loads the channel groups `which` of some rows, across the whole strip."""
    columns, pitch = held.strip.columns, held.strip.layout.pitch
    part = view.part(channels=channels_of(which, view, target))
    loads = []
    for row in _across_banks(rows, held):
        present = _common(view.present_columns(row), columns)
        for run, fields in _ddr_runs(ddr.start(part, row), present, part.channels, part.column_stride, "jump_read"):
            bank, line = held.place(row, run.start, which.start)
            fields |= {"bank_id": bank, "bank_addr": line, "jump_write": pitch}
            loads.append(Instruction("LOAD", fields | _masks(part, run, target)))
        if view.fill is None:
            continue
        ends = (range(columns.start, present.start), range(present.stop, columns.stop)) if present else (columns,)
        for absent in ends:
            if size := len(absent) * part.channels:
                filler = ddr.constants.address((view.fill, size), partial(np.full, size, view.fill))
                bank, line = held.place(row, absent.start, which.start)
                loads += row_loads(filler, len(absent), part.channels, part.channels, bank, line, pitch, target)
    return loads


def image_saves(view: ImageView, held: TileOperand, rows: range, columns: range, ddr: Ddr) -> list[Instruction]:
    saves = []
    for row in _across_banks(rows, held):
        present = _common(view.present_columns(row), columns)
        for run, fields in _ddr_runs(ddr.start(view, row), present, view.channels, view.column_stride, "jump_write"):
            bank, line = held.place(row, run.start, 0)
            fields |= {"bank_id": bank, "bank_addr": line, "jump_read": held.strip.layout.pitch}
            saves.append(Instruction("SAVE", fields))
    return saves


def _across_banks(rows: Sequence[int], held: TileOperand) -> list[int]:
    """Keeps apart rows that share a bank, since only transfers with different banks use both ports at once."""
    return sorted(rows, key=lambda row: row % held.strip.layout.rows_per_bank)


def _common(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _ddr_runs(start: Address, pixels: range, size: int, jump: int, jump_field: str) -> Iterator[tuple[range, Fields]]:
    """Cuts a row into instructions, and yields each one's pixels with the fields of its side in DDR."""
    for run in pieces(pixels, 1 if jump > _MAX_DDR_JUMP else MAX_LENGTH):
        address = {"reg_id": start.region, "ddr_addr": start.offset + run.start * jump}
        yield run, address | {"length": len(run), "channel": size, jump_field: jump if len(run) > 1 else size}


def _masks(view: ImageView, run: range, target: Target) -> Fields:
    """Zeroes the bytes that an augmented load takes from before and after its row."""
    if not view.row_bounds:
        return {}
    start, stop = (bound - view.offset - run.start * view.column_stride for bound in view.row_bounds)
    jump = view.column_stride or view.channels
    masks = {"pad_start": max(0, start)}
    first_masked = max(0, ceil_div(stop - view.channels + 1, jump))
    if first_masked < len(run):
        kept = stop - first_masked * jump
        masks |= {"pad_idx": len(run) - first_masked, "pad_end": groups(view, target) * target.channel_parallel - kept}
    return masks
