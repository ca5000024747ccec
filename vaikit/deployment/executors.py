"""These executors stand in for the board's DPU on a host."""

import functools

import numpy as np

from vaikit import xmodel
from vaikit.reference import ReferenceExecutor
from vaikit.runtime import Arrays
from vaikit.sim import Simulator
from vaikit.vitis import dpu_graphs


class SimulatedDpu:
    """This executor runs the xmodel's machine code."""

    cores = 1

    def __init__(self, graph: xmodel.Graph) -> None:
        self._programs = programs = {program.name: program for program in xmodel.dpu_subgraphs(graph)}
        self._simulator = functools.cache(lambda name: Simulator(programs[name]))

    def tensors(self, subgraph: str) -> dict[str, tuple[int, int]]:
        program = self._programs.get(subgraph)
        return {each.name: (each.size, each.position) for each in program.inputs + program.outputs} if program else {}

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        ports, simulator = self._programs[subgraph].inputs, self._simulator(subgraph)
        results = [
            simulator.run({port.name: inputs[port.name][index].reshape(port.shape) for port in ports})
            for index in range(len(next(iter(inputs.values()))))
        ]
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


class ReferenceDpu(SimulatedDpu):
    """This executor computes the xmodel's quantized graph, without its machine code."""

    def __init__(self, graph: xmodel.Graph) -> None:
        super().__init__(graph)
        self._executors = {each.name: ReferenceExecutor(each) for each in dpu_graphs(graph)}

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        executor = self._executors[subgraph]
        return executor.run({x.name: inputs[x.name].reshape(-1, *x.shape[1:]) for x in executor.graph.inputs})
