"""run.py as a board runs it: alone in a copied folder, on AMD's runtime, and on Python 3.9 where there is one."""

import dataclasses
import shutil

import numpy as np
import pytest
from PIL import Image

import vaikit
from tests.shared_data import SHARED, needs_shared
from tests.ship import models
from tests.ship.vart_board import BOARD_PYTHON, Board
from vaikit.arch import resolve_target


@pytest.mark.skipif(not BOARD_PYTHON.exists(), reason="no Python 3.9 was found for .venv-board")
def test_the_board_is_as_old_as_real_ones(board):
    versions = board.run("-c", "import sys, onnxruntime; print(sys.version[:3], onnxruntime.__version__[:4])")
    assert versions.split() == ["3.9", "1.16"]


def test_two_deployments_in_one_process_keep_their_own_runtimes(board, classifier, mixed):
    board.install(classifier)
    with open(shutil.copytree(mixed, board.home / "other") / "_vaikit_runtime/manifest.py", "a") as file:
        file.write("SELFTEST = 'changed'")
    program = """if True:
        import deployed.run as first, other.run as second
        print(first.SELFTEST, second.SELFTEST, first.load().manifest["name"], second.load().manifest["name"])
    """
    assert board.run("-c", program).split() == ["selftest.npz", "changed", "net", "mixed"]


def test_a_classifier_needs_only_numpy_and_saturates_as_on_the_host(board, classifier):
    board.install(classifier)
    board.without("onnxruntime", "PIL")
    batch = models.images(3, seed=5) * 1.2
    np.save(board.home / "in.npy", batch)
    assert "classes: float32 (3, 5)" in board.run("deployed/run.py", "in.npy", "-o", "out.npz")
    expected = vaikit.load(classifier).run(batch)["classes"]
    np.testing.assert_allclose(np.load(board.home / "out.npz")["classes"], expected, rtol=1e-5)


def test_subgraphs_are_chained_by_name_over_every_core(board, mixed):
    board.install(mixed)
    board.target = dataclasses.replace(board.target, cores=3)
    board.has_xdputil()
    inputs = models.mixed_inputs(12, seed=7)
    np.savez(board.home / "in.npz", **inputs)
    board.run("deployed/run.py", "in.npz", "-o", "out.npz")
    found, expected = np.load(board.home / "out.npz"), vaikit.load(mixed).run(inputs)
    assert list(found) == ["scores", "keys"]
    np.testing.assert_array_equal(found["keys"], expected["keys"])
    assert models.sqnr_db(expected["scores"], found["scores"]) > 50
    assert set(board.calls) == {0, 1, 2}


def test_a_missing_package_is_named(board, mixed):
    board.install(mixed)
    np.savez(board.home / "in.npz", **models.mixed_inputs(1))
    board.without("onnxruntime")
    assert "pip3 install onnxruntime" in board.run("deployed/run.py", "in.npz", status=1)
    board.without("vart")
    assert "vaikit run" in board.run("deployed/run.py", status=1)
    shutil.rmtree(board.home / "deployed/_vaikit_runtime")
    assert "Copy the whole deployment" in board.run("deployed/run.py", status=1)


def test_images_are_prepared_as_for_calibration(board, classifier):
    board.install(classifier)
    pixels = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    Image.fromarray(pixels).save(board.home / "photo.PNG")
    board.run("deployed/run.py", "photo.PNG", "-o", "out.npz")
    expected = vaikit.load(classifier).run(pixels.transpose(2, 0, 1) / 255)["classes"]
    np.testing.assert_allclose(np.load(board.home / "out.npz")["classes"], expected, rtol=1e-5)


def test_the_selftest_notices_one_wrong_bit(board, mixed):
    board.install(mixed)
    assert board.run("deployed/run.py", "--selftest").count("every byte is right") == 2
    assert sorted(board.calls) == [0, 0, 1, 1]

    def flip_a_bit_on_the_second_core(program, regions):
        Board.execute(board, program, regions)
        regions[3][0] ^= board.calls[-1]

    board.execute = flip_a_bit_on_the_second_core
    assert "FAILED" in board.run("deployed/run.py", "--selftest", status=1)


def test_the_benchmark_sets_times_beside_estimates(board, classifier):
    board.install(classifier)
    rows = {line.split()[0]: line.split()[1:] for line in board.run("deployed/run.py", "--benchmark").splitlines()}
    assert float(rows["dpu_0"][0]) > 0
    assert float(rows["dpu_0"][1]) == pytest.approx(vaikit.load(classifier).report["estimated_dpu_ms"], abs=1e-3)
    assert rows["cpu_0"][1] == "-"


