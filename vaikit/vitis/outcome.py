"""Finds an export's steps and tensors in what AMD's compiler made of it.

That compiler adds suffixes to names, moves reshapes, and cuts a graph into its unconnected parts.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vaikit import xmodel
from vaikit.errors import MachineCodeError
from vaikit.ir.dpu_graph import DpuGraph, Tensor
from vaikit.ir.traversal import reachable
from vaikit.vitis.export import Export
from vaikit.vitis.tool import NATIVE_ADVICE
from vaikit.xmodel.program import Wiring

_CPU_VERDICT = re.compile(r"xir::Op\{name = (.*?), type = [^}]*\} has been assigned to CPU:? ?\[?(.*?)\]?\.?\s*$", re.M)
_CONVERSIONS = ("data", "data-fix", "const", "const-fix", "fix", "fix2float", "float2fix")
_RESHAPES = ("reshape", "reshape-fix")


@dataclass(frozen=True)
class Piece:
    """A piece is the part of an exported graph that became one DPU subgraph."""

    graph: DpuGraph
    whole: str
    """This is the name of the exported graph."""
    subgraph: str
    tensor_names: dict[str, str]


def left_to_cpu(export: Export, compiled: xmodel.Graph, log: str) -> dict[str, str]:
    """Returns the user's layers that the compiler keeps off the DPU, each with the reason in its log."""
    logged = dict(_CPU_VERDICT.findall(log))
    reasons: dict[str, str] = {}
    for op in _cpu_work(compiled):
        origins = [name for name in export.steps if name in op.name]
        if not origins:
            raise _unmatched(f"an operator {op.name!r} ({op.type}) on the CPU that comes from no layer")
        step = export.steps[max(origins, key=len)]
        for layer in step.layers or (step.name,):
            reasons.setdefault(layer, logged.get(op.name) or f"its log gives no reason for this {op.type}")
    return reasons


def _cpu_work(compiled: xmodel.Graph) -> list[xmodel.Op]:
    """Returns the CPU operators that have to run, apart from conversions.

    A reshape changes no byte, so it need not run unless it lies between two operators that work.
    """
    dpu_parts = [part for part in compiled.sorted_subgraphs() if part.get("device") == "DPU"]
    on_dpu = {name for part in dpu_parts for name in part.all_op_names()}
    working = on_dpu | {op.name for op in compiled.ops if op.type not in (*_CONVERSIONS, *_RESHAPES)}
    wiring = Wiring(compiled)
    between = reachable(working, wiring.readers.__getitem__) & reachable(working, lambda name: wiring.ops[name].inputs)
    return [op for op in compiled.ops if op.name in between and op.name not in on_dpu and op.type not in _CONVERSIONS]


def pieces(export: Export, graphs: Sequence[DpuGraph], compiled: xmodel.Graph) -> list[Piece]:
    """Returns a piece for each DPU subgraph of a file in which nothing was left to the CPU."""
    names = {tensor: export.port_names[graph.name][tensor.name] for graph in graphs for tensor in graph.outputs}
    found = [
        (program, {_origin(port, names): port.name for port in program.outputs})
        for program in xmodel.dpu_subgraphs(compiled)
    ]
    result = []
    for graph in graphs:
        own = [(program, outputs) for program, outputs in found if set(outputs) <= set(graph.outputs)]
        if sorted(tensor.name for _, outputs in own for tensor in outputs) != sorted(t.name for t in graph.outputs):
            raise _unmatched(f"other outputs than {graph.name} has")
        parts = [_part(graph, outputs, f"_{index}" * (len(own) > 1)) for index, (_, outputs) in enumerate(own)]
        if sum(len(part.steps) for part in parts) > len(graph.steps):
            raise _unmatched(f"steps of {graph.name} in two subgraphs")
        for part, (program, outputs) in zip(parts, own, strict=True):
            wanted = {tensor: export.port_names[graph.name][tensor.name] for tensor in part.inputs}
            inputs = {_origin(port, wanted): port.name for port in program.inputs}
            if not len(inputs) == len(wanted) == len(program.inputs):
                raise _unmatched(f"other inputs than {graph.name} has")
            tensor_names = {tensor.name: name for tensor, name in (inputs | outputs).items()}
            result.append(Piece(part, graph.name, program.name, tensor_names))
    return result


def _origin(port: xmodel.DdrTensor, exported: Mapping[Tensor, str]) -> Tensor:
    """Returns the only tensor of the port's size and position, or else the one whose name the port has kept."""
    alike = [tensor for tensor in exported if (math.prod(tensor.shape), tensor.position) == (port.size, port.position)]
    if len(alike) == 1:
        return alike[0]
    stems = {tensor: re.sub(r"_fix(\(\d+\))?$", "", exported[tensor]) for tensor in alike}
    named = [t for t in alike if exported[t] in port.name] or [t for t in alike if stems[t] in port.name]
    if not named:
        raise _unmatched(f"a tensor {port.name!r} that vaikit cannot trace to the model")
    return max(named, key=lambda tensor: len(stems[tensor]))


def _part(graph: DpuGraph, outputs: Mapping[Tensor, str], suffix: str) -> DpuGraph:
    """Returns the part of a graph that these outputs need."""
    sources = {step.output: step.inputs for step in graph.steps}
    needed = reachable(outputs, lambda tensor: sources.get(tensor, ()))
    inputs = tuple(tensor for tensor in graph.inputs if tensor in needed)
    results = tuple(tensor for tensor in graph.outputs if tensor in outputs)
    return DpuGraph(graph.name + suffix, inputs, results, tuple(step for step in graph.steps if step.output in needed))


def _unmatched(what: str) -> MachineCodeError:
    return MachineCodeError(
        f"AMD's compiler wrote a file with {what}, so vaikit cannot build a deployment around it. To use that "
        f"compiler by hand, write its input with `vaikit quantize -o FILE.xmodel`. {NATIVE_ADVICE}"
    )
