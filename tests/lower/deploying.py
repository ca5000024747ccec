"""Compiles a model as a user would, and checks the deployment against the model's own results."""

import numpy as np

import vaikit


def sqnr_db(expected, actual):
    return 10 * np.log10(np.sum(np.square(expected)) / max(np.sum(np.square(expected - actual)), 1e-30))


def run(deployment, inputs, on):
    (output,) = vaikit.load(deployment.folder, on=on).run(inputs).values()
    return output


def operators(deployment, device):
    parts = [part for part in deployment.report["subgraphs"] if part["device"] == device]
    return [[node["op"] for node in part["nodes"]] for part in parts]


def check_one_subgraph(deployment, edges=()):
    """Everything is in one DPU subgraph, but for a trailing softmax and the operators named in `edges`."""
    assert len(operators(deployment, "DPU")) == 1
    assert {op for part in operators(deployment, "CPU") for op in part} <= {"Softmax", *edges}


def check_float(deployment, inputs, expected):
    np.testing.assert_allclose(run(deployment, inputs, "float"), expected, atol=1e-3 * np.abs(expected).max())


def simulate(deployment, inputs):
    """The simulator's result, which must equal the reference executor's."""
    simulated = run(deployment, inputs, "sim")
    np.testing.assert_array_equal(simulated, run(deployment, inputs, "reference"))
    return simulated
