"""Defines tasks, what each must wait for, and the list scheduler that gives them their start times."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

from vaikit.ir.dpu_graph import Step
from vaikit.isa import Engine, Instruction

Emitter = Callable[[], list[Instruction]]


class BankLines(NamedTuple):
    """These are the lines from `start` up to `stop`, in each image bank whose bit is set in `banks`."""

    banks: int = 0
    start: int = 0
    stop: int = 0

    def overlaps(self, other: "BankLines") -> bool:
        return bool(self.banks & other.banks) and self.start < other.stop and other.start < self.stop


@dataclass(eq=False, slots=True)
class Task:
    """A task is a few instructions for one engine. With no engine it is a join, which only gathers other tasks."""

    number: int
    engine: Engine | None
    cycles: int
    after: Sequence["Task"]
    emit: Emitter = list
    """It is called only for the schedule that is chosen."""
    step: Step | None = None
    overlap: int = 0
    """The engine's next task can start this many cycles before this one ends, on the other load port."""
    reads: Sequence[BankLines] = ()
    writes: BankLines = BankLines()  # noqa: RUF009
    """Only compute tasks say which lines of the image banks they read and write."""
    start: int = 0

    def clashes_with(self, other: "Task") -> bool:
        """Returns whether both read one bank, or both write one."""
        shares_read = any(mine.banks & theirs.banks for mine in self.reads for theirs in other.reads)
        return shares_read or bool(self.writes.banks & other.writes.banks)


class Tasks(list[Task]):
    """The tasks are in an order that could run one at a time. Where two are ready at once, the earlier goes first."""

    def add(
        self, engine: Engine | None, cycles: int, after: Sequence[Task], emit: Emitter = list, step: Step | None = None
    ) -> Task:
        task = Task(len(self), engine, cycles, after, emit, step)
        self.append(task)
        return task

    def join(self, tasks: Iterable[Task]) -> list[Task]:
        """Returns at most one task that ends when all of these have, which keeps the number of edges linear."""
        distinct = list(dict.fromkeys(tasks))
        return [self.add(None, 0, distinct)] if len(distinct) > 1 else distinct

    def schedule(self) -> None:
        """Sets every start so that no engine idles while it has a task ready."""
        waiting = [len(task.after) for task in self]
        followers: list[list[Task]] = [[] for _ in self]
        for task in self:
            for earlier in task.after:
                followers[earlier.number].append(task)
        ready: list[list[int]] = [[] for _ in Engine]
        free_at = [0] * len(Engine)
        # An event is the end of a task, or with the number -1 just a time at which an engine comes free.
        events = [(0, -1)]
        released = [task for task in self if not task.after]
        while events:
            now, number = heappop(events)
            for follower in followers[number] if number >= 0 else ():
                waiting[follower.number] -= 1
                if not waiting[follower.number]:
                    released.append(follower)
            while released:
                task = released.pop()
                if task.engine is None:
                    task.start = now
                    heappush(events, (now, task.number))
                else:
                    heappush(ready[task.engine], task.number)
            if events and events[0][0] == now:
                continue
            for engine, queue in enumerate(ready):
                if queue and free_at[engine] <= now:
                    task = self[heappop(queue)]
                    task.start, free_at[engine] = now, now + task.cycles - task.overlap
                    heappush(events, (now + task.cycles, task.number))
                    if task.overlap:
                        heappush(events, (free_at[engine], -1))

    def clashes(self) -> dict[Task, int]:
        """Returns the cycles in which each misc task and the conv engine both read a bank, or both write one."""
        conv, misc = (
            sorted((task for task in self if task.engine == engine), key=lambda task: task.start)
            for engine in (Engine.CONV, Engine.MISC)
        )
        clashes: dict[Task, int] = {}
        while conv and misc:
            one, other = conv[-1], misc[-1]
            overlap = min(one.start + one.cycles, other.start + other.cycles) - max(one.start, other.start)
            if overlap > 0 and one.clashes_with(other):
                clashes[other] = clashes.get(other, 0) + overlap
            (conv if one.start > other.start else misc).pop()
        return clashes
