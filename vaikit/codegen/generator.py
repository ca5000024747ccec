"""Runs the stages of code generation in order, and checks what each one leaves."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from vaikit.arch import Target
from vaikit.codegen.checks import check_lowered, check_planned, check_scheduled
from vaikit.codegen.geometry import compute_cycles
from vaikit.codegen.lowering import lower
from vaikit.codegen.planning.layouts import OpGraph
from vaikit.codegen.scheduling.ddr import REGION_LIMIT
from vaikit.codegen.scheduling.program import write_program
from vaikit.codegen.search import KnownPlans, Schedule, best_schedule, shapes_of
from vaikit.codegen.views import Buffer
from vaikit.errors import MachineCodeError
from vaikit.ir.dpu_graph import CONSTANT_REGION, DpuGraph, MachineCode
from vaikit.isa import Engine, encode
from vaikit.records import Progress, no_progress

_SMALL_GRAPH_TASKS = 2000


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
    known = {} if known is None else known
    ops, ports = lower(graph, target)
    check_lowered(ops, target)
    schedule = best_schedule(OpGraph(ops, target), list(ports.values()), progress, known)
    # Folding and transposing fill the engines' rows, but can add trips through DDR that lowering only estimates.
    # In a small graph those decide, so the plain shapes are scheduled too, if they could win.
    if len(schedule.built.tasks) < _SMALL_GRAPH_TASKS:
        plain, plain_ports = lower(graph, target, reshapes=False)
        least = sum(compute_cycles(op, target) for op in plain if op.engine == Engine.CONV)
        if least < schedule.cycles and shapes_of(plain) != shapes_of(ops):
            check_lowered(plain, target)
            other = best_schedule(OpGraph(plain, target), list(plain_ports.values()), no_progress, known)
            schedule, ports = (other, plain_ports) if other.cycles < schedule.cycles else (schedule, ports)
    return machine_code(graph.name, schedule, ports, target)


def machine_code(name: str, schedule: Schedule, ports: dict[str, Buffer], target: Target) -> MachineCode:
    _, order, built = schedule
    check_planned(order.live_ranges.values(), target)
    check_scheduled(built.tasks)
    instructions, steps = write_program(built.tasks, built.ddr.constants, target)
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
