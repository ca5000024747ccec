"""Generates machine code for a quantized DPU subgraph. docs/code-generation.md follows one through every stage."""

from vaikit.arch import Target
from vaikit.codegen.checks import check_lowered, check_planned, check_scheduled
from vaikit.codegen.lowering import lower
from vaikit.codegen.scheduling.ddr import REGION_LIMIT
from vaikit.codegen.scheduling.program import write_program
from vaikit.codegen.search import best_schedule
from vaikit.errors import MachineCodeError
from vaikit.ir.dpu_graph import CONSTANT_REGION, DpuGraph, MachineCode
from vaikit.isa import encode
from vaikit.records import Progress, no_progress

__all__ = ["generate"]


def generate(graph: DpuGraph, target: Target, *, progress: Progress = no_progress) -> MachineCode:
    ops, ports = lower(graph, target)
    check_lowered(ops, target)
    _, order, built = best_schedule(ops, list(ports.values()), target, progress)
    check_planned(order.live_ranges.values(), target)
    check_scheduled(built.tasks)
    instructions, steps = write_program(built.tasks)
    constants = bytes(built.ddr.constants.data)
    sizes = {
        region: size for region, size in sorted({**built.ddr.sizes, CONSTANT_REGION: len(constants)}.items()) if size
    }
    if max(sizes.values()) > REGION_LIMIT:
        raise MachineCodeError(
            f"{graph.name!r} needs {max(sizes.values()) >> 20} MiB in one region of DDR, and the DPU can address "
            f"{REGION_LIMIT >> 20}. Use a smaller input, or cut the model in two with --cpu LAYER."
        )
    addresses = {name: built.ddr.address(buffer) for name, buffer in ports.items()}
    return MachineCode(encode(instructions), constants, sizes, addresses, tuple(steps))
