"""Makes the tasks of each visit. A task waits for exactly those whose memory it touches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import NamedTuple

from vaikit.arch import Target
from vaikit.codegen.geometry import (
    block_numbers,
    clipped,
    compute_cycles,
    cycles_per_line,
    even_pieces,
    groups,
    run_cycles,
    transfer_cycles,
)
from vaikit.codegen.layers import Kind, Layer
from vaikit.codegen.planning.visits import Block, Held, Visit
from vaikit.codegen.scheduling.compute import compute, row_runs
from vaikit.codegen.scheduling.ddr import Ddr
from vaikit.codegen.scheduling.leases import Lease, Space
from vaikit.codegen.scheduling.parameters import ParameterBanks
from vaikit.codegen.scheduling.tasks import Task, Tasks
from vaikit.codegen.scheduling.transfers import image_loads, image_saves
from vaikit.codegen.views import Buffer, View
from vaikit.isa import Engine

# A layer is cut by channels into about this many tasks, so that the next engine can start on the first of them,
# but not into tasks so short that their start-up shows.
_TASKS_IN_A_LAYER = 16
_SHORTEST_TASK = 400


class _Write(NamedTuple):
    rows: range
    groups: int
    """A bit for each line of a pixel."""
    task: Task


@dataclass
class _Contents:
    lease: Lease
    writes: list[_Write] = field(default_factory=list)
    groups_in_row: dict[int, int] = field(default_factory=dict)

    def note(self, rows: Sequence[int], mask: int, task: Task) -> None:
        self.writes.append(_Write(range(rows[0], rows[-1] + 1), mask, task))
        self.lease.users.append(task)
        for row in rows:
            self.groups_in_row[row] = self.groups_in_row.get(row, 0) | mask

    def writers(self, rows: range, mask: int) -> list[Task]:
        first, last = rows[0], rows[-1]
        return [task for span, bits, task in self.writes if bits & mask and span.start <= last and first < span.stop]


class TaskBuilder:
    def __init__(self, visits: Sequence[Visit], ports: Sequence[Buffer], target: Target) -> None:
        self.tasks = Tasks()
        self.ddr = Ddr(self.tasks, visits, ports, target.pixel_parallel)
        self._first_of_cascade: dict[int, int] = {}
        self._target = target
        self._parameters = ParameterBanks(self.tasks, self.ddr, target)
        self._bank_groups = [Space(self.tasks, target.bank_depth) for _ in range(target.image_groups)]
        self._contents: dict[Block, _Contents] = {}
        self._grain: dict[Layer, int] = {}
        for visit in visits:
            self._add(visit)
        # END waits for nothing, so a last save has to wait for everything.
        last_save = self.tasks.pop()
        for task in last_save.after:
            task.followers.pop()
        everything = self.tasks.join(task for task in self.tasks if task.engine not in (None, Engine.LOAD))
        self.tasks.add(Engine.SAVE, last_save.cycles, everything, last_save.emit, last_save.step)

    def tasks_by_cascade(self) -> list[list[Task]]:
        return [self.tasks[start:stop] for start, stop in pairwise((*self._first_of_cascade.values(), None))]

    def _add(self, visit: Visit) -> None:
        layer = visit.layer
        self._first_of_cascade.setdefault(visit.cascade, len(self.tasks))
        for view, held in zip(layer.inputs, visit.inputs, strict=True):
            self._load(visit, view, held)
        computing = self._compute(visit)
        for view in layer.reads:
            self.ddr.note_readers(view.buffer, computing)
        if visit.saved_columns:
            for view in layer.writes:
                self._save(visit, view)

    def _blocks(self, held: Held, rows: range) -> Iterator[tuple[_Contents, range]]:
        """The blocks under some rows, with their part of those."""
        strip = held.strip
        size = self._target.pixel_parallel * strip.frame.rows_per_bank
        for number in block_numbers(rows, strip.frame.rows_per_bank, self._target):
            block = strip.blocks[number]
            if block not in self._contents:
                lease = self._bank_groups[block.bank_group].lease(block.address, strip.stay.block_lines)
                self._contents[block] = _Contents(lease)
            yield self._contents[block], range(max(rows[0], number * size), min(rows[-1] + 1, (number + 1) * size))

    def _load(self, visit: Visit, view: View, held: Held) -> None:
        """Loads what the visit reads of an operand and the banks lack."""
        target, window = self._target, visit.layer.window
        reach = window.reach(0, visit.rows)
        needed = _mask(held, range(groups(view, target)))
        for contents, span in self._blocks(held, clipped(reach, view.rows)):
            read = (row for row in span if (row - reach.start) % window.strides[0] < window.kernel[0])
            lacks = [(needed & ~contents.groups_in_row.get(row, 0), row) for row in read]
            for missing, run in groupby(lacks, key=lambda lack: lack[0]):
                rows = [row for _, row in run]
                for which in _runs_of_bits(missing >> held.first_group):
                    channels = range(which.start * target.channel_parallel, which.stop * target.channel_parallel)
                    part = view.part(range(rows[0], rows[-1] + 1), held.strip.columns, clipped(channels, view.channels))
                    after = contents.lease.before_writing() + self.ddr.before_loading(part)
                    cycles = transfer_cycles(part, target) * len(rows) // part.rows
                    emit = partial(image_loads, view, held, rows, which, self.ddr, target)
                    task = self.tasks.add(Engine.LOAD, cycles, after, emit, visit.layer.step)
                    contents.note(rows, _mask(held, which), task)

    def _compute(self, visit: Visit) -> list[Task]:
        layer, target, tasks = visit.layer, self._target, self.tasks
        loaded = self._parameters.load(layer, visit.groups)
        leases = [lease for lease in loaded if lease]
        ((result, _),) = self._blocks(visit.output, visit.rows)
        before = [task for lease in leases for task in lease.written] + result.lease.before_writing()
        per_group = len(visit.columns) * cycles_per_line(layer, target)
        if layer not in self._grain:
            self._grain[layer] = max(_SHORTEST_TASK, compute_cycles(layer, target) // _TASKS_IN_A_LAYER)
        count = min(len(visit.groups), max(1, per_group * len(visit.groups) // self._grain[layer]))
        runs = row_runs(visit, target)
        reaches = [clipped(layer.window.reach(0, rows), layer.inputs[0].rows) for rows in runs]
        sources = [
            [(held, *found) for held in visit.inputs for found in self._blocks(held, reach)] for reach in reaches
        ]
        made = []
        for which in even_pieces(visit.groups, count):
            read = range(groups(layer.inputs[0], target)) if layer.kind == Kind.CONV else which
            for rows, blocks in zip(runs, sources, strict=True):
                after = [task for held, contents, span in blocks for task in contents.writers(span, _mask(held, read))]
                cycles = run_cycles(layer, len(visit.columns), len(which), target) + 1  # The INIT takes a cycle.
                emit = partial(compute, visit, rows, which, loaded, target)
                made.append((rows, which, tasks.add(layer.engine, cycles, before + after, emit, layer.step)))
                for lease in (*leases, *(contents.lease for _, contents, _ in blocks)):
                    lease.users.append(made[-1][2])
        for rows, which, task in made:
            result.note(rows, _mask(visit.output, which), task)
        return [task for _, _, task in made]

    def _save(self, visit: Visit, view: View) -> None:
        target = self._target
        ((contents, _),) = self._blocks(visit.output, visit.rows)
        writers = contents.writers(visit.rows, _mask(visit.output, range(groups(view, target))))
        after = [task for task in writers if task.engine != Engine.LOAD] + self.ddr.before_saving(
            view.buffer, visit.cascade
        )
        part = view.part(visit.rows, visit.saved_columns)
        emit = partial(image_saves, view, visit.output, visit.rows, visit.saved_columns, self.ddr, target)
        task = self.tasks.add(Engine.SAVE, transfer_cycles(part, target), after, emit, visit.layer.step)
        contents.lease.users.append(task)
        self.ddr.note_save(part, task)


def _mask(held: Held, which: range) -> int:
    return ((1 << len(which)) - 1) << (held.first_group + which.start)


def _runs_of_bits(mask: int) -> Iterator[range]:
    while mask:
        lowest = mask & -mask
        past = (mask + lowest) & ~mask
        yield range(lowest.bit_length() - 1, past.bit_length() - 1)
        mask &= ~(past - 1)
