"""The commands, their output and their exit statuses."""

import hashlib
import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

import vaikit
from tests.graph.building import run as run_onnx
from tests.report.models import transformer
from tests.ship import models
from vaikit import isa, xmodel
from vaikit.cli import flags
from vaikit.evaluate import TASKS
from vaikit.quantize import EFFORTS
from vaikit.runtime import PREPROCESSING


def test_compile_writes_the_documented_folder(cli, files, tmp_path):
    result = cli("compile", files / "net.onnx", "--arch", "zcu104", "--calib", files / "images.npy")
    folder = tmp_path / "build/net"
    assert {path.name for path in folder.iterdir()} == {
        *("net.xmodel", "meta.json", "md5sum.txt", "manifest.json", "partition.json", "report.html"),
        *("run.py", "_vaikit_runtime", "selftest.npz", "cpu_0.onnx", "cpu_1.onnx", "host"),
    }
    assert (folder / "md5sum.txt").read_text().strip() == hashlib.md5((folder / "net.xmodel").read_bytes()).hexdigest()
    assert json.loads((folder / "meta.json").read_text())["kernel"] == ["dpu_0"]
    partition = json.loads((folder / "partition.json").read_text())
    assert (partition["format"], partition["fingerprint"], partition["dpu_mac_share"]) == (1, "0x101000056010407", 1)
    assert all(node["reasons"] for each in partition["subgraphs"] if each["device"] == "CPU" for node in each["nodes"])
    lines = result.stdout.splitlines()
    assert "0x101000056010407" in lines[0] and len(lines) <= 20 and "\x1b" not in result.output
    assert "build/net/report.html" in result.stdout
    assert "passed" in cli(*shlex.split(lines[-1].removeprefix("Next: vaikit"))).stdout


