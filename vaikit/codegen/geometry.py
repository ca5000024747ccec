"""Says how an operation's work divides among banks and instructions, and what it costs by the cost model.

A stripe is `pixel_parallel` output rows. In the banks, an image lies in blocks: with `rows_per_bank` rows in each
bank of a group, a block holds `pixel_parallel * rows_per_bank` rows. A window reads with its stride as
`rows_per_bank`, and each block under it is one of the instruction's laps.
"""

from vaikit.arch import Target, UnprovenForm
from vaikit.codegen.operations import EngineOp, Kind
from vaikit.codegen.views import ImageView, ceil_div
from vaikit.constraints.hardware import MAX_BANK_LAPS
from vaikit.isa import Engine

MAX_LENGTH = 1024


def groups(view: ImageView, target: Target) -> int:
    """Returns bank lines in each pixel."""
    return ceil_div(view.channels, target.channel_parallel)


def stripes(op: EngineOp, target: Target) -> int:
    return ceil_div(op.output.rows, target.pixel_parallel)


def stripe_rows(op: EngineOp, stripe: int, target: Target) -> range:
    first = stripe * target.pixel_parallel
    return range(first, min(first + target.pixel_parallel, op.output.rows))


def clipped(wanted: range, size: int) -> range:
    return range(max(wanted.start, 0), min(wanted.stop, size))


def pieces(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def even_pieces(whole: range, count: int) -> list[range]:
    return [whole[len(whole) * index // count : len(whole) * (index + 1) // count] for index in range(count)]


def block_numbers(rows: range, rows_per_bank: int, target: Target) -> range:
    """Returns the blocks that hold some rows of an image."""
    block_rows = target.pixel_parallel * rows_per_bank
    return range(rows[0] // block_rows, rows[-1] // block_rows + 1)


def laps(op: EngineOp, rows: range, target: Target) -> int:
    """Returns how many blocks lie under some output rows, padding included."""
    return len(block_numbers(op.window.reach(0, rows), op.window.strides[0], target))


def blocks_under_stripe(op: EngineOp, target: Target) -> int:
    in_all = ceil_div(op.inputs[0].rows, target.pixel_parallel * op.window.strides[0])
    return min(laps(op, stripe_rows(op, 0, target), target), in_all)


def window_fits(op: EngineOp, target: Target) -> bool:
    source = op.inputs[0]
    row = min(op.window.kernel[1], source.columns) * groups(source, target)
    return blocks_under_stripe(op, target) * op.window.strides[0] * row <= target.bank_depth


def rows_at_once(op: EngineOp, target: Target) -> int:
    """Returns output rows of one instruction, or 0 if the window is too tall even for one."""
    stripe = stripe_rows(op, 0, target)
    most = target.alu_parallel if op.kind in (Kind.ALU, Kind.ELEW) else target.pixel_parallel
    for count in range(most, 0, -1):
        if all(laps(op, rows, target) <= MAX_BANK_LAPS for rows in pieces(stripe, count)):
            return count
    return 0


def read_groups(op: EngineOp, target: Target) -> int:
    """Returns the lines of each input pixel that a CONV reads.

    A diagonal one needs only its own line, but AMD's code always reads whole pixels.
    """
    if op.kind == Kind.DIAGONAL_CONV and UnprovenForm.WIDE_CONV_PITCH in target.unlocked:
        return 1
    return groups(op.inputs[0], target)


def weight_lines(op: EngineOp, target: Target) -> int:
    """Returns the lines that one group of output channels takes in each conv weight bank."""
    return op.window.taps * read_groups(op, target) if op.engine == Engine.CONV else 0


def cycles_per_line(op: EngineOp, target: Target) -> int:
    """Returns the cycles for each line that an instruction writes in one of its rows."""
    return weight_lines(op, target) or op.window.taps * len(op.inputs)


def run_cycles(op: EngineOp, rows: int, columns: int, count: int, target: Target) -> int:
    """Returns the time for `count` channel groups of one run of rows. The conv engine needs an instruction for each."""
    costs, reads = target.costs.dpu, cycles_per_line(op, target)
    if op.engine == Engine.CONV:
        return count * costs.compute_cycles(columns, reads, rows)
    return costs.compute_cycles(columns * count, reads, rows)


def compute_cycles(op: EngineOp, target: Target, strips: int = 1) -> int:
    at_once, count = rows_at_once(op, target) or 1, groups(op.output, target)
    cuts = (strips - 1) * run_cycles(op, 1, 0, count, target)

    def stripe(rows: int) -> int:
        runs = pieces(range(rows), at_once)
        return sum(run_cycles(op, len(run), op.output.columns, count, target) + cuts for run in runs)

    full, rest = divmod(op.output.rows, target.pixel_parallel)
    return full * stripe(target.pixel_parallel) + stripe(rest)


def transfer_cycles(view: ImageView, target: Target) -> int:
    """Returns the time for loading or saving an image, whose rows take turns on the two ports."""
    gaps = (view.columns - 1) * (view.column_stride > view.channels)
    return ceil_div(view.rows, 2) * target.costs.dpu.transfer_cycles(view.columns * groups(view, target), gaps)


def load_cycles(view: ImageView, target: Target) -> int:
    """Returns the time for loading an image, which may also be bound by the bandwidth of DDR."""
    size = view.pixels * min(view.channels, view.column_stride or view.channels)
    return max(transfer_cycles(view, target), int(size / target.costs.dpu.ddr_bytes_per_cycle))


def weight_cycles(op: EngineOp, target: Target) -> int:
    """Returns the time for loading all of a CONV's weights at once."""
    lines, lanes = (
        weight_lines(op, target) * groups(op.output, target),
        min(op.output.channels, target.channel_parallel),
    )
    return target.costs.dpu.loads_cycles(lanes, lines, 0, lines * min(op.inputs[0].channels, target.channel_parallel))
