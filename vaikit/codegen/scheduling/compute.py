"""Makes the CONV, ALU and ELEW instructions for some rows and channel groups of a tile, each after its INIT."""

from vaikit.codegen.geometry import MAX_LENGTH, block_numbers, clipped, groups, pieces
from vaikit.codegen.operations import Kind
from vaikit.codegen.planning.tiles import OutputTile
from vaikit.codegen.scheduling.parameters import Loaded
from vaikit.isa import Instruction

_LAP_FIELDS = ("bank_addr_in", "bank_addr_in_1", "bank_addr_in_2", "bank_addr_in_3")


def row_runs(tile: OutputTile) -> list[range]:
    """Returns the rows of each instruction.

    An ELEW writes one row to a bank, so it stacks rows by taking every other one.
    """
    if tile.op.kind != Kind.ELEW:
        return pieces(tile.rows, tile.op.rows_at_once)
    stacked, most = tile.output.strip.layout.rows_per_bank, tile.op.target.alu_parallel
    return [run for first in range(stacked) for run in pieces(tile.rows[first::stacked], most)]


def compute(tile: OutputTile, rows: range, which: range, loaded: Loaded) -> list[Instruction]:
    if tile.op.kind == Kind.ELEW:
        return _elew(tile, rows, which)
    if tile.op.kind == Kind.ALU:
        return _alu(tile, rows, which, loaded)
    return [each for columns in pieces(tile.columns, MAX_LENGTH) for each in _conv(tile, rows, columns, which, loaded)]


def _conv(tile: OutputTile, rows: range, columns: range, which: range, loaded: Loaded) -> list[Instruction]:
    op, source, target = tile.op, tile.op.inputs[0], tile.op.target
    assert loaded.weights and loaded.bias
    reads_all = op.read_groups == groups(source, target)
    settings = _settings(tile, rows) | {"valid_pixel_parallel": len(rows)}
    common = {
        "length": len(columns),
        "channel_group": op.read_groups,
        "channel_offset": -source.channels % target.channel_parallel if reads_all else 0,
    } | _window(tile, rows, columns, 0)
    bank, line = tile.output.place(rows.start, columns.start, 0)
    shifts = op.parameters.shifts if op.parameters else None
    instructions = [Instruction("CONVINIT", settings)] if shifts is None else []
    for group in which:
        if shifts is not None:
            cut, bias = shifts[group * target.channel_parallel].tolist()
            shifted = {"shift_cut": settings["shift_cut"] + cut, "shift_bias": settings["shift_bias"] + bias}
            instructions.append(Instruction("CONVINIT", settings | shifted))
        fields = common if reads_all else common | _window(tile, rows, columns, group)
        weights_line = loaded.weights.address + (group - tile.groups.start) * op.weight_lines
        own = {
            "bank_id_out": bank,
            "bank_addr_out": line + group,
            "bank_addr_weights": weights_line % target.bank_depth,
            "bank_addr_bias": loaded.bias.address + group,
        }
        instructions.append(Instruction("CONV", fields | own))
    return instructions


def _alu(tile: OutputTile, rows: range, which: range, loaded: Loaded) -> list[Instruction]:
    settings = _settings(tile, rows) | {"length": len(tile.columns), "channel_group": len(which)}
    fields = _window(tile, rows, tile.columns, which.start) | _result(tile, rows, which)
    if loaded.weights:
        settings["jump_read_weights"] = tile.op.groups
        fields["bank_addr_weights"] = (loaded.weights.address + which.start) % tile.op.target.bank_depth
    if loaded.bias:
        fields["bank_addr_bias"] = loaded.bias.address + which.start
    return [Instruction("ALUINIT", settings), Instruction("ALU", fields)]


def _elew(tile: OutputTile, rows: range, which: range) -> list[Instruction]:
    instructions = []
    for number, (held, shift) in enumerate(zip(tile.inputs, tile.op.read_shifts, strict=True)):
        bank, line = held.place(rows.start, tile.columns.start, which.start)
        operand = {"id": number, "bank_id_in": bank, "bank_addr_in": line, "shift_read": shift}
        jumps = {"jump_read": held.strip.layout.pitch, "jump_bank": rows.step if len(rows) > 1 else 1}
        instructions.append(Instruction("ELEWINIT", operand | jumps))
    sizes = {"num": len(tile.inputs), "length": len(tile.columns), "channel_group": len(which)}
    result = _result(tile, rows, which) | {"jump_write": tile.output.strip.layout.pitch}
    return [*instructions, Instruction("ELEW", tile.op.arithmetic | sizes | result)]


def _result(tile: OutputTile, rows: range, which: range) -> dict[str, int]:
    """Returns the fields that say where an ALU or an ELEW writes."""
    bank, line = tile.output.place(rows.start, tile.columns.start, which.start)
    return {"valid_pixel_parallel": len(rows), "bank_id_out": bank, "bank_addr_out": line}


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


def _window(tile: OutputTile, rows: range, columns: range, group: int) -> dict[str, int]:
    """Returns where the input window lies, and which of it is padding."""
    window, source, held, target = tile.op.window, tile.op.inputs[0], tile.inputs[0], tile.op.target
    down, across = window.reach(0, rows), window.reach(1, columns)
    block_rows = target.pixel_parallel * window.strides[0]
    fields = {
        "pad_top": max(0, -down.start),
        "pad_left": max(0, -across.start),
        "pad_bottom": window.kernel[0] - 1 - max(0, down.stop - source.rows),
        "pad_right": window.kernel[1] - 1 - max(0, across.stop - source.columns),
    }
    for number in block_numbers(clipped(down, source.rows), block_rows):
        first_bank, line = held.place(number * block_rows, across.start, group)
        fields[_LAP_FIELDS[number - down.start // block_rows]] = line % target.bank_depth
        fields["bank_id_in"] = first_bank + down.start // window.strides[0] % target.pixel_parallel
    return fields
