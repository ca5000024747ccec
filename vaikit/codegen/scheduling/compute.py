"""Makes the CONV, ALU and ELEW instructions for some rows and channel groups of a tile, each after its INIT."""

from vaikit.arch import Target
from vaikit.codegen.geometry import (
    MAX_LENGTH,
    block_numbers,
    clipped,
    groups,
    pieces,
    read_groups,
    rows_at_once,
    weight_lines,
)
from vaikit.codegen.operations import Kind
from vaikit.codegen.planning.tiles import OutputTile
from vaikit.codegen.scheduling.parameters import Loaded
from vaikit.codegen.scheduling.transfers import place
from vaikit.isa import Instruction

_LAP_FIELDS = ("bank_addr_in", "bank_addr_in_1", "bank_addr_in_2", "bank_addr_in_3")


def row_runs(tile: OutputTile, target: Target) -> list[range]:
    """Returns the rows of each instruction.

    An ELEW writes one row to a bank, so it stacks rows by taking every other one.
    """
    if tile.op.kind != Kind.ELEW:
        return pieces(tile.rows, rows_at_once(tile.op, target))
    stacked = tile.output.strip.layout.rows_per_bank
    return [run for first in range(stacked) for run in pieces(tile.rows[first::stacked], target.alu_parallel)]


def compute(tile: OutputTile, rows: range, which: range, loaded: Loaded, target: Target) -> list[Instruction]:
    if tile.op.kind == Kind.ELEW:
        return _elew(tile, rows, which, target)
    if tile.op.kind == Kind.ALU:
        return _alu(tile, rows, which, loaded, target)
    return [
        instruction
        for columns in pieces(tile.columns, MAX_LENGTH)
        for instruction in _conv(tile, rows, columns, which, loaded, target)
    ]


def _conv(
    tile: OutputTile, rows: range, columns: range, which: range, loaded: Loaded, target: Target
) -> list[Instruction]:
    op, source = tile.op, tile.op.inputs[0]
    assert loaded.weights and loaded.bias
    count, lines = read_groups(op, target), weight_lines(op, target)
    reads_all = count == groups(source, target)
    settings = _settings(tile, rows) | {"valid_pixel_parallel": len(rows)}
    common = {
        "length": len(columns),
        "channel_group": count,
        "channel_offset": -source.channels % target.channel_parallel if reads_all else 0,
    } | _window(tile, rows, columns, 0, target)
    bank, line = place(tile.output, rows.start, columns.start, 0, target)
    shifts = op.parameters.shifts if op.parameters else None
    instructions = [Instruction("CONVINIT", settings)] if shifts is None else []
    for group in which:
        if shifts is not None:
            cut, bias = shifts[group * target.channel_parallel].tolist()
            shifted = {"shift_cut": settings["shift_cut"] + cut, "shift_bias": settings["shift_bias"] + bias}
            instructions.append(Instruction("CONVINIT", settings | shifted))
        fields = common if reads_all else common | _window(tile, rows, columns, group, target)
        own = {
            "bank_id_out": bank,
            "bank_addr_out": line + group,
            "bank_addr_weights": (loaded.weights.address + (group - tile.groups.start) * lines) % target.bank_depth,
            "bank_addr_bias": loaded.bias.address + group,
        }
        instructions.append(Instruction("CONV", fields | own))
    return instructions


def _alu(tile: OutputTile, rows: range, which: range, loaded: Loaded, target: Target) -> list[Instruction]:
    settings = _settings(tile, rows) | {"length": len(tile.columns), "channel_group": len(which)}
    bank, line = place(tile.output, rows.start, tile.columns.start, which.start, target)
    fields = _window(tile, rows, tile.columns, which.start, target)
    fields |= {"valid_pixel_parallel": len(rows), "bank_id_out": bank, "bank_addr_out": line}
    if loaded.weights:
        settings["jump_read_weights"] = groups(tile.op.output, target)
        fields["bank_addr_weights"] = (loaded.weights.address + which.start) % target.bank_depth
    if loaded.bias:
        fields["bank_addr_bias"] = loaded.bias.address + which.start
    return [Instruction("ALUINIT", settings), Instruction("ALU", fields)]


def _elew(tile: OutputTile, rows: range, which: range, target: Target) -> list[Instruction]:
    instructions = []
    for number, (held, shift) in enumerate(zip(tile.inputs, tile.op.read_shifts, strict=True)):
        bank, line = place(held, rows.start, tile.columns.start, which.start, target)
        operand = {"id": number, "bank_id_in": bank, "bank_addr_in": line, "shift_read": shift}
        instructions.append(
            Instruction(
                "ELEWINIT",
                operand | {"jump_read": held.strip.layout.pitch, "jump_bank": rows.step if len(rows) > 1 else 1},
            )
        )
    bank, line = place(tile.output, rows.start, tile.columns.start, which.start, target)
    fields = {
        "num": len(tile.inputs),
        "length": len(tile.columns),
        "channel_group": len(which),
        "valid_pixel_parallel": len(rows),
        "bank_id_out": bank,
        "bank_addr_out": line,
        "jump_write": tile.output.strip.layout.pitch,
    }
    return [*instructions, Instruction("ELEW", tile.op.arithmetic | fields)]


def _settings(tile: OutputTile, rows: range) -> dict[str, int]:
    """Returns the fields that CONVINIT and ALUINIT have in common."""
    window, source, result = tile.op.window, tile.inputs[0].strip, tile.output.strip
    read_endl, write_endl = (
        len(strip.columns) * strip.layout.pitch if strip.layout.rows_per_bank > 1 else 1 for strip in (source, result)
    )
    return tile.op.arithmetic | {
        "kernel_h": window.kernel[0],
        "kernel_w": window.kernel[1],
        "stride_h": window.strides[0],
        "stride_w": window.strides[1],
        "stride_offset_in": window.reach(0, rows).start % window.strides[0],
        "stride_out": result.layout.rows_per_bank,
        "jump_read": source.layout.pitch,
        "jump_read_endl": read_endl,
        "jump_write": result.layout.pitch,
        "jump_write_endl": write_endl,
    }


def _window(tile: OutputTile, rows: range, columns: range, group: int, target: Target) -> dict[str, int]:
    """Returns where the input window lies, and which of it is padding."""
    window, source, held = tile.op.window, tile.op.inputs[0], tile.inputs[0]
    down, across = window.reach(0, rows), window.reach(1, columns)
    block_rows = target.pixel_parallel * window.strides[0]
    present = clipped(down, source.rows)
    fields = {
        "pad_top": max(0, -down.start),
        "pad_left": max(0, -across.start),
        "pad_bottom": window.kernel[0] - 1 - max(0, down.stop - source.rows),
        "pad_right": window.kernel[1] - 1 - max(0, across.stop - source.columns),
    }
    for number in block_numbers(present, window.strides[0], target):
        first_bank, line = place(held, number * block_rows, across.start, group, target)
        fields[_LAP_FIELDS[number - down.start // block_rows]] = line % target.bank_depth
        fields["bank_id_in"] = first_bank + down.start // window.strides[0] % target.pixel_parallel
    return fields
