"""Runs the stages of code generation in order, and checks what each one leaves."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from vaikit.arch import Target
from vaikit.codegen.checks import check_lowered, check_planned, check_scheduled
from vaikit.codegen.lowering import lower
from vaikit.codegen.planning.layouts import OpGraph
from vaikit.codegen.scheduling.ddr import REGION_LIMIT
from vaikit.codegen.scheduling.program import write_program
from vaikit.codegen.search import KnownPlans, best_schedule
from vaikit.codegen.views import Buffer
from vaikit.errors import MachineCodeError
from vaikit.ir.dpu_graph import CONSTANT_REGION, DpuGraph, MachineCode
from vaikit.isa import encode
from vaikit.records import Progress, no_progress


@contextmanager
def _collecting_seldom() -> Iterator[None]:
    """A schedule is millions of small objects, and Python's usual garbage collection would double the time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(500_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_collecting_seldom()
def generate(
    graph: DpuGraph, target: Target, *, progress: Progress = no_progress, known: KnownPlans | None = None
) -> MachineCode:
    """Returns a graph's machine code. Calls that share `known` search only once for graphs of the same shapes."""
    ops, ports = lower(graph, target)
    check_lowered(ops, target)
    return machine_code(graph.name, OpGraph(ops, target), ports, progress, known)


def machine_code(
    name: str,
    graph: OpGraph,
    ports: dict[str, Buffer],
    progress: Progress = no_progress,
    known: KnownPlans | None = None,
) -> MachineCode:
    _, order, built = best_schedule(graph, list(ports.values()), progress, known)
    check_planned(order.live_ranges.values(), graph.target)
    check_scheduled(built.tasks)
    instructions, steps = write_program(built.tasks, built.ddr.constants, graph.target)
    constants = bytes(built.ddr.constants.data)
    sizes = {**built.ddr.sizes, CONSTANT_REGION: len(constants)}
    sizes = {region: size for region, size in sorted(sizes.items()) if size}
    if max(sizes.values()) > REGION_LIMIT:
        raise MachineCodeError(
            f"{name!r} needs {max(sizes.values()) >> 20} MiB in one region of DDR, and the DPU can address "
            f"{REGION_LIMIT >> 20}. Use a smaller input, or cut the model in two with --cpu LAYER."
        )
    addresses = {port: built.ddr.address(buffer) for port, buffer in ports.items()}
    return MachineCode(encode(instructions), constants, sizes, addresses, tuple(steps))
