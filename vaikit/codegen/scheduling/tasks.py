"""Defines tasks, what each must wait for, and the list scheduler that gives them their start times."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from vaikit.isa import Engine, Instruction

Emitter = Callable[[], list[Instruction]]


@dataclass(eq=False, slots=True)
class Task:
    """A task is a few instructions for one engine. With no engine it is a join, which only gathers other tasks."""

    number: int
    engine: Engine | None
    cycles: int
    after: Sequence["Task"]
    emit: Emitter = list
    """Called only for the schedule that is chosen."""
    step: int = 0
    start: int = 0
    followers: list["Task"] = field(default_factory=list)


class Tasks(list[Task]):
    """The tasks are in an order that could run one at a time. Where two are ready at once, the earlier goes first."""

    def add(
        self, engine: Engine | None, cycles: int, after: Sequence[Task], emit: Emitter = list, step: int = 0
    ) -> Task:
        task = Task(len(self), engine, cycles, after, emit, step)
        for earlier in after:
            earlier.followers.append(task)
        self.append(task)
        return task

    def join(self, tasks: Iterable[Task]) -> list[Task]:
        """Returns at most one task that ends when all of these have, which keeps the number of edges linear."""
        distinct = list(dict.fromkeys(tasks))
        return [self.add(None, 0, distinct)] if len(distinct) > 1 else distinct

    def schedule(self) -> None:
        """Sets every start so that no engine idles while it has a task ready."""
        waiting = [len(task.after) for task in self]
        ready: list[list[int]] = [[] for _ in Engine]
        is_busy = [False] * len(Engine)
        running: list[tuple[int, int]] = []
        released = [task for task in self if not task.after]
        now = 0
        while True:
            for task in released:
                if task.engine is None:
                    task.start = now
                    heapq.heappush(running, (now, task.number))
                else:
                    heapq.heappush(ready[task.engine], task.number)
            if not running or running[0][0] > now:
                for engine, queue in enumerate(ready):
                    if queue and not is_busy[engine]:
                        task = self[heapq.heappop(queue)]
                        task.start, is_busy[engine] = now, True
                        heapq.heappush(running, (now + task.cycles, task.number))
            if not running:
                return
            now, number = heapq.heappop(running)
            finished = self[number]
            if finished.engine is not None:
                is_busy[finished.engine] = False
            released = []
            for follower in finished.followers:
                waiting[follower.number] -= 1
                if not waiting[follower.number]:
                    released.append(follower)
