"""The default backend: vaikit's own code generator."""

from collections.abc import Sequence

from vaikit import codegen
from vaikit.arch import Target
from vaikit.compiler.compiled import Compiled
from vaikit.ir.dpu_graph import DpuGraph, MachineCode
from vaikit.records import Progress
from vaikit.xmodel.assemble import ModelEnds, assemble


def generate_programs(
    graphs: Sequence[DpuGraph], target: Target, progress: Progress
) -> list[tuple[DpuGraph, MachineCode]]:
    known: codegen.KnownPlans = {}
    return [(graph, codegen.generate(graph, target, progress=progress, known=known)) for graph in graphs]


def compile_natively(
    name: str, graphs: Sequence[DpuGraph], target: Target, progress: Progress, ends: ModelEnds | None = None
) -> Compiled:
    programs = generate_programs(graphs, target, progress)
    graph, tensor_names = assemble(name, programs, target, ends)
    steps = {each.name: code.step_of_instruction for each, code in programs}
    return Compiled(graph, tuple(graphs), tensor_names, step_of_instruction=steps, unlocked=target.unlocked)