def test_the_benchmark_pads_a_short_input_if_asked(board, classifier):
    board.install(classifier)
    np.save(board.home / "short.npy", models.images(1)[:, :, :9])
    assert "calls a second" in board.run("deployed/run.py", "short.npy", "--pad", "--benchmark")


def test_run_py_keeps_its_inputs_and_ignores_no_flag(board, classifier):
    board.install(classifier)
    np.savez(board.home / "in.npz", image=models.images(1))
    assert "would destroy an input" in board.run("deployed/run.py", "in.npz", "-o", "./in.npz", status=1)
    assert list(np.load(board.home / "in.npz")) == ["image"]
    assert "need an input file" in board.run("deployed/run.py", "--draw", "drawings", status=2)


@pytest.mark.parametrize("source", ["deployed", "net.xmodel"])
def test_a_fingerprint_mismatch_names_both_and_a_command_that_mends_it(board, classifier, cli, source):
    folder = board.install(classifier)
    board.target = resolve_target("0x101000016010407")
    board.has_xdputil()
    message = board.run("deployed/run.py", status=1)
    assert "0x101000056010407" in message
    command = next(line.split() for line in message.splitlines() if line.startswith(f"  vaikit compile {source} "))
    cli("compile", classifier if source == "deployed" else classifier / source, *command[3:])
    shutil.copy(board.home / "rebuilt/net.xmodel", folder)
    assert "Self-test passed" in board.run("deployed/run.py")


def test_an_xmodel_of_another_calibration_is_refused(board, classifier, files, cli):
    folder = board.install(classifier)
    vaikit.compile(files / "net.onnx", "ZCU104", calib=models.images(8) * 8, output=board.home / "other")
    shutil.copy(board.home / "other/net.xmodel", folder)
    assert "does not belong" in board.run("deployed/run.py", files / "images.npy", status=1)
    assert "does not belong" in cli("run", folder, files / "images.npy", status=1).stderr


def test_run_py_can_be_imported(board, classifier):
    board.install(classifier)
    program = (
        "from deployed.run import load; import numpy; print(load().run(numpy.ones((4, 3, 12, 12)))['classes'].shape)"
    )
    assert board.run("-c", program).strip() == "(4, 5)"


def test_the_xmodel_drops_into_a_plain_vart_program(board, classifier):
    board.install(classifier)
    program = """if True:
        import numpy as np, vart, xir
        graph = xir.Graph.deserialize("deployed/net.xmodel")
        children = graph.get_root_subgraph().toposort_child_subgraph()
        (subgraph,) = [child for child in children if child.get_attr("device") == "DPU"]
        runner = vart.Runner.create_runner(subgraph, "run")
        (source,), (result,) = runner.get_input_tensors(), runner.get_output_tensors()
        image = np.load("in.npy").transpose(0, 2, 3, 1) * 2 ** source.get_attr("fix_point")
        logits = np.empty(result.dims, np.int8)
        runner.wait(runner.execute_async([np.floor(image + 0.5).clip(-128, 127).astype(np.int8, order="C")], [logits]))
        np.save("logits.npy", logits.ravel() / 2 ** result.get_attr("fix_point"))
    """
    np.save(board.home / "in.npy", models.images(1))
    board.run("-c", program)
    powers = np.exp(np.load(board.home / "logits.npy"))
    np.testing.assert_allclose(powers / powers.sum(), vaikit.load(classifier).run(models.images(1))["classes"][0], 1e-5)


@pytest.mark.slow
@needs_shared
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "file",
    [
        "conformer_lowered.pb",
        "istft.pb",
        "irfft_odd.pb",
        "stft_complex.pb",
        "beam_gather_tree.pb",
        "k3_bilstm.keras",
        "k2_mha.h5",
    ],
)
def test_loops_ffts_and_recurrences_run_on_the_boards_onnxruntime(board, file):
    model = SHARED / "models/cases" / file
    inputs = {name[3:]: array for name, array in np.load(model.with_suffix(".npz")).items() if name.startswith("in_")}
    shapes = {name: array.shape for name, array in inputs.items()}
    deployment = vaikit.compile(
        model, "KV260", shape=shapes, calib=inputs, allow_cpu_only=True, output=board.home / "out"
    )
    np.savez(board.home / "in.npz", **inputs)
    board.run("out/run.py", "in.npz", "-o", "out.npz")
    for name, expected in deployment.run(inputs).items():
        found = np.load(board.home / "out.npz")[name]
        assert found.dtype == expected.dtype
        # A last bit of a float can tip an int8 rounding.
        np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max() * (found.dtype.kind != "i"))
