"""Faults that only AMD's own runtime shows, and what users' own VART programs see."""

import json
import re

import numpy as np
import pytest

import vaikit
from tests.ship import models
from tests.ship.vart_board import DpuTimeout
from vaikit import xmodel
from vaikit.arch import resolve_target
from vaikit.runtime.integrity import file_digest


def run_classifier(board, classifier, **variables):
    np.save(board.home / "in.npy", models.images(1))
    printed = board.run("deployed/run.py", "in.npy", "-o", "out.npz", **variables)
    expected = vaikit.load(classifier).run(models.images(1))["classes"]
    np.testing.assert_allclose(np.load(board.home / "out.npz")["classes"], expected, rtol=1e-5)
    return printed


def test_debug_mode_calls_the_dpu(board, classifier):
    board.install(classifier)
    run_classifier(board, classifier, XLNX_ENABLE_DEBUG_MODE="1")
    assert len(board.calls) == 1


def test_debug_mode_refuses_a_file_whose_leaves_have_no_code(board, classifier):
    folder = board.install(classifier)
    graph = xmodel.read_xmodel(folder / "net.xmodel")
    for leaf in (leaf for child in graph.root.children for leaf in child.children):
        leaf.attributes.pop("mc_code", None)
    (folder / "net.xmodel").write_bytes(xmodel.sealed(xmodel.write_xmodel(graph)))
    assert "would run none" in board.run("deployed/run.py", status=1, XLNX_ENABLE_DEBUG_MODE="1")


@pytest.mark.parametrize("ending", ["pass", "del model", "cycle = [model]; cycle.append(cycle)"])
def test_runners_are_freed_before_their_graph(board, classifier, ending):
    board.install(classifier)
    program = f"from deployed.run import load; model = load(); model.selftest(); {ending}"
    # The last line that VART logs reads the graph's name, and glibc scribbles over freed memory.
    assert "graph net;" in board.run("-c", program, DEBUG_DPU_RUNNER="1", MALLOC_PERTURB_="85").split("destoryed")[-1]


@pytest.mark.parametrize("share", [0, 0.999])
def test_a_truncated_xmodel_is_named(board, classifier, share):
    path = board.install(classifier) / "net.xmodel"
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    assert "net.xmodel is damaged" in board.run("deployed/run.py", status=1)


def test_the_fingerprint_check_can_be_turned_off(board, classifier):
    board.install(classifier)
    board.target = resolve_target("ZCU104:pynq")
    board.has_xdputil()
    assert "0x101000016010407" in run_classifier(board, classifier, XLNX_ENABLE_FINGERPRINT_CHECK="0")


def test_xdputil_finds_the_attribute_that_it_prints(board, classifier):
    board.install(classifier)
    program = "import xir; print(xir.Graph.deserialize('deployed/net.xmodel').get_attr('files_md5sum'))"
    assert board.run("-c", program).strip() == "{}"


def test_on_pynq_vart_is_pointed_at_the_loaded_overlay(board, classifier):
    board.install(classifier)
    (board.modules / "pynq_dpu.py").touch()
    program = """if True:
        import os, sys
        from deployed import run
        run.system._PYNQ_FIRMWARE = "dpu.xclbin"
        try:
            run.load()
        except run.RunError as error:
            sys.exit(str(error))
        print(os.environ["XLNX_VART_FIRMWARE"])
    """
    assert "No DPU overlay" in board.run("-c", program, status=1)
    assert board.run("-c", program, XLNX_VART_FIRMWARE="mine.xclbin").strip() == "mine.xclbin"
    (board.home / "dpu.xclbin").touch()
    assert board.run("-c", program).strip() == "dpu.xclbin"


@pytest.mark.filterwarnings("ignore:Only 2")
def test_runners_stay_within_contiguous_memory(board, tmp_path):
    lengths = [(1, length, 8) for length in (30_000, 31_000, 32_000)]
    noise = np.random.default_rng(0).normal(size=(2, 32_000, 8))
    model = models.sequence(tmp_path / "net.onnx")
    deployment = vaikit.compile(model, "ZCU104", shape=lengths, calib=noise, output=tmp_path / "out")
    assert any("load_model" in note["text"] for note in deployment.report["notes"])
    board.install(deployment.folder)
    board.cma = 2**19  # That holds one runner of the six.
    assert "out of contiguous memory" in board.run("deployed/run.py", "--selftest", status=-6)
    assert "Self-test passed" in board.run("deployed/run.py", "--selftest", VAIKIT_CMA_MB="0.5")
    assert re.search("dpu_0.* needs 0.4 MB.*cma=", board.run("deployed/run.py", status=1, VAIKIT_CMA_MB="0.1"))


