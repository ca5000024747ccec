"""This module makes VART's runners when they are needed, within the board's contiguous memory.

A runner takes its buffers when it is made, and a failed allocation aborts the process. The runners of one subgraph
share its code and weights, and each has its own workspace, inputs and outputs.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .errors import DeploymentError


@dataclass
class RunnerPool:
    """A RunnerPool holds the runners of one subgraph."""

    create: Callable[[], Any]
    shared_bytes: int
    bytes_a_runner: int
    count: int = 0
    busy: int = 0
    idle: deque[Any] = field(default_factory=deque)

    def size(self, count: int) -> int:
        return self.shared_bytes + count * self.bytes_a_runner if count else 0

    def release(self) -> None:
        self.count, self.idle = 0, deque()


class RunnerPools:
    """This class lends out runners, each to one thread at a time, since a runner is not re-entrant."""

    def __init__(self, pools: dict[str, RunnerPool], cores: int, budget: float) -> None:
        self._pools, self._cores, self._budget = pools, cores, budget  # The pool that was used last comes last.
        self._changed = threading.Condition()

    def __contains__(self, name: str) -> bool:
        return name in self._pools

    @contextlib.contextmanager
    def borrow(self, name: str, *, every_core: bool = False) -> Iterator[Any]:
        """Lends a runner. A subgraph gets one for each core once calls overlap, or `every_core` says that they will."""
        with self._changed:
            pool = self._pools[name] = self._pools.pop(name)
            while not self._provide(name, pool, every_core):
                self._changed.wait()
            # The runner goes back to the queue that it came from, which is dropped if the pool grows meanwhile.
            queue, runner = pool.idle, pool.idle.popleft()
            pool.busy += 1
        try:
            yield runner
        finally:
            with self._changed:
                queue.append(runner)
                pool.busy -= 1
                self._changed.notify_all()

    def release(self) -> None:
        for pool in self._pools.values():
            pool.release()

    def _provide(self, name: str, pool: RunnerPool, every_core: bool) -> bool:
        """Tries to give a pool an idle runner, and tells whether it has one."""
        wants_more = pool.count < self._cores and (every_core or (pool.count and not pool.idle))
        if wants_more and self._free() >= pool.size(pool.count + self._cores) - pool.size(pool.count):
            # VART deals out the cores in turn as runners are made, so only a whole new set is sure to cover them all.
            pool.count, pool.idle = self._cores, deque(pool.create() for _ in range(self._cores))
        if not pool.count:
            if pool.size(1) > self._budget:
                raise DeploymentError(
                    f"{name} needs {pool.size(1) / 2**20:.1f} MB of contiguous memory, but the board has "
                    f"{self._budget / 2**20:.1f} MB for it. Raise `cma=` in the kernel's boot arguments, or set "
                    "VAIKIT_CMA_MB if the DPU has more than that."
                )
            for other in self._pools.values():
                if not other.busy and self._free() < pool.size(1):
                    other.release()
            if self._free() >= pool.size(1):
                pool.count, pool.idle = 1, deque([pool.create()])
        return bool(pool.idle)

    def _free(self) -> float:
        return self._budget - sum(pool.size(pool.count) for pool in self._pools.values())
