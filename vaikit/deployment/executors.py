"""What stands in for the board's DPU on a host."""

from collections.abc import Callable

import numpy as np

from vaikit import xmodel
from vaikit.errors import DeploymentError
from vaikit.reference import ReferenceExecutor
from vaikit.runner import Arrays, Json
from vaikit.sim import Simulator


class SimulatedDpu:
    """Runs the xmodel's machine code."""

    cores = 1

    def __init__(self, graph: xmodel.Graph) -> None:
        self._programs = {program.name: program for program in xmodel.dpu_subgraphs(graph)}
        self._simulators: dict[str, Simulator] = {}

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        if subgraph not in self._simulators:
            self._simulators[subgraph] = Simulator(self._programs[subgraph])
        return _item_by_item(self._simulators[subgraph].run, inputs)


class ReferenceDpu:
    """Computes the xmodel's quantized graph, without its machine code."""

    cores = 1

    def __init__(self, graph: xmodel.Graph) -> None:
        from vaikit.vitis import dpu_graphs

        self._executors = {each.name: ReferenceExecutor(each) for each in dpu_graphs(graph)}

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        return self._executors[subgraph].run(inputs)


def _item_by_item(run: Callable[[Arrays], Arrays], inputs: Arrays) -> Arrays:
    count = len(next(iter(inputs.values())))
    results = [run({name: array[index : index + 1] for name, array in inputs.items()}) for index in range(count)]
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def check_belongs(graph: xmodel.Graph, manifest: Json) -> None:
    """An xmodel may be swapped for a rebuilt one, but not for one with other tensors."""
    programs = {program.name: program for program in xmodel.dpu_subgraphs(graph)}
    for step in (step for variant in manifest["variants"] for step in variant["steps"] if step["kind"] == "dpu"):
        program = programs.get(step["subgraph"])
        found = [
            {port.name: (port.shape[1:], port.position) for port in ports}
            for ports in ((program.inputs, program.outputs) if program else ())
        ]
        wanted = [
            {tensor["name"]: (tuple(tensor["shape"][1:]), tensor["position"]) for tensor in step[side]}
            for side in ("tensors_in", "tensors_out")
        ]
        if found != wanted:
            raise DeploymentError(
                f"{manifest['xmodel']} does not belong to this deployment: it has no subgraph {step['subgraph']!r} "
                "with the tensors that the manifest lists. Copy the folder again, or compile again."
            )
