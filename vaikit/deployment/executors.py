"""What stands in for the board's DPU on a host."""

import numpy as np

from vaikit import xmodel
from vaikit.reference import ReferenceExecutor
from vaikit.runtime import Arrays
from vaikit.sim import Simulator
from vaikit.vitis import dpu_graphs


class _HostDpu:
    cores = 1

    def __init__(self, graph: xmodel.Graph) -> None:
        self._programs = {program.name: program for program in xmodel.dpu_subgraphs(graph)}

    def tensors(self, subgraph: str) -> dict[str, tuple[int, int]]:
        program = self._programs.get(subgraph)
        return (
            {port.name: (port.size, port.position) for port in (*program.inputs, *program.outputs)} if program else {}
        )


class SimulatedDpu(_HostDpu):
    """Runs the xmodel's machine code."""

    def __init__(self, graph: xmodel.Graph) -> None:
        super().__init__(graph)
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


class ReferenceDpu(_HostDpu):
    """Computes the xmodel's quantized graph, without its machine code."""

    def __init__(self, graph: xmodel.Graph) -> None:
        super().__init__(graph)
        self._executors = {each.name: ReferenceExecutor(each) for each in dpu_graphs(graph)}

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        executor = self._executors[subgraph]
        return executor.run(
            {port.name: inputs[port.name].reshape(-1, *port.shape[1:]) for port in executor.graph.inputs}
        )
