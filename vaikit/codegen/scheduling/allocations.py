"""Tracks who used a piece of memory last. Every wait that protects old data from a new writer comes from here."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from vaikit.codegen.scheduling.tasks import Task, Tasks


@dataclass(eq=False, slots=True)
class Allocation:
    address: int
    size: int
    earlier: list[tuple[int, Task]] = field(default_factory=list)
    """What has to finish before it is written, each with the first offset that it concerns."""
    users: list[Task] = field(default_factory=list)
    written: list[Task] = field(default_factory=list)
    is_overwritten: bool = False

    def before_writing(self, size: int | None = None) -> list[Task]:
        return [task for offset, task in self.earlier if size is None or offset < size]


class AddressSpace:
    """The addresses wrap. The caller allocates only what no later task needs of its old contents."""

    def __init__(self, tasks: Tasks, size: int) -> None:
        self.size = size
        self._tasks = tasks
        self._starts = [0]
        self._holders: list[Allocation | None] = [None]

    def allocate(self, address: int, size: int) -> Allocation:
        allocation = Allocation(address, size)
        unwrapped = min(size, self.size - address)
        for start, length, offset in ((address, unwrapped, 0), (0, size - unwrapped, unwrapped)):
            for first, holder in self._replace(start, start + length, allocation) if length else ():
                holder.is_overwritten = True
                holder.users = self._tasks.join(holder.users)
                allocation.earlier += ((offset + first - start, task) for task in holder.users)
        return allocation

    def _replace(self, start: int, stop: int, allocation: Allocation) -> Iterator[tuple[int, Allocation]]:
        first, last = bisect_right(self._starts, start) - 1, bisect_left(self._starts, stop)
        covered = list(zip(self._starts[first:last], self._holders[first:last], strict=True))
        parts = [covered[0]] if covered[0][0] < start else []
        parts.append((start, allocation))
        if last == len(self._starts) or self._starts[last] > stop:
            parts.append((stop, covered[-1][1]))
        self._starts[first:last], self._holders[first:last] = zip(*parts, strict=True)
        return ((max(begin, start), holder) for begin, holder in covered if holder)


class Ring:
    """A ring fills a bank in a circle, so that loads can run as far ahead of their use as it has room for."""

    def __init__(self, tasks: Tasks, size: int, *, wraps: bool = True) -> None:
        self._space = AddressSpace(tasks, size)
        self._wraps = wraps
        self._next = 0
        self._allocations: dict[Hashable, Allocation] = {}

    def allocate(self, contents: Hashable, size: int) -> Allocation:
        """The allocation has nothing `written` unless the contents are still there."""
        if contents not in self._allocations or self._allocations[contents].is_overwritten:
            address = self._next if self._wraps or self._next + size <= self._space.size else 0
            self._allocations[contents] = self._space.allocate(address, size)
            self._next = (address + size) % self._space.size
        return self._allocations[contents]
