"""The far end of `link`: it reads xmodels and simulates their code until its input ends."""

import contextlib
import functools
import pickle
import sys

import numpy as np

from vaikit import xmodel
from vaikit.sim import Simulator

read_xmodel = functools.cache(xmodel.read_xmodel)


def programs(path):
    return {program.name: program for program in xmodel.dpu_subgraphs(read_xmodel(path))}


def describe(path):
    return [
        {
            "name": child.name,
            "attributes": {name: child.get(name) for name in ("device", "dpu_fingerprint") if name in child.attributes},
            **{
                side: [(port.name, port.shape, port.position) for port in getattr(program, side)]
                for side in ("inputs", "outputs")
                if (program := programs(path).get(child.name))
            },
        }
        for child in read_xmodel(path).sorted_subgraphs()
    ]


def run(path, subgraph, buffers):
    program = programs(path)[subgraph]
    inputs = {port.name: np.frombuffer(buffers[port.name], np.int8).reshape(port.shape) for port in program.inputs}
    return {name: array.tobytes() for name, array in Simulator(program).run(inputs).items()}


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        while True:
            action, *arguments = pickle.load(sys.stdin.buffer)
            pickle.dump({"describe": describe, "run": run}[action](*arguments), sys.stdout.buffer, protocol=4)
            sys.stdout.flush()