def test_the_same_inputs_give_the_same_bytes_in_another_process(files, mixed, tmp_path):
    words = [
        "compile",
        files / "mixed.onnx",
        "--arch",
        "ZCU104",
        "--calib",
        files / "pairs.npz",
        "-o",
        tmp_path / "out",
    ]
    subprocess.run([sys.executable, "-m", "vaikit", *words], check=True, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert models.contents(tmp_path / "out") == models.contents(mixed)


def test_synthetic_calibration_is_said_everywhere(cli, files, tmp_path):
    assert "not to be trusted" in cli("compile", files / "net.onnx", "--arch", "KV260", "-o", "out").stdout
    for name in ("report.html", "partition.json"):
        assert "not to be trusted" in (tmp_path / "out" / name).read_text()


def test_the_executors_agree(cli, files, mixed):
    inputs = models.mixed_inputs(3, seed=9)
    np.savez("in.npz", **inputs)
    for on in ("sim", "reference", "float"):
        cli("run", mixed, "in.npz", "-o", f"{on}.npz", "--on", on)
    exact = run_onnx(onnx.load(files / "mixed.onnx"), **inputs)
    assert list(np.load("sim.npz")) == ["scores", "keys"]
    for name, expected in zip(("scores", "keys"), exact, strict=True):
        np.testing.assert_allclose(np.load("float.npz")[name], expected, atol=1e-5)
        np.testing.assert_array_equal(np.load("sim.npz")[name], np.load("reference.npz")[name])
        assert models.sqnr_db(expected, np.load("sim.npz")[name]) > 25


def test_a_folder_of_images_goes_in_and_one_array_comes_out(cli, classifier, mixed, files, tmp_path):
    (tmp_path / "photos/more").mkdir(parents=True)
    (tmp_path / "photos/notes.txt").touch()
    for name, level in (("a.png", 255), ("more/b.BMP", 51)):
        Image.new("L", (40, 30), level).save(tmp_path / "photos" / name)
    cli("run", classifier, "photos", "-o", "out.npy")
    expected = vaikit.load(classifier).run(np.ones((2, 3, 12, 12)) * [[[[1]]], [[[0.2]]]])["classes"]
    np.testing.assert_array_equal(np.load("out.npy"), expected)
    assert "2 outputs" in cli("run", mixed, files / "pairs.npz", "--on", "float", "-o", "out.npy", status=1).stderr


def test_another_range_than_the_calibrated_one_is_warned_of(cli, classifier):
    np.save("in.npy", np.linspace(0, 255, 432).reshape(1, 3, 12, 12))
    for command in ("run", "evaluate"):
        assert "0..255, but the model was calibrated on" in cli(command, classifier, "in.npy").output


def test_inspect_writes_nothing_and_ends_with_a_command(cli, tmp_path):
    models.sequence(tmp_path / "s.onnx")
    assert "--shape frames=" in cli("inspect", "s.onnx", "--arch", "ZCU104").stdout
    shaped = cli("inspect", "s.onnx", "--arch", "ZCU104", "--shape", "frames=1x5x8").stdout
    assert shaped.splitlines()[-1] == "Next: vaikit compile s.onnx --arch ZCU104 --shape frames=1,5,8 --calib DATA"
    assert os.listdir() == ["s.onnx"]


def test_inspect_as_json_and_html(cli, files, tmp_path):
    found = json.loads(cli("inspect", files / "mixed.onnx", "--arch", "ZCU104", "--json", "--html").stdout)
    nodes = {
        layer: (each["device"], node)
        for each in found["subgraphs"]
        for node in each["nodes"]
        for layer in node["layers"]
    }
    assert nodes["product"][0] == "CPU" and nodes["product"][1]["macs"] == 6 * 6 * 16
    assert set(found["host_cpu_seconds"]) == {each["name"] for each in found["subgraphs"] if each["device"] == "CPU"}
    assert "product" in (tmp_path / "report.html").read_text()


def test_a_sigmoid_moves_unless_activations_are_to_stay_exact(cli, tmp_path):
    models.gated(tmp_path / "g.onnx")
    assert "--exact-activations" in cli("inspect", "g.onnx", "-a", "ZCU104", "--exact-activations").stdout
    cli("compile", "g.onnx", "-a", "ZCU104", "--approximate", "--max-dpu-subgraphs", "1")
    assert "Pointwise" in [node["op"] for part in vaikit.load("build/g").report["subgraphs"] for node in part["nodes"]]


def test_cpu_keeps_a_layer_in_float(cli, files):
    found = json.loads(cli("inspect", files / "net.onnx", "-a", "ZCU104", "--cpu", "head", "--json").stdout)
    assert found["dpu_mac_share"] == pytest.approx(31104 / (31104 + 1440))
    assert "Did you mean 'head'" in cli("inspect", files / "net.onnx", "-a", "ZCU104", "--cpu", "heat", status=1).stderr


@pytest.mark.parametrize("command", ["inspect", "compile"])
def test_gates_fail_a_regression(cli, files, command):
    words = command, files / "mixed.onnx", "--arch", "ZCU104"
    assert "--min-dpu-share 0.99" in cli(*words, "--min-dpu-share", "99%", status=1).stderr
    assert "2 DPU subgraphs" in cli(*words, "--placement", "dpu", "--max-dpu-subgraphs", 1, status=1).stderr
    assert not os.listdir()
    cli(*words, "--min-dpu-share", 0.5, "--max-dpu-subgraphs", 2)


def test_nothing_for_the_dpu_is_an_error_unless_allowed(cli, tmp_path):
    models.cpu_only(tmp_path / "m.onnx")
    refusal = cli("compile", "m.onnx", "--arch", "ZCU104", status=1).stderr
    assert "wave" in refusal and "--allow-cpu-only" in refusal
    cli("compile", "m.onnx", "--arch", "ZCU104", "--allow-cpu-only")
    assert not list(tmp_path.rglob("*.xmodel"))
    cli("verify", "build/m")
    for on in ("sim", "board"):
        np.testing.assert_allclose(vaikit.load("build/m", on).run(np.ones((2, 4)))["y"], np.sin(np.ones((2, 4))), 1e-6)


@pytest.mark.parametrize("dump", ["stages", "out/stages"])
def test_every_dumped_stage_runs_in_onnxruntime(cli, files, tmp_path, dump):
    cli("compile", files / "net.onnx", "-a", "ZCU104", "--calib", files / "images.npy", "-o", "out", "--dump", dump)
    image = models.images(1, seed=3)
    results = {
        name: run_onnx(onnx.load(tmp_path / dump / f"{name}.onnx"), image=image)[0]
        for name in ("1_imported", "2_rewritten", "4_quantized")
    }
    np.testing.assert_allclose(results["2_rewritten"], results["1_imported"], atol=1e-5)
    np.testing.assert_allclose(results["4_quantized"], vaikit.load("out").run(image)["classes"], atol=1e-5)
    onnx.checker.check_model(tmp_path / dump / "3_partitioned_dpu_0.onnx")


def test_quantize_then_compile_equals_compile(cli, files, classifier, tmp_path):
    cli(
        "quantize",
        files / "net.onnx",
        "-a",
        "ZCU104",
        "--calib",
        files / "images.npy",
        "--preprocess",
        "unit",
        "-o",
        "q.onnx",
    )
    cli("compile", "q.onnx", "-a", "ZCU104", "-n", "net", "-o", "out")
    for name in ("net.xmodel", "partition.json"):
        assert (tmp_path / "out" / name).read_bytes() == (classifier / name).read_bytes()
    assert "--cpu can change nothing" in cli("compile", "q.onnx", "-a", "KV260", "--cpu", "head", status=1).stderr
    assert "--calib was not used" in cli("compile", "q.onnx", "-a", "KV260", "--calib", "x").stdout
    assert "no float graph" in cli("run", "out", files / "images.npy", "--on", "float", status=1).stderr


def test_quantize_can_write_xir(cli, files):
    assert "only the DPU subgraphs" in cli("quantize", files / "net.onnx", "-a", "ZCU104", "-o", "q.xmodel").stdout
    assert {"conv2d", "fix"} <= {op.type for op in xmodel.read_xmodel("q.xmodel").ops}
    cli("compile", "q.xmodel", "-a", "ZCU104")


def test_a_folder_is_rebuilt_for_another_dpu_with_the_same_results(cli, copy, classifier):
    cli("compile", copy, "--arch", "Ultra96", "-o", copy)
    rebuilt, batch = vaikit.load(copy), models.images(2)
    assert rebuilt.report["fingerprint"] == "0x101000016010404"
    np.testing.assert_array_equal(rebuilt.run(batch)["classes"], vaikit.load(classifier).run(batch)["classes"])
    assert rebuilt.evaluate(batch)["samples"] == 2


def test_evaluate_gives_top_k_and_ranks_layers(cli, classifier):
    batch = models.images(40, seed=4)
    np.savez("data.npz", image=batch, labels=vaikit.load(classifier, "float").run(batch)["classes"].argmax(1))
    assert "float 100.00%" in cli("evaluate", classifier, "data.npz").stdout
    found = json.loads(cli("evaluate", classifier, "data.npz", "--json", "--limit", 10).stdout)
    assert found["samples"] == 10 and found["top_k"][0]["float"] == 1 and found["output_sqnr_db"]["classes"] > 25
    assert all(layer["remedy"] for layer in found["layers"])


@pytest.mark.parametrize("failing", ["Simulator equals reference", "The board's self-test"])
def test_verify_finds_damaged_code_and_weights(cli, copy, failing):
    graph = xmodel.read_xmodel(copy / "net.xmodel")
    (program,) = xmodel.dpu_subgraphs(graph)
    instructions, weights = isa.decode(program.code), program.regions[0].data
    next(each for each in instructions if each.name == "CONVINIT").fields["shift_cut"] -= 1
    is_code = failing == "Simulator equals reference"
    damage = (program.code, isa.encode(instructions)) if is_code else (weights, bytes(byte ^ 4 for byte in weights))
    # With its checksum, the file would be refused before anything was simulated.
    (copy / "net.xmodel").write_bytes(xmodel.write_xmodel(graph).replace(*damage))
    output = cli("verify", copy, status=1).stdout
    assert "net.xmodel is changed" in output and f"FAILED   {failing}" in output


def test_verify_does_without_the_host_folder(cli, copy):
    shutil.rmtree(copy / "host")
    assert "holds no float model" in cli("verify", copy).stdout


def test_verify_fails_on_a_collapse_on_the_users_data(cli, classifier):
    np.save("in.npy", models.images(4) * 255)
    assert "FAILED   Error against float" in cli("verify", classifier, "in.npy", status=1).stdout


def test_simulate_and_disasm_take_the_xmodel_alone(cli, classifier):
    stored = np.load(classifier / "selftest.npz")
    np.save("in.npy", stored["dpu_0.tensors_in.0"])
    cli("simulate", classifier / "net.xmodel", "in.npy", "-o", "out.npz")
    np.testing.assert_array_equal(*np.load("out.npz").values(), stored["dpu_0.tensors_out.0"])
    assert cli("disasm", classifier / "net.xmodel").stdout.splitlines()[-1].startswith("END")
    cycles = vaikit.load(classifier).report["estimated_dpu_cycles"]
    assert f"\ncycles: {cycles}\n" in cli("disasm", classifier / "net.xmodel", "--stats").stdout


def test_every_listed_target_is_accepted(cli):
    rows = [line.split() for line in cli("targets").stdout.splitlines() if " 0x" in line]
    assert len(rows) > 15
    for name, fingerprint, *_ in rows:
        assert vaikit.arch.resolve_target(name).fingerprint_hex == fingerprint


@pytest.mark.parametrize(
    "words",
    [
        "compile m.h5",
        "compile m.h5 --arch ZCU104 --shape x=1,-1",
        "compile m.h5 --arch ZCU104 --shape x=1/2,3/4/5",
        "compile m.h5 --arch ZCU104 --bind node",
        "compile m.h5 --arch ZCU104 --min-dpu-share 95",
        "compile m.h5 --arch ZCU104 --vitis-image image",
        "run folder",
        "frobnicate",
    ],
)
def test_wrong_usage_has_status_2(cli, words):
    assert "Error" in cli(*words.split(), status=2).stderr


def test_only_debug_shows_a_traceback(cli):
    assert cli("disasm", "absent", status=1).stderr.startswith("Error: Cannot read absent")
    for words in (["--debug", "disasm", "absent"], ["disasm", "absent", "--debug"]):
        with pytest.raises(vaikit.VaikitError):
            cli(*words)


def test_help_loads_no_heavy_library():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "vaikit", "compile", "--help"], capture_output=True
    )
    loaded = {line.split()[-1].split(b".")[0] for line in done.stderr.splitlines()}
    assert b"click" in loaded and not loaded & {b"numpy", b"onnx", b"rich", b"h5py", b"tensorflow", b"google"}


