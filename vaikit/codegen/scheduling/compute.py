"""The CONV, ALU and ELEW instructions for some rows and channel groups of a visit, each after its INIT."""

from vaikit.arch import Target
from vaikit.codegen.geometry import MAX_LENGTH, block_numbers, clipped, groups, pieces, rows_at_once, weight_lines
from vaikit.codegen.layers import Kind
from vaikit.codegen.planning.visits import Visit
from vaikit.codegen.scheduling.parameters import Loaded
from vaikit.codegen.scheduling.transfers import place
from vaikit.isa import Instruction

_LAP_FIELDS = ("bank_addr_in", "bank_addr_in_1", "bank_addr_in_2", "bank_addr_in_3")


def row_runs(visit: Visit, target: Target) -> list[range]:
    """The rows of each instruction. An ELEW writes one row to a bank, so it stacks rows by taking every other one."""
    if visit.layer.kind != Kind.ELEW:
        return pieces(visit.rows, rows_at_once(visit.layer, target))
    stacked = visit.output.strip.frame.rows_per_bank
    return [run for first in range(stacked) for run in pieces(visit.rows[first::stacked], target.alu_parallel)]


def compute(visit: Visit, rows: range, which: range, loaded: Loaded, target: Target) -> list[Instruction]:
    if visit.layer.kind == Kind.ELEW:
        return _elew(visit, rows, which, target)
    if visit.layer.kind == Kind.ALU:
        return _alu(visit, rows, which, loaded, target)
    return [
        instruction
        for columns in pieces(visit.columns, MAX_LENGTH)
        for instruction in _conv(visit, rows, columns, which, loaded, target)
    ]


def _conv(visit: Visit, rows: range, columns: range, which: range, loaded: Loaded, target: Target) -> list[Instruction]:
    layer, source = visit.layer, visit.layer.inputs[0]
    assert loaded.weights and loaded.bias
    is_dense = layer.kind == Kind.CONV
    instructions = [Instruction("CONVINIT", _settings(visit, rows) | {"valid_pixel_parallel": len(rows)})]
    common = {
        "length": len(columns),
        "channel_group": groups(source, target) if is_dense else 1,
        "channel_offset": -source.channels % target.channel_parallel if is_dense else 0,
    } | _window(visit, rows, columns, 0, target)
    bank, line = place(visit.output, rows.start, columns.start, 0, target)
    lines = weight_lines(layer, target)
    for group in which:
        fields = common if is_dense else common | _window(visit, rows, columns, group, target)
        own = {
            "bank_id_out": bank,
            "bank_addr_out": line + group,
            "bank_addr_weights": (loaded.weights.address + (group - visit.groups.start) * lines) % target.bank_depth,
            "bank_addr_bias": loaded.bias.address + group,
        }
        instructions.append(Instruction("CONV", fields | own))
    return instructions


def _alu(visit: Visit, rows: range, which: range, loaded: Loaded, target: Target) -> list[Instruction]:
    settings = _settings(visit, rows) | {"length": len(visit.columns), "channel_group": len(which)}
    bank, line = place(visit.output, rows.start, visit.columns.start, which.start, target)
    fields = _window(visit, rows, visit.columns, which.start, target)
    fields |= {"valid_pixel_parallel": len(rows), "bank_id_out": bank, "bank_addr_out": line}
    if loaded.weights:
        settings["jump_read_weights"] = groups(visit.layer.output, target)
        fields["bank_addr_weights"] = (loaded.weights.address + which.start) % target.bank_depth
    if loaded.bias:
        fields["bank_addr_bias"] = loaded.bias.address + which.start
    return [Instruction("ALUINIT", settings), Instruction("ALU", fields)]


def _elew(visit: Visit, rows: range, which: range, target: Target) -> list[Instruction]:
    instructions = []
    for number, (held, shift) in enumerate(zip(visit.inputs, visit.layer.read_shifts, strict=True)):
        bank, line = place(held, rows.start, visit.columns.start, which.start, target)
        operand = {"id": number, "bank_id_in": bank, "bank_addr_in": line, "shift_read": shift}
        instructions.append(
            Instruction("ELEWINIT", operand | {"jump_read": held.strip.frame.pitch, "jump_bank": rows.step})
        )
    bank, line = place(visit.output, rows.start, visit.columns.start, which.start, target)
    fields = {
        "num": len(visit.inputs),
        "length": len(visit.columns),
        "channel_group": len(which),
        "valid_pixel_parallel": len(rows),
        "bank_id_out": bank,
        "bank_addr_out": line,
        "jump_write": visit.output.strip.frame.pitch,
    }
    return [*instructions, Instruction("ELEW", visit.layer.arithmetic | fields)]


def _settings(visit: Visit, rows: range) -> dict[str, int]:
    """The fields that CONVINIT and ALUINIT have in common."""
    window, source, result = visit.layer.window, visit.inputs[0].strip, visit.output.strip
    read_endl, write_endl = (
        len(strip.columns) * strip.frame.pitch if strip.frame.rows_per_bank > 1 else 1 for strip in (source, result)
    )
    return visit.layer.arithmetic | {
        "kernel_h": window.kernel[0],
        "kernel_w": window.kernel[1],
        "stride_h": window.strides[0],
        "stride_w": window.strides[1],
        "stride_offset_in": window.reach(0, rows).start % window.strides[0],
        "stride_out": result.frame.rows_per_bank,
        "jump_read": source.frame.pitch,
        "jump_read_endl": read_endl,
        "jump_write": result.frame.pitch,
        "jump_write_endl": write_endl,
    }


def _window(visit: Visit, rows: range, columns: range, group: int, target: Target) -> dict[str, int]:
    """Where the input window lies, and which of it is padding."""
    window, source, held = visit.layer.window, visit.layer.inputs[0], visit.inputs[0]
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
