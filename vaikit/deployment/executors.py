"""What stands in for the board's DPU on a host."""

import math

import numpy as np

from vaikit import xmodel
from vaikit.errors import DeploymentError
from vaikit.reference import ReferenceExecutor
from vaikit.runner import Arrays, Json
from vaikit.sim import Simulator
from vaikit.vitis import dpu_graphs


class SimulatedDpu:
    """Runs the xmodel's machine code."""

    cores = 1

    def __init__(self, graph: xmodel.Graph) -> None:
        self._programs = {program.name: program for program in xmodel.dpu_subgraphs(graph)}
        self._simulators: dict[str, Simulator] = {}

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        program = self._programs[subgraph]
        if subgraph not in self._simulators:
            self._simulators[subgraph] = Simulator(program)
        results = [
            self._simulators[subgraph].run(
                {port.name: inputs[port.name][index].reshape(port.shape) for port in program.inputs}
            )
            for index in range(len(next(iter(inputs.values()))))
        ]
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


class ReferenceDpu:
    """Computes the xmodel's quantized graph, without its machine code."""

    cores = 1

    def __init__(self, graph: xmodel.Graph) -> None:
        self._executors = {each.name: ReferenceExecutor(each) for each in dpu_graphs(graph)}

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        executor = self._executors[subgraph]
        return executor.run(
            {port.name: inputs[port.name].reshape(-1, *port.shape[1:]) for port in executor.graph.inputs}
        )


def check_belongs(graph: xmodel.Graph, manifest: Json) -> None:
    """An xmodel may be swapped for a rebuilt one, but not for one with other tensors. Only sizes count,
    since AMD's compiler may leave a first or last reshape out of its subgraph.
    """
    programs = {program.name: program for program in xmodel.dpu_subgraphs(graph)}
    for step in (step for variant in manifest["variants"] for step in variant["steps"] if step["kind"] == "dpu"):
        program = programs.get(step["subgraph"])
        found = [
            {port.name: (port.size, port.position) for port in ports}
            for ports in ((program.inputs, program.outputs) if program else ())
        ]
        wanted = [
            {tensor["name"]: (math.prod(tensor["shape"][1:]), tensor["position"]) for tensor in step[side]}
            for side in ("tensors_in", "tensors_out")
        ]
        if found != wanted:
            raise DeploymentError(
                f"{manifest['xmodel']} does not belong to this deployment: it has no subgraph {step['subgraph']!r} "
                "with the tensors that the manifest lists. Copy the folder again, or compile again."
            )
