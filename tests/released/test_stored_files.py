"""What users stored in format 1 still opens, runs, verifies, evaluates and rebuilds."""

import json

import numpy as np
import pytest

import vaikit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ON_THE_DPU = ("classifier", "mixed", "approximate", "kept_in_float", "lengths", "bound", "stateful", "loop")
DEPLOYMENTS = (*ON_THE_DPU, "cpu_only")


def assert_released_outputs(deployment, stored, name, executor="sim"):
    outputs, expected = (
        deployment.run(dict(np.load(stored / f"{name}.in.npz"))),
        np.load(stored / f"{name}.{executor}.npz"),
    )
    assert list(outputs) == list(expected)
    for key, array in outputs.items():
        np.testing.assert_allclose(array, expected[key], rtol=1e-4, atol=1e-6, strict=True)


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_a_deployment_runs_on_every_executor(stored, name):
    for on, recorded in (("sim", "sim"), ("reference", "sim"), ("float", "float")):
        assert_released_outputs(vaikit.load(stored / name, on), stored, name, recorded)


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_its_partition_opens_whole(stored, name):
    written = json.loads((stored / name / "partition.json").read_text())
    assert written.items() <= vaikit.load(stored / name).report.items()


@pytest.mark.parametrize("name", DEPLOYMENTS)
def test_it_verifies(cli, stored, name):
    cli("verify", stored / name, stored / f"{name}.in.npz")


@pytest.mark.parametrize("name", ON_THE_DPU)
def test_it_evaluates(stored, name):
    result = vaikit.load(stored / name).evaluate(stored / f"{name}.in.npz")
    assert min(result["output_sqnr_db"].values()) > 15


@pytest.mark.parametrize("name", ON_THE_DPU)
def test_it_is_rebuilt_for_another_board(stored, tmp_path, name):
    rebuilt = vaikit.compile(stored / name, "Ultra96", output=tmp_path / "out")
    assert_released_outputs(rebuilt, stored, name)
    assert reasons(rebuilt.report) == reasons(vaikit.load(stored / name).report)


def reasons(report):
    """Says for each node whether it has a reason to be on the CPU."""
    return {node["name"]: bool(node["reasons"]) for part in report["subgraphs"] for node in part["nodes"]}


def test_an_xmodel_is_rebuilt_alone(cli, stored):
    cli("compile", stored / "classifier/classifier.xmodel", "--arch", "Ultra96", "-o", "out")
    assert vaikit.load("out").report["dpu_subgraphs"] == 1


@pytest.mark.parametrize("name", ["mixed", "kept_in_float", "approximate"])
def test_a_quantized_file_compiles(stored, tmp_path, name):
    deployment = vaikit.compile(stored / f"{name}.quantized.onnx", "ZCU104", output=tmp_path / "out")
    assert_released_outputs(deployment, stored, name)
    assert deployment.report["accuracy"]["output_sqnr_db"]
    assert deployment.report["rewrites"] == vaikit.load(stored / name).report["rewrites"]