def test_the_flags_choices_are_the_stages_own():
    choices = {
        param.name: set(param.type.choices)
        for param in flags.calibration_flags(lambda: None).__click_params__
        if hasattr(param.type, "choices")
    }
    assert choices == {"preprocess": set(PREPROCESSING), "effort": set(EFFORTS), "task": set(TASKS)}


@pytest.mark.parametrize(("variables", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal_respects_no_color(cli, files, monkeypatch, variables, coloured):
    monkeypatch.delenv("NO_COLOR", raising=False)
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", **variables}.items():
        monkeypatch.setenv(name, value)
    assert ("\x1b[32m" in cli("inspect", files / "net.onnx", "--arch", "ZCU104").stdout) == coloured


@pytest.mark.parametrize("command", ["inspect", "compile"])
def test_the_summary_fits_a_small_terminal(cli, monkeypatch, tmp_path, command):
    for name, value in {"TTY_COMPATIBLE": "1", "COLUMNS": "80", "NO_COLOR": "1"}.items():
        monkeypatch.setenv(name, value)
    transformer(tmp_path / "t.onnx", 3, length=4, width=8, heads=2)
    lines = re.sub(r"\x1b\[\d*m", "", cli(command, "t.onnx", "--arch", "ZCU104").stdout).splitlines()
    assert sum(math.ceil(len(line) / 80) for line in lines) <= 24, "\n".join(lines)


def test_hostile_layer_names_stay_text_and_never_become_paths(cli, tmp_path):
    model = onnx.load(models.mixed(tmp_path / "m.onnx"))
    hostile = "../\x1b[2J[bold]層\n"
    for node in model.graph.node:
        node.name = hostile + node.name
    model.graph.output[0].name = model.graph.node[-1].output[0] = hostile
    onnx.save(model, "m.onnx")
    np.savez("in.npz", **models.mixed_inputs(1))
    output = (
        cli("compile", "m.onnx", "-a", "ZCU104", "-o", "out").output + cli("run", "out", "in.npz", "-o", "o.npz").output
    )
    output += cli("verify", "out").output + cli("evaluate", "out", "in.npz").output
    assert "\x1b" not in output and "\\x1b[2J[bold]層\\n" in output
    assert next(iter(np.load("o.npz"))) == hostile
    assert sorted(os.listdir()) == ["in.npz", "m.onnx", "o.npz", "out"]
    assert all(name.isascii() and name.isprintable() for name in models.contents(tmp_path / "out"))
