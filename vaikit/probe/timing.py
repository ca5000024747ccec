"""This module makes programs whose time on a board gives the constants of the cost model.

Each program keeps one engine on one kind of work, so its cycles are linear in the constants whatever their values.
All use only proven forms. What they compute is never read.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vaikit.arch import Target
from vaikit.ir import ops
from vaikit.ir.dpu_graph import INPUT_REGION, OUTPUT_REGION, Address, DpuGraph, MachineCode, Step, Tensor
from vaikit.isa import ENCODINGS, Engine, Instruction, encode

# With these counts each program takes about a millisecond, which is several times the cost of a call.
_SHORT_INSTRUCTIONS, _LONG_INSTRUCTIONS = 6000, 200
_PIXELS = 512


@dataclass(frozen=True)
class TimingProgram:
    graph: DpuGraph
    code: MachineCode
    terms: dict[str, float]
    """The program takes longer than the empty one by the sum of each term times the constant that names it. The
    constant of "cycles" is 1, and that of "cycles_per_byte" is the inverse of `ddr_bytes_per_cycle`."""


def timing_programs(target: Target) -> list[TimingProgram]:
    """Returns an empty program, one with large inputs and outputs, and one for each of the DPU's constants."""
    rows, lanes = target.pixel_parallel, target.channel_parallel
    short, long, reads = _SHORT_INSTRUCTIONS, _LONG_INSTRUCTIONS, 64
    return [
        _program("empty", [], {}),
        _program("large_tensors", [], {}, size=1 << 20),
        # Reading is all that bounds this one, so it measures the clock.
        _program("clock", _convs(target, long, 30, reads, 1), {"compute_startup": long, "cycles": long * 30 * reads}),
        _program("short_convs", _convs(target, short, 1, 8, 1), {"compute_startup": short, "cycles": short * 8}),
        _program(
            "thin_convs",
            _convs(target, long, _PIXELS, 1, rows),
            {"compute_startup": long, "write_cycles": long * _PIXELS * rows},
        ),
        _program("short_loads", _loads(short, 1, 1, 1, banks=1), {"transfer_startup": short, "cycles": short}),
        _program(
            "strided_loads",
            _loads(long, _PIXELS, 2, 64, banks=1),
            {"transfer_startup": long, "cycles": long * _PIXELS, "ddr_gap": long * (_PIXELS - 1)},
            size=_PIXELS * 64,
        ),
        # Loads to alternate banks use both ports, which hides their start-up.
        _program(
            "long_loads",
            _loads(2 * long, 2 * _PIXELS, lanes, lanes, banks=2),
            {"cycles_per_byte": 4 * long * _PIXELS * lanes},
            size=2 * _PIXELS * lanes,
        ),
    ]


def _instruction(name: str, waits: Sequence[Engine] = (), posts: Sequence[Engine] = (), **fields: int) -> Instruction:
    dpdon, dpdby = (sum(1 << engine for engine in (ENCODINGS[name].engine, *side)) for side in (waits, posts))
    return Instruction(name, {"dpdon": dpdon, "dpdby": dpdby, **fields})


def _convs(target: Target, count: int, length: int, reads: int, rows: int) -> list[Instruction]:
    """Returns 1x1 convolutions that read `reads` lines for each pixel, of which the last lets the MISC engine go on."""
    pitches = {"jump_read": reads, "jump_read_endl": min(length * reads, 1024), "jump_write_endl": length}
    fields = {"bank_id_out": target.pixel_parallel, "length": length, "channel_group": reads}
    convs = [_instruction("CONV", (), [Engine.MISC] if index == count - 1 else [], **fields) for index in range(count)]
    return [_instruction("CONVINIT", (), (), valid_pixel_parallel=rows, **pitches), *convs]


def _loads(count: int, length: int, channel: int, jump: int, banks: int) -> list[Instruction]:
    fields = {"reg_id": INPUT_REGION, "length": length, "channel": channel, "jump_read": jump}
    # Two loads in a row to the same lines would be an unproven form.
    places = ({"bank_id": index % banks, "bank_addr": index % 2 * (banks == 1) * length} for index in range(count))
    return [_instruction("LOAD", (), (), **fields, **place) for place in places]


def _program(name: str, work: list[Instruction], terms: dict[str, float], size: int = 1) -> TimingProgram:
    """Follows the work with a copy of one byte, which waits for it, since a program ends with its last SAVE."""
    has_convs = any(each.engine == Engine.CONV for each in work)
    last_line = {"bank_id": 0, "bank_addr": 2047}
    program = [
        *work,
        _instruction("LOAD", (), [Engine.MISC], reg_id=INPUT_REGION, **last_line),
        _instruction("ELEWINIT", bank_addr_in=2047, jump_read=1),
        _instruction("ELEW", [Engine.LOAD, *[Engine.CONV] * has_convs], [Engine.SAVE], bank_addr_out=2046),
        _instruction("SAVE", [Engine.MISC], reg_id=OUTPUT_REGION, bank_addr=2046),
        _instruction("END"),
    ]
    side = math.gcd(size, 1024)
    source, result = (Tensor(f"{name}_{role}", (1, 1, size // side, side), 0) for role in ("in", "out"))
    graph = DpuGraph(name, (source,), (result,), (Step(name, ops.Identity(), (source,), result),))
    addresses = {source.name: Address(INPUT_REGION, 0), result.name: Address(OUTPUT_REGION, 0)}
    code = MachineCode(encode(program), b"", {INPUT_REGION: size, OUTPUT_REGION: size}, addresses, (0,) * len(program))
    return TimingProgram(graph, code, terms)
