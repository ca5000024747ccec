"""Assigns addresses in DDR, and orders the saves and loads that meet there."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from vaikit.codegen.planning.tiles import OutputTile
from vaikit.codegen.scheduling.allocations import AddressSpace, Allocation
from vaikit.codegen.scheduling.tasks import Task, Tasks
from vaikit.codegen.views import Buffer, ImageView, ceil_div
from vaikit.ir.dpu_graph import CONSTANT_REGION, WORKSPACE_REGION, Address

REGION_LIMIT = 1 << 29
_ALIGNMENT = 64
_MOST_PAGES = 256


class Constants:
    """The constant region grows as the chosen schedule's instructions are made."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._addresses: dict[Hashable, int] = {}

    def address(self, contents: Hashable, values: Callable[[], np.ndarray], margin: int = 0) -> Address:
        if contents not in self._addresses:
            self.data += bytes(-len(self.data) % _ALIGNMENT + margin)
            self._addresses[contents] = len(self.data)
            self.data += values().astype(np.int8, copy=False).tobytes() + bytes(margin)
        return Address(CONSTANT_REGION, self._addresses[contents])


class Ddr:
    def __init__(self, tasks: Tasks, tiles: Sequence[OutputTile], ports: dict[str, Buffer], stripe_rows: int) -> None:
        self.constants = Constants()
        self.sizes: dict[int, int] = defaultdict(int)
        self._tasks = tasks
        self._stripe_rows = stripe_rows
        self._workspace = AddressSpace(tasks, 1 << 62)
        self._allocations: dict[Buffer, Allocation] = {}
        self._living: list[Buffer] = []
        self._saves: dict[tuple[Buffer, int], list[Task]] = defaultdict(list)
        self._last_cascade: dict[Buffer, int] = {}
        # A masked load reaches a little past both ends of its image.
        self._margins: dict[Buffer, int] = defaultdict(int)
        for op, cascade in {tile.op: tile.cascade for tile in tiles}.items():
            for view in (*op.reads, op.output):
                self._last_cascade[view.buffer] = cascade
                if view.row_bounds:
                    self._margins[view.buffer] = _ALIGNMENT
        for port in ports.values():
            self._allocations[port] = Allocation(_aligned(self.sizes[port.region]), self._size(port))
            self.sizes[port.region] = self._allocations[port].address + self._size(port)
        self.ports = {name: self._address(port) for name, port in ports.items()}

    def _address(self, buffer: Buffer) -> Address:
        if (data := buffer.data) is not None:
            return self.constants.address(buffer, lambda: data, self._margins[buffer])
        return Address(buffer.region, self._allocations[buffer].address + self._margins[buffer])

    def start(self, view: ImageView, row: int = 0) -> Address:
        base = self._address(view.buffer)
        return Address(base.region, base.offset + view.offset + row * view.row_stride)

    def before_loading(self, view: ImageView) -> list[Task]:
        waits = []
        for page in self._pages(view):
            if page in self._saves:
                self._saves[page] = self._tasks.join(self._saves[page])
                waits += self._saves[page]
        return waits

    def note_readers(self, buffer: Buffer, tasks: Sequence[Task]) -> None:
        """No token may pass from load to save, so a later save waits for the tasks that used what was loaded."""
        if buffer in self._allocations:
            self._allocations[buffer].users += tasks

    def before_saving(self, buffer: Buffer, cascade: int) -> list[Task]:
        if buffer not in self._allocations:
            self._allocations[buffer] = self._allocate(buffer, cascade)
        return self._allocations[buffer].before_writing()

    def note_save(self, view: ImageView, task: Task) -> None:
        self._allocations[view.buffer].users.append(task)
        for page in self._pages(view):
            self._saves[page] = [*self._saves[page], task]

    def _size(self, buffer: Buffer) -> int:
        return buffer.size + 2 * self._margins[buffer]

    def _allocate(self, buffer: Buffer, cascade: int) -> Allocation:
        """Reuses no buffer that the previous cascade read, since that may still be running."""
        self._living = [other for other in self._living if self._last_cascade[other] >= cascade - 1]
        address, size = 0, self._size(buffer)
        for allocation in sorted(map(self._allocations.__getitem__, self._living), key=lambda each: each.address):
            if allocation.address - address >= size:
                break
            address = _aligned(allocation.address + allocation.size)
        self._living.append(buffer)
        self.sizes[WORKSPACE_REGION] = max(self.sizes[WORKSPACE_REGION], address + size)
        return self._workspace.allocate(address, size)

    def _pages(self, view: ImageView) -> list[tuple[Buffer, int]]:
        """Saves and loads are matched by pages, each a whole number of the buffer's stripes."""
        rows, columns, channels = view.buffer.shape
        size = self._stripe_rows * ceil_div(rows, self._stripe_rows * _MOST_PAGES) * columns * channels
        size *= ceil_div(1024, size)
        start, stop = view.span
        return [(view.buffer, page) for page in range(start // size, ceil_div(stop, size))]


def _aligned(address: int) -> int:
    return address + -address % _ALIGNMENT
