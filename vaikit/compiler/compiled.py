"""A back end hands over a compiled xmodel, and the names by which the rest of the deployment finds its way in it."""

from dataclasses import dataclass, field

from vaikit import xmodel
from vaikit.arch import UnprovenForm
from vaikit.errors import VaikitError
from vaikit.ir.dpu_graph import DpuGraph
from vaikit.records import Note


@dataclass(frozen=True)
class Compiled:
    """All mappings are keyed by a DpuGraph's name."""

    xmodel: xmodel.Graph
    graphs: tuple[DpuGraph, ...]
    """There is one for each DPU subgraph in the file."""
    tensor_names: dict[str, dict[str, str]] = field(default_factory=dict)
    """These are the names that a graph's inputs and outputs have in the file, where they differ."""
    subgraph_names: dict[str, str] = field(default_factory=dict)
    """This is the name that a graph has in the file, where it differs."""
    step_of_instruction: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """This is known only for code that vaikit generated."""
    cut_from: dict[str, str] = field(default_factory=dict)
    """This names the graph that another is a part of, where a back end has cut one."""
    notes: tuple[Note, ...] = ()
    unlocked: frozenset[UnprovenForm] = frozenset()
    """The code may have these forms."""

    def subgraph_name(self, graph: DpuGraph) -> str:
        return self.subgraph_names.get(graph.name, graph.name)

    def tensor_name(self, graph: DpuGraph, tensor: str) -> str:
        return self.tensor_names.get(graph.name, {}).get(tensor, tensor)


class PlacedOnCpu(VaikitError):
    """A backend will not put some layers on the DPU. The compiler then starts again with those on the CPU."""

    def __init__(self, reasons: dict[str, str]) -> None:
        super().__init__(
            "AMD's compiler leaves these layers to the CPU: "
            + "; ".join(f"{layer} ({reason})" for layer, reason in reasons.items())
            + ". Use --backend native, or compile from the float model."
        )
        self.reasons = reasons
