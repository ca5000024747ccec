"""Says how an image divides among lines, banks and blocks, and what moving it costs by the cost model.

A stripe is `pixel_parallel` output rows. In the banks, an image lies in blocks: with `rows_per_bank` rows in each
bank of a group, a block holds `pixel_parallel * rows_per_bank` rows. A window reads with its stride as
`rows_per_bank`, and each block under it is one of the instruction's laps.
"""

from vaikit.arch import Target
from vaikit.codegen.views import ImageView, ceil_div

MAX_LENGTH = 1024


def groups(view: ImageView, target: Target) -> int:
    """Returns bank lines in each pixel."""
    return ceil_div(view.channels, target.channel_parallel)


def channels_of(which: range, view: ImageView, target: Target) -> range:
    """Returns the channels in some lines of each pixel."""
    return range(which.start * target.channel_parallel, min(which.stop * target.channel_parallel, view.channels))


def clipped(wanted: range, size: int) -> range:
    return range(max(wanted.start, 0), min(wanted.stop, size))


def pieces(whole: range, size: int) -> list[range]:
    return [whole[start : start + size] for start in range(0, len(whole), size)]


def even_pieces(whole: range, count: int) -> list[range]:
    return [whole[len(whole) * index // count : len(whole) * (index + 1) // count] for index in range(count)]


def block_numbers(rows: range, block_rows: int) -> range:
    """Returns the blocks that hold some rows of an image."""
    return range(rows[0] // block_rows, rows[-1] // block_rows + 1)


def transfer_cycles(view: ImageView, target: Target) -> int:
    """Returns the time for loading or saving an image, whose rows take turns on the two ports."""
    return ceil_div(view.rows, 2) * target.costs.dpu.transfer_cycles(view.columns * groups(view, target), view.gaps)


def load_cycles(view: ImageView, target: Target) -> int:
    """Returns the time for loading an image, which may also be bound by the bandwidth of DDR."""
    size = view.pixels * min(view.channels, view.column_stride or view.channels)
    return max(transfer_cycles(view, target), int(size / target.costs.dpu.ddr_bytes_per_cycle))
