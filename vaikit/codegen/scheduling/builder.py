"""Makes the tasks of each tile. A task waits for exactly those whose memory it touches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple

from vaikit.arch import Target, UnprovenForm
from vaikit.codegen.geometry import block_numbers, channels_of, clipped, even_pieces, groups, transfer_cycles
from vaikit.codegen.operations import POINT, EngineOp, KernelWindow, Kind
from vaikit.codegen.planning.tiles import Block, OutputTile, TileOperand
from vaikit.codegen.scheduling.allocations import AddressSpace, Allocation
from vaikit.codegen.scheduling.compute import compute, row_runs
from vaikit.codegen.scheduling.ddr import Ddr
from vaikit.codegen.scheduling.parameters import ParameterBanks
from vaikit.codegen.scheduling.tasks import BankLines, Task, Tasks
from vaikit.codegen.scheduling.transfers import add_loads, image_burst, image_loads, image_saves
from vaikit.codegen.views import Buffer, ImageView
from vaikit.isa import Engine

# An operation is cut by channels into about this many tasks, so that the next engine can start on the first of them,
# but not into tasks so short that their start-up shows.
_TASKS_IN_AN_OP = 16
_SHORTEST_TASK = 400


class _Write(NamedTuple):
    rows: range
    groups: int
    """A bit for each line of a pixel."""
    task: Task


@dataclass
class _Contents:
    """The contents of a block are known by the tasks that wrote them."""

    allocation: Allocation
    first_bank: int
    first_row: int
    rows_per_bank: int
    writes: list[_Write] = field(default_factory=list)
    groups_in_row: dict[int, int] = field(default_factory=dict)

    def note(self, rows: Sequence[int], mask: int, task: Task) -> None:
        self.writes.append(_Write(range(rows[0], rows[-1] + 1), mask, task))
        self.allocation.users.append(task)
        for row in rows:
            self.groups_in_row[row] = self.groups_in_row.get(row, 0) | mask

    def lines(self, rows: range) -> BankLines:
        first = (rows[0] - self.first_row) // self.rows_per_bank
        last = (rows[-1] - self.first_row) // self.rows_per_bank
        banks = (2 << last) - (1 << first) << self.first_bank
        return BankLines(banks, self.allocation.address, self.allocation.address + self.allocation.size)

    def writers(self, rows: range, mask: int) -> list[Task]:
        first, last = rows[0], rows[-1]
        return [
            task
            for part_rows, bits, task in self.writes
            if bits & mask and part_rows.start <= last and first < part_rows.stop
        ]


class TaskBuilder:
    def __init__(self, tiles: Sequence[OutputTile], ports: dict[str, Buffer], target: Target) -> None:
        self.tasks = Tasks()
        self.ddr = Ddr(self.tasks, tiles, ports, target.pixel_parallel)
        self._first_of_cascade: dict[int, int] = {}
        self._target = target
        self._parameters = ParameterBanks(self.tasks, self.ddr, target)
        self._bank_groups = [AddressSpace(self.tasks, target.bank_depth) for _ in range(target.image_groups)]
        self._contents: dict[Block, _Contents] = {}
        self._groups_in_task: dict[EngineOp, float] = {}
        for tile in tiles:
            self._add(tile)
        # END waits for nothing, so a last save has to wait for everything.
        last_save = self.tasks.pop()
        everything = self.tasks.join(task for task in self.tasks if task.engine not in (None, Engine.LOAD))
        self.tasks.add(Engine.SAVE, last_save.cycles, everything, last_save.emit, last_save.step)

    def tasks_by_cascade(self) -> list[list[Task]]:
        return [self.tasks[start:stop] for start, stop in pairwise((*self._first_of_cascade.values(), None))]

    def _add(self, tile: OutputTile) -> None:
        op = tile.op
        self._first_of_cascade.setdefault(tile.cascade, len(self.tasks))
        for view, held in zip(op.inputs, tile.inputs, strict=True):
            self._load(tile, view, held, op.window)
        if tile.preloaded:
            self._load(tile, tile.preloaded, tile.output._replace(first_group=0), POINT)
        computing = self._compute(tile)
        for view in op.reads:
            self.ddr.note_readers(view.buffer, computing)
        if tile.saved_columns:
            for view in op.writes:
                self._save(tile, view)

    def _blocks(self, held: TileOperand, rows: range) -> Iterator[tuple[_Contents, range]]:
        """Yields the blocks under some rows, each with its part of those rows."""
        strip, size = held.strip, held.strip.layout.block_rows
        for number in block_numbers(rows, size):
            block = strip.blocks[number]
            if block not in self._contents:
                allocation = self._bank_groups[block.bank_group].allocate(block.address, strip.live_range.block_lines)
                first_bank = block.bank_group * self._target.pixel_parallel
                self._contents[block] = _Contents(allocation, first_bank, number * size, strip.layout.rows_per_bank)
            yield self._contents[block], range(max(rows[0], number * size), min(rows[-1] + 1, (number + 1) * size))

    def _load(self, tile: OutputTile, view: ImageView, held: TileOperand, window: KernelWindow) -> None:
        """Loads what the tile reads of an operand and the banks lack."""
        target = self._target
        reach = window.reach(0, tile.rows)
        needed = _mask(held, range(groups(view, target)))
        for contents, part_rows in self._blocks(held, clipped(reach, view.rows)):
            present = contents.groups_in_row
            lacks = [
                (missing, row)
                for row in part_rows
                if (missing := needed & ~present.get(row, 0))
                and (row - reach.start) % window.strides[0] < window.kernel[0]
            ]
            for missing, run in groupby(lacks, key=lambda lack: lack[0]):
                rows = [row for _, row in run]
                for which in _runs_of_bits(missing >> held.first_group):
                    channels = channels_of(which, view, target)
                    part = view.part(range(rows[0], rows[-1] + 1), held.strip.columns, channels)
                    after = contents.allocation.before_writing() + self.ddr.before_loading(part)
                    burst = image_burst(part, len(rows), target)
                    emit = partial(image_loads, view, held, rows, which, self.ddr, target)
                    task = add_loads(self.tasks, burst, after, emit, tile.op)
                    contents.note(rows, _mask(held, which), task)

    def _compute(self, tile: OutputTile) -> list[Task]:
        """Makes a task for each run of rows and each piece of the channel groups."""
        op, target = tile.op, self._target
        loaded = self._parameters.load(op, tile.groups)
        parameters = [allocation for allocation in loaded if allocation]
        ((result, _),) = self._blocks(tile.output, tile.rows)
        # All of them wait for the weights and the bias, and for the last users of the lines that they overwrite.
        before = [task for allocation in parameters for task in allocation.written] + result.allocation.before_writing()
        if tile.preloaded:
            before += result.writers(tile.rows, _mask(tile.output, tile.groups))
        # A CONV sums over all of a pixel's lines. Anything else reads only the channels that it writes.
        every = range(groups(op.inputs[0], target))
        reads_all = op.engine == Engine.CONV and op.read_groups == len(every)
        runs = [(rows, self._sources(tile, rows)) for rows in row_runs(tile)]
        made = []
        for which in self._channel_pieces(tile):
            for rows, sources in runs:
                cycles = op.run_cycles(len(rows), len(tile.columns), len(which)) + 1  # The INIT takes a cycle.
                read = every if reads_all else which
                after = [task for held, contents, part in sources for task in contents.writers(part, _mask(held, read))]
                emit = partial(compute, tile, rows, which, loaded)
                task = self.tasks.add(op.engine, cycles, before + after, emit, op.step)
                task.reads = [contents.lines(part) for _, contents, part in sources]
                task.writes = result.lines(rows)
                for allocation in (*parameters, *(contents.allocation for _, contents, _ in sources)):
                    allocation.users.append(task)
                made.append((rows, which, task))
        # The writes are noted last, or else an operation that works in place would wait for itself.
        for rows, which, task in made:
            result.note(rows, _mask(tile.output, which), task)
        return [task for _, _, task in made]

    def _sources(self, tile: OutputTile, rows: range) -> list[tuple[TileOperand, _Contents, range]]:
        """Returns the blocks of each operand that lie under some output rows, each with the rows read from it."""
        reach = clipped(tile.op.window.reach(0, rows), tile.op.inputs[0].rows)
        return [(held, *found) for held in tile.inputs for found in self._blocks(held, reach)]

    def _channel_pieces(self, tile: OutputTile) -> list[range]:
        op, target = tile.op, self._target
        if op.kind == Kind.ELEW or (op.kind == Kind.ALU and UnprovenForm.WIDE_ALU_PITCH not in target.unlocked):
            return [tile.groups]
        if op not in self._groups_in_task:
            grain = max(_SHORTEST_TASK, op.cycles // _TASKS_IN_AN_OP)
            self._groups_in_task[op] = grain / op.run_cycles(len(tile.rows), len(tile.columns), 1)
        count = int(len(tile.groups) / self._groups_in_task[op])
        return even_pieces(tile.groups, min(len(tile.groups), max(1, count)))

    def _save(self, tile: OutputTile, view: ImageView) -> None:
        target = self._target
        ((contents, _),) = self._blocks(tile.output, tile.rows)
        writers = contents.writers(tile.rows, _mask(tile.output, range(groups(view, target))))
        after = [task for task in writers if task.engine != Engine.LOAD]
        after += self.ddr.before_saving(view.buffer, tile.cascade)
        part = view.part(tile.rows, tile.saved_columns)
        emit = partial(image_saves, view, tile.output, tile.rows, tile.saved_columns, self.ddr)
        task = self.tasks.add(Engine.SAVE, transfer_cycles(part, target), after, emit, tile.op.step)
        contents.allocation.users.append(task)
        self.ddr.note_save(part, task)


def _mask(held: TileOperand, which: range) -> int:
    return ((1 << len(which)) - 1) << (held.first_group + which.start)


def _runs_of_bits(mask: int) -> Iterator[range]:
    while mask:
        lowest = mask & -mask
        past = (mask + lowest) & ~mask
        yield range(lowest.bit_length() - 1, past.bit_length() - 1)
        mask &= ~(past - 1)
