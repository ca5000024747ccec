"""Gives an already compiled xmodel new machine code, for the same or another DPU."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from vaikit import vitis, xmodel
from vaikit.arch import Target
from vaikit.compiler.compiled import Compiled
from vaikit.compiler.native import generate_programs
from vaikit.compiler.variant import History, Variant
from vaikit.deployment.checks import differences, noise_inputs
from vaikit.errors import MachineCodeError, ModelError
from vaikit.frontends.bindings import python_node
from vaikit.ir.dpu_graph import DpuGraph
from vaikit.records import Note, Progress, Rewrite
from vaikit.reference import execute
from vaikit.sim import Simulator
from vaikit.xmodel.assemble import reassemble


@dataclass(frozen=True)
class Recovered:
    """This is what a compiled file computes, fitted to a new target."""

    original: xmodel.Graph
    variant: Variant
    graphs: dict[str, DpuGraph]
    """These are the model's DPU subgraphs, by their names in the file."""


def recover(original: xmodel.Graph, target: Target, bindings: Mapping[str, str]) -> Recovered:
    graphs = {}
    rewrites: list[Rewrite] = []
    for index, graph in enumerate(vitis.dpu_graphs(original)):
        fitted, fired = vitis.retarget(graph, target)
        graphs[graph.name] = dataclasses.replace(fitted, name=f"dpu_{index}")
        rewrites += fired
    model, notes = vitis.read_compiled(original, graphs, bindings=bindings, python_node=python_node)
    history = History(rewrites=tuple(rewrites), notes=tuple(notes))
    return Recovered(original, Variant(model, None, history, is_finished=True), graphs)


def rebuild(recovered: Recovered, target: Target, progress: Progress) -> Compiled:
    """The file keeps its subgraphs, its CPU operators and the names of its inputs and outputs."""
    graphs = recovered.graphs
    notes = _compare_with_old_code(recovered, progress)
    as_in_file = [dataclasses.replace(graph, name=name) for name, graph in graphs.items()]
    programs = generate_programs(as_in_file, target, progress)
    return Compiled(
        reassemble(recovered.original, programs, target),
        tuple(graphs.values()),
        subgraph_names={graph.name: name for name, graph in graphs.items()},
        step_of_instruction={graphs[graph.name].name: code.step_of_instruction for graph, code in programs},
        notes=tuple(notes),
    )


def _compare_with_old_code(recovered: Recovered, progress: Progress) -> list[Note]:
    """The code is what the board ran. The graph beside it only describes it, and has been seen to do so wrongly."""
    programs = xmodel.dpu_subgraphs(recovered.original)
    unchecked = []
    for done, program in enumerate(programs):
        progress("Simulating the old code", done, len(programs))
        inputs = noise_inputs(program, seed=1)
        try:
            expected = Simulator(program).run(inputs)
        except MachineCodeError as error:
            unchecked.append(Note(f"The new code could not be compared with the old. {error}", "warning"))
            continue
        if problems := differences(program.name, execute(recovered.graphs[program.name], inputs), expected):
            raise ModelError(
                f"The xmodel's machine code does not compute what its graph says ({problems[0]}), so a rebuilt file "
                "would give other results. Compile the quantized or the float model that it was made from."
            )
    progress("Simulating the old code", len(programs), len(programs))
    return unchecked or [Note("On seeded noise, the rebuilt graph gives every byte that the old machine code gives.")]
