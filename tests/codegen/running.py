"""Runs generated code on the simulator, beside the reference executor."""

import numpy as np

from vaikit import xmodel
from vaikit.codegen import generate
from vaikit.reference import execute
from vaikit.sim import Simulator, check_program
from vaikit.xmodel.assemble import assemble


def compiled(graph, target, code=None):
    """The graph's xmodel, its program, and the names that its tensors have there."""
    written, names = assemble(graph.name, [(graph, code or generate(graph, target))], target)
    (program,) = xmodel.dpu_subgraphs(written)
    return written, program, names[graph.name]


def random_inputs(graph, seed=0):
    random = np.random.default_rng(seed)
    return {tensor.name: random.integers(-128, 128, tensor.shape, np.int8) for tensor in graph.inputs}


def assert_exact(graph, target, code=None):
    """Returns the program, which is sound and gives the reference executor's bytes."""
    _, program, names = compiled(graph, target, code)
    assert check_program(program, target.unlocked) == []
    inputs = random_inputs(graph)
    outputs = Simulator(program).run({names.get(name, name): values for name, values in inputs.items()})
    for name, expected in execute(graph, inputs).items():
        np.testing.assert_array_equal(outputs[names.get(name, name)].reshape(expected.shape), expected, err_msg=name)
    return program
