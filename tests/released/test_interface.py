"""Every command, flag, function and JSON key of the first release still works."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import vaikit
from vaikit import errors
from vaikit.cli import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

READING = "--arch -n --name --shape --inputs --outputs --custom-layers --bind --trust --approximate --cpu"
PLACING = f"{READING} --min-dpu-share --max-dpu-subgraphs --dump"
QUANTIZING = f"{PLACING} --calib --calib-limit --preprocess --mean --std --crop --effort -o --output"
FLAGS = {
    "compile": f"{QUANTIZING} --allow-cpu-only --pad --time-cpu --backend --vitis-image --vitis-timeout",
    "inspect": f"{PLACING} --json --html",
    "quantize": QUANTIZING,
    "run": "-o --output --on --pad",
    "verify": "",
    "evaluate": "--labels --limit --json",
    "simulate": "-o --output",
    "disasm": "--stats",
    "targets": "",
}


@pytest.mark.parametrize("command", FLAGS)
def test_no_flag_is_gone(command):
    known = {flag for parameter in main.commands[command].params for flag in parameter.opts}
    assert known >= {*FLAGS[command].split(), "--debug"}


def test_the_commands_take_their_flags(cli, stored):
    model, data = stored / "classifier.onnx", stored / "classifier.in.npz"
    placing = ["--arch", "KV260:pynq", "-n", "net", "--shape", "image=1,3,12,12", "--inputs", "image"]
    placing += ["--outputs", "classes", "--trust", "--approximate", "--cpu", "head", "--dump", "stages"]
    placing += ["--min-dpu-share", "0.5", "--max-dpu-subgraphs", "1"]
    quantizing = [*placing, "--calib", data, "--calib-limit", "4", "--effort", "high", "--preprocess", "unit"]
    quantizing += ["--mean", "0,0,0", "--std", "1,1,1", "--crop", "0.875"]
    assert json.loads(cli("inspect", model, *placing, "--json").stdout)["dpu_subgraphs"] == 1
    cli("inspect", model, *placing, "--html", "page.html")
    cli("quantize", model, *quantizing, "-o", "quantized.onnx")
    cli("quantize", model, *quantizing, "-o", "quantized.xmodel")
    cli("compile", model, *quantizing, "--allow-cpu-only", "--pad", "--time-cpu", "--backend", "native")
    cli("run", "build/net", data, "-o", "out.npz", "--on", "reference", "--pad")
    cli("verify", "build/net", data)
    np.save("labels.npy", np.load("out.npz")["classes"].argmax(1))
    evaluation = json.loads(
        cli("evaluate", "build/net", data, "--labels", "labels.npy", "--limit", "8", "--json").stdout
    )
    assert evaluation["top_k"][0]["int8"] == 1
    assert "CONV" in cli("disasm", "build/net/net.xmodel").stdout
    assert "cycles" in cli("disasm", "build/net/net.xmodel", "--stats").stdout
    assert "ZCU104" in cli("targets").stdout
    assert all(Path(name).exists() for name in ("page.html", "quantized.onnx", "quantized.xmodel", "stages"))


def test_a_binding_that_fits_nothing_in_a_quantized_file_is_only_warned_of(cli, stored):
    flags = ["--arch", "ZCU104", "--trust", "--bind", f"twist={stored}/twist.py:twist"]
    cli("quantize", stored / "bound.onnx", *flags, "--calib", stored / "bound.in.npz", "-o", "quantized.onnx")
    assert "PyFunc was not used" in cli("compile", "quantized.onnx", *flags, "--bind", "PyFunc=gather_tree").output


def test_the_functions_take_their_arguments(stored, tmp_path):
    inputs = dict(np.load(stored / "bound.in.npz"))
    placing = {"name": "net", "shape": {"x": [(1, 8)]}, "inputs": ["x"], "outputs": ["y"], "trust": True, "cpu": []}
    placing |= {"bind": {"twist": f"{stored}/twist.py:twist"}, "custom_layers": None, "approximate": True}
    placing |= {"min_dpu_share": 0.5, "max_dpu_subgraphs": 1, "dump": tmp_path / "stages"}
    building = {"output": tmp_path / "out", "calib": inputs, "calib_limit": 1, "preprocess": None, "effort": "high"}
    building |= {"allow_cpu_only": True, "pad": True, "time_cpu": False, "backend": "native"}
    building |= {"vitis_image": None, "vitis_timeout": 10}
    assert vaikit.inspect(model=stored / "bound.onnx", arch="ZCU104", **placing)["dpu_subgraphs"] == 1
    deployment = vaikit.compile(model=stored / "bound.onnx", arch="ZCU104", **placing, **building)
    assert isinstance(deployment, vaikit.Deployment) and deployment.folder == tmp_path / "out"
    loaded = vaikit.load(folder=deployment.folder, on="reference")
    loaded.reset()
    np.testing.assert_equal(loaded.run(inputs=inputs, pad=False), deployment.run([inputs["x"]]))
    assert loaded.evaluate(data=inputs, labels=None, limit=1)["output_sqnr_db"]["y"] > 20


def test_the_errors_keep_their_names():
    for name in ("TargetError", "ModelError", "DataError", "MachineCodeError", "DeploymentError"):
        assert issubclass(getattr(errors, name), vaikit.VaikitError)


def keys(document, path=""):
    """Gives the path of every key, with the items of a list taken together."""
    if isinstance(document, list):
        return {key for item in document for key in keys(item, path)}
    items = document.items() if isinstance(document, dict) else ()
    return {key for name, value in items for key in (f"{path}/{name}", *keys(value, f"{path}/{name}"))}


@pytest.fixture(scope="module")
def fresh(stored, tmp_path_factory):
    """The released classifier, compiled again from its float model."""
    arguments = {"calib": stored / "classifier.in.npz", "preprocess": "unit"}
    return vaikit.compile(
        stored / "classifier.onnx", "ZCU104", output=tmp_path_factory.mktemp("new"), **arguments
    ).folder


@pytest.mark.parametrize("file", ["partition.json", "manifest.json", "meta.json"])
def test_no_key_or_file_is_gone(stored, fresh, file):
    before, now = (keys(json.loads((folder / file).read_text())) for folder in (stored / "classifier", fresh))
    assert before - now == set()


def test_run_py_keeps_its_names(stored, fresh):
    released = runpy.run_path(str(stored / "classifier/run.py"))
    defined = {name for name, value in released.items() if getattr(value, "__module__", None) == "<run_path>"}
    command = [sys.executable, "-B", "-c", "import run; print(*dir(run), *dir(run.Runner))"]
    now = subprocess.run(command, cwd=fresh, capture_output=True, text=True, check=True).stdout.split()
    assert {name for name in (*defined, *dir(released["Runner"])) if not name.startswith("_")} - set(now) == set()
