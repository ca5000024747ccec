"""`--backend vitis`: vaikit reads, rewrites and quantizes the model, and AMD's compiler generates the code."""

import itertools
from collections.abc import Sequence

import onnx_ir as ir

from vaikit import vitis, xmodel
from vaikit.arch import Target
from vaikit.compiler.compiled import Compiled, PlacedOnCpu
from vaikit.errors import MachineCodeError
from vaikit.ir.dpu_graph import DpuGraph
from vaikit.ir.metadata import is_on_dpu, set_subgraph, subgraph_of
from vaikit.records import Note

_REASONS_SHOWN = 5


def compile_with_vitis(
    name: str, graphs: Sequence[DpuGraph], target: Target, *, image: str | None, timeout: float
) -> Compiled:
    """Raises PlacedOnCpu where AMD's compiler refuses some layers. It may cut a graph in parts: see `follow_cuts`."""
    export = vitis.export_quantized(name, graphs)
    compiled, log = vitis.run_compiler(export.graph, target, image=image, timeout=timeout)
    reasons = vitis.left_to_cpu(export, compiled, log)
    programs = xmodel.dpu_subgraphs(compiled)
    if not programs:
        listed = "".join(f"\n  {layer}: {reason}" for layer, reason in list(reasons.items())[:_REASONS_SHOWN])
        raise MachineCodeError(
            "AMD's compiler reported success, but its file has no DPU subgraph. Check that its version knows "
            f"{target.name}, or leave out --backend, and vaikit generates the code itself.{listed}"
        )
    if others := {program.fingerprint for program in programs} - {target.fingerprint}:
        raise MachineCodeError(
            f"AMD's compiler built the file for {others.pop():#x}, not for {target.fingerprint_hex}, and the board "
            "would refuse it. Use the version of Vitis AI that matches the board, or leave out --backend."
        )
    if reasons:
        raise PlacedOnCpu(reasons)
    pieces = vitis.pieces(export, graphs, compiled)
    notes = [Note("The machine code comes from AMD's compiler, vai_c_xir.")]
    if len(pieces) > len(graphs):
        notes.append(Note(f"AMD's compiler made {len(pieces)} DPU subgraphs where vaikit's own makes {len(graphs)}."))
    return Compiled(
        compiled,
        tuple(piece.graph for piece in pieces),
        tensor_names={piece.graph.name: piece.tensor_names for piece in pieces},
        subgraph_names={piece.graph.name: piece.subgraph for piece in pieces},
        cut_from={piece.graph.name: piece.whole for piece in pieces if piece.graph.name != piece.whole},
        notes=tuple(notes),
    )


def follow_cuts(model: ir.Model, compiled: Compiled) -> None:
    """Cuts the model's DPU subgraphs where AMD's compiler has cut them."""
    runs = [(scope, name, list(run)) for scope in model.graphs() for name, run in itertools.groupby(scope, subgraph_of)]
    for scope, name, run in runs:
        nodes = {node.name: node for node in run if is_on_dpu(node)}
        for graph in compiled.graphs:
            if compiled.cut_from.get(graph.name) == name:
                members = [nodes.pop(step.name) for step in graph.steps if step.name == step.node]
                for node in members:
                    set_subgraph(node, graph.name)
                if nodes:
                    scope.remove(members)
                    scope.insert_before(next(iter(nodes.values())), members)