def test_one_sample_takes_one_runner(board, classifier):
    board.install(classifier)
    assert run_classifier(board, classifier, DEBUG_DPU_RUNNER="1").count("create dpu runner") == 1


def test_a_timeout_aborts_as_on_a_board(board, classifier):
    def hang(program, regions):
        raise DpuTimeout

    board.install(classifier)
    board.execute = hang
    assert "timeout" in board.run("deployed/run.py", status=-6)


def test_the_xmodel_has_the_models_names(classifier, mixed):
    def names(folder, side):
        programs = xmodel.dpu_subgraphs(xmodel.read_xmodel(next(folder.glob("*.xmodel"))))
        return {tensor.name for program in programs for tensor in getattr(program, side)}

    assert names(classifier, "inputs") == {"image"}
    assert names(mixed, "inputs") > {"left", "right"} and "scores" in names(mixed, "outputs")


def test_a_rebuilt_xmodel_keeps_the_names_that_the_folder_has(copy, tmp_path):
    manifest = json.loads((copy / "manifest.json").read_text())
    (step,) = (step for step in manifest["variants"][0]["steps"] if step["kind"] == "dpu")
    step["tensors_in"][0]["name"] = "earlier_name"
    (copy / "manifest.json").write_text(json.dumps(manifest))
    rebuilt = vaikit.compile(copy, "Ultra96", output=tmp_path / "rebuilt").folder / "net.xmodel"
    assert xmodel.dpu_subgraphs(xmodel.read_xmodel(rebuilt))[0].inputs[0].name == "earlier_name"


@pytest.mark.filterwarnings("ignore:Calibrated on SYNTHETIC")
@pytest.mark.parametrize("step", ["Sigmoid(a)", "Transpose<perm=[0,1,3,2]>(a)"])
def test_the_xmodel_takes_nothing_from_a_branch_that_may_not_run(tmp_path, step):
    image = "float[1,12,12,12]"
    text = f"""net ({image} x, bool c) => ({image} y) {{
        a = Conv(x, w)
        y = If(c) <then_branch = one () => ({image} p) {{ p = {step} }},
                   else_branch = other () => ({image} q) {{ q = Neg(x) }}>
    }}"""
    model = models.write(tmp_path / "net.onnx", text, w=models.weights(12, 12, 1, 1, seed=1))
    deployment = vaikit.compile(model, "ZCU104", placement="dpu", output=tmp_path / "out")
    last = xmodel.read_xmodel(deployment.folder / "net.xmodel").ops[-1]
    assert (last.type, last.name) == ("fix2float", "a_float")


@pytest.mark.parametrize(
    ("tail", "final"),
    [
        ("y = Softmax<axis=1>(a)", "softmax"),
        ("y = Sigmoid(a)", "sigmoid"),
        ("y = Softmax<axis=3>(a)", "fix2float"),
        ("t = Transpose<perm=[0,2,1,3]>(a) y = Softmax<axis=1>(t)", "fix2float"),
    ],
)
def test_the_xmodel_ends_as_the_model_does_where_graph_runner_can(board, tmp_path, tail, final):
    text = f"net (float[1,3,12,12] x) => (float[1,12,12,12] y) {{ a = Conv(x, w) {tail} }}"
    model = models.write(tmp_path / "net.onnx", text, w=models.weights(12, 3, 1, 1, seed=1))
    deployment = vaikit.compile(model, "ZCU104", calib=models.images(32), output=tmp_path / "out")
    assert xmodel.read_xmodel(deployment.folder / "net.xmodel").ops[-1].type == final
    if final != "fix2float":
        assert "Self-test passed" in board.run("out/run.py")
        alone = vaikit.compile(deployment.folder / "net.xmodel", "KV260", output=tmp_path / "alone")
        found = alone.run(models.images(1).transpose(0, 2, 3, 1))["y"].transpose(0, 3, 1, 2)
        np.testing.assert_allclose(found, deployment.run(models.images(1))["y"], rtol=1e-5)


def test_weights_are_stored_once(tmp_path):
    weights = models.weights(512, 500, seed=1)
    text = "net (float[1,512] x) => (float[1,500] y) { y = MatMul(x, w) }"
    model, noise = models.write(tmp_path / "net.onnx", text, w=weights), models.weights(32, 512, seed=2)
    folder = vaikit.compile(model, "ZCU104", calib=noise, output=tmp_path / "out").folder
    assert (folder / "net.xmodel").stat().st_size < 1.1 * weights.size
    rebuilt = vaikit.compile(folder / "net.xmodel", "Ultra96", output=tmp_path / "rebuilt").folder
    assert file_digest(rebuilt / "selftest.npz") == file_digest(folder / "selftest.npz")
