"""Runs the stages of code generation in order, and checks what each one leaves."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from vaikit.arch import Target
from vaikit.codegen.checks import check_lowered, check_planned, check_scheduled
from vaikit.codegen.lowering import lower
from vaikit.codegen.operations import EngineOp, Kind
from vaikit.codegen.planning.layouts import OpGraph
from vaikit.codegen.scheduling.ddr import REGION_LIMIT
from vaikit.codegen.scheduling.program import write_program
from vaikit.codegen.search import KnownPlans, Schedule, best_schedule, shapes_of
from vaikit.codegen.views import Buffer
from vaikit.errors import MachineCodeError
from vaikit.ir.dpu_graph import CONSTANT_REGION, DpuGraph, MachineCode
from vaikit.isa import encode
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
    tried = set()

    def scheduled(ops: list[EngineOp], ports: dict[str, Buffer]) -> Schedule:
        check_lowered(ops)
        tried.add(shapes_of(ops))
        return best_schedule(OpGraph(ops, ports, target), progress, known)

    best = scheduled(*lower(graph, target))
    # Folding and transposing fill the engines' rows, but can add trips through DDR that lowering only estimates.
    # In a small graph those decide, so it is scheduled without them too, where that could win.
    for transposes in (True, False) if len(best.built.tasks) < _SMALL_GRAPH_TASKS else ():
        ops, ports = lower(graph, target, folds=False, transposes=transposes)
        least = max(sum(op.cycles for op in ops if op.kind == kind) for kind in (Kind.CONV, Kind.ELEW))
        if least < best.cycles and shapes_of(ops) not in tried:
            best = min(best, scheduled(ops, ports), key=lambda option: option.cycles)
    return machine_code(graph, best, target)


def machine_code(graph: DpuGraph, schedule: Schedule, target: Target) -> MachineCode:
    _, order, built = schedule
    check_planned(order.live_ranges.values(), target)
    check_scheduled(built.tasks)
    instructions, steps = write_program(built.tasks, built.ddr.constants, target)
    constants = bytes(built.ddr.constants.data)
    sizes = {**built.ddr.sizes, CONSTANT_REGION: len(constants)}
    sizes = {region: size for region, size in sorted(sizes.items()) if size}
    if max(sizes.values()) > REGION_LIMIT:
        raise MachineCodeError(
            f"{graph.name!r} needs {max(sizes.values()) >> 20} MiB in one region of DDR, and the DPU can address "
            f"{REGION_LIMIT >> 20}. Use a smaller input, or cut the model in two with --cpu LAYER."
        )
    numbers = {step: number for number, step in enumerate(graph.steps)}
    return MachineCode(encode(instructions), constants, sizes, built.ddr.ports, tuple(numbers[step] for step in steps))
