"""Makes the LOAD and SAVE instructions that move images between DDR and the banks."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from vaikit.arch import Target
from vaikit.codegen.geometry import MAX_LENGTH, groups, pieces
from vaikit.codegen.planning.tiles import TileOperand
from vaikit.codegen.scheduling.ddr import Ddr
from vaikit.codegen.scheduling.tasks import Emitter, Task, Tasks
from vaikit.codegen.views import ImageView, ceil_div
from vaikit.ir.dpu_graph import Address
from vaikit.isa import Engine, Instruction

_MAX_DDR_JUMP = 1 << 16


class Burst(NamedTuple):
    """A burst is `transfers` like transfers to or from different banks, each of so many lines, DDR gaps and bytes."""

    transfers: int
    lines: int
    gaps: int
    size: int


def add_loads(tasks: Tasks, burst: Burst, after: Sequence[Task], emit: Emitter, step: int, target: Target) -> Task:
    """Adds a task for some loads. It ends a little after it has made way for the next."""
    costs = target.costs.dpu
    holding = costs.loads_cycles(*burst)
    on_ports = ceil_div(burst.transfers, 2) * costs.transfer_cycles(burst.lines, burst.gaps)
    in_ddr = costs.transfer_startup + int(burst.transfers * burst.size / costs.ddr_bytes_per_cycle)
    task = tasks.add(Engine.LOAD, max(holding, on_ports, in_ddr), after, emit, step)
    task.overlap = task.cycles - holding
    return task


def image_burst(view: ImageView, rows: int, target: Target) -> Burst:
    gaps = (view.columns - 1) * (view.column_stride > view.channels)
    size = (view.columns - 1) * min(view.column_stride, view.channels) + view.channels
    return Burst(rows, view.columns * groups(view, target), gaps, size)


def place(held: TileOperand, row: int, column: int, group: int, target: Target) -> tuple[int, int]:
    """Returns the bank and the line, not yet wrapped, of one group of a pixel's channels."""
    strip, layout = held.strip, held.strip.layout
    turn, stacked = divmod(row, layout.rows_per_bank)
    number, bank = divmod(turn, target.pixel_parallel)
    block = strip.blocks[number]
    pixel = stacked * len(strip.columns) + column - strip.columns.start
    return (
        block.bank_group * target.pixel_parallel + bank,
        block.address + pixel * layout.pitch + held.first_group + group,
    )


def row_loads(
    source: Address, count: int, size: int, jump: int, bank: int, line: int, pitch: int, target: Target
) -> list[Instruction]:
    """Loads `count` pixels of `size` bytes that start `jump` bytes apart in DDR."""
    return [
        Instruction(
            "LOAD",
            {
                "reg_id": source.region,
                "ddr_addr": source.offset + part.start * jump,
                "jump_read": jump if len(part) > 1 else size,
                "channel": size,
                "length": len(part),
                "bank_id": bank,
                "bank_addr": (line + part.start * pitch) % target.bank_depth,
                "jump_write": pitch if len(part) > 1 else 1,
            },
        )
        for part in pieces(range(count), 1 if jump > _MAX_DDR_JUMP else MAX_LENGTH)
    ]


def image_loads(
    view: ImageView, held: TileOperand, rows: Sequence[int], which: range, ddr: Ddr, target: Target
) -> list[Instruction]:
    """Loads the channel groups `which` of some rows, across the whole strip."""
    lanes, columns, pitch = target.channel_parallel, held.strip.columns, held.strip.layout.pitch
    part = view.part(channels=range(which.start * lanes, min(which.stop * lanes, view.channels)))
    loads = []
    for row in _across_banks(rows, held):
        present = _common(view.present_columns(row), columns)
        for run, fields in _row_transfers(part, row, present, ddr):
            bank, line = place(held, row, run.start, which.start, target)
            fields |= {"jump_read": fields.pop("jump"), "bank_id": bank, "bank_addr": line, "jump_write": pitch}
            loads.append(Instruction("LOAD", fields | _masks(part, run, target)))
        if view.fill is None:
            continue
        for absent in (
            (range(columns.start, present.start), range(present.stop, columns.stop)) if present else (columns,)
        ):
            size = len(absent) * part.channels
            if size:
                filler = ddr.constants.address((view.fill, size), partial(np.full, size, view.fill))
                bank, line = place(held, row, absent.start, which.start, target)
                loads += row_loads(filler, len(absent), part.channels, part.channels, bank, line, pitch, target)
    return loads


def image_saves(
    view: ImageView, held: TileOperand, rows: range, columns: range, ddr: Ddr, target: Target
) -> list[Instruction]:
    layout = held.strip.layout
    saves = []
    for row in _across_banks(rows, held):
        for run, fields in _row_transfers(view, row, _common(view.present_columns(row), columns), ddr):
            bank, line = place(held, row, run.start, 0, target)
            fields |= {"jump_write": fields.pop("jump"), "bank_id": bank, "bank_addr": line, "jump_read": layout.pitch}
            saves.append(Instruction("SAVE", fields))
    return saves


def _across_banks(rows: Sequence[int], held: TileOperand) -> list[int]:
    """Keeps apart rows that share a bank, since only transfers with different banks use both ports at once."""
    return sorted(rows, key=lambda row: row % held.strip.layout.rows_per_bank)


def _common(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _row_transfers(view: ImageView, row: int, columns: range, ddr: Ddr) -> Iterator[tuple[range, dict[str, int]]]:
    """Yields the DDR side of the instructions for some columns of a row."""
    base = ddr.address(view.buffer)
    is_far = view.column_stride > _MAX_DDR_JUMP
    for run in pieces(columns, 1 if is_far else MAX_LENGTH):
        fields = {
            "reg_id": base.region,
            "ddr_addr": base.offset + view.offset + row * view.row_stride + run.start * view.column_stride,
            "jump": view.column_stride if len(run) > 1 else view.channels,
            "channel": view.channels,
            "length": len(run),
        }
        yield run, fields


def _masks(view: ImageView, run: range, target: Target) -> dict[str, int]:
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
