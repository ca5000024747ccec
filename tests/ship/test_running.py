"""The Python API, and what the runner does with batches, lengths, states, bindings and types."""

import shutil

import numpy as np
import pytest

import vaikit
from tests.graph.building import random
from tests.ship import models
from vaikit.errors import DataError, DeploymentError, ModelError
from vaikit.runtime import quantize

pytestmark = pytest.mark.filterwarnings("ignore:Calibrated on SYNTHETIC")


def test_a_batch_equals_its_samples_one_by_one(classifier):
    deployment, batch = vaikit.load(classifier), models.images(3)
    singles = [deployment.run({"image": image})["classes"] for image in batch]
    np.testing.assert_array_equal(deployment.run(batch.astype(np.float64))["classes"], np.concatenate(singles))


def test_a_list_holds_the_inputs_in_order_or_one_inputs_samples(classifier, mixed):
    batch, inputs = models.images(2), models.mixed_inputs(2)
    run = vaikit.load(classifier).run
    for given, count in (([batch], 2), ([*batch], 2), ([batch[0]], 1), (batch[:1].tolist(), 1)):
        np.testing.assert_array_equal(run(given)["classes"], run(batch)["classes"][:count])
    run = vaikit.load(mixed).run
    np.testing.assert_array_equal(run([inputs["left"], inputs["right"]])["scores"], run(inputs)["scores"])


def test_a_compiled_batch_of_several_takes_any_batch(files, classifier, tmp_path):
    deployment = vaikit.compile(
        files / "net.onnx", "ZCU104", shape=(4, 3, 12, 12), calib=models.images(32), output=tmp_path / "out"
    )
    batch = models.images(6)
    assert models.sqnr_db(vaikit.load(classifier, "float").run(batch)["classes"], deployment.run(batch)["classes"]) > 25


def test_samples_that_depend_on_each_other_are_not_run_in_pieces(tmp_path):
    model = models.write(tmp_path / "m.onnx", "net (float[N,4] x) => (float[N,4] y) { y = Softmax<axis=0>(x) }")
    deployment = vaikit.compile(model, "ZCU104", allow_cpu_only=True, output=tmp_path / "out")
    with pytest.raises(DataError, match="--shape"):
        deployment.run(np.ones((3, 4)))
    deployment = vaikit.compile(model, "ZCU104", shape=[(1, 4), (2, 4)], allow_cpu_only=True, output=tmp_path / "out")
    assert (deployment.run(np.ones((2, 4)))["y"] == 0.5).all()


def test_an_output_without_a_batch_axis_is_named(tmp_path):
    model = models.write(tmp_path / "m.onnx", "net (float[N,4] x) => (float[4,N] y) { y = Transpose(x) }")
    deployment = vaikit.compile(model, "ZCU104", allow_cpu_only=True, output=tmp_path / "out")
    with pytest.raises(DataError, match="axis 0 of its output 'y'"):
        deployment.run(np.ones((3, 4)))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.ones((1, 12, 12, 3)), "another order"),
        (np.ones((1, 3, 9, 9)), r"takes 'image' \(1, 3, 12, 12\)"),
        (np.ones((0, 3, 12, 12)), "empty"),
        (np.full((1, 3, 12, 12), np.nan), "NaN"),
        (np.full((1, 3, 12, 12), "a"), "holds <U1"),
        ({"a": 1, "b": 2}, "lacks the inputs"),
        (None, "holds object"),
    ],
)
def test_unfit_data_is_explained(classifier, data, cause):
    with pytest.raises(DataError, match=cause):
        vaikit.load(classifier).run(data)


def test_inputs_round_half_up_and_saturate():
    values = np.float32([-1e30, -64.25, -0.25, np.nextafter(np.float32(0.25), 0), 0.25, 63.75, np.inf])
    assert quantize(values, 1).tolist() == [-128, -128, 0, 0, 1, 127, 127]


@pytest.mark.parametrize("pad", [False, True])
def test_the_length_that_fits_is_chosen_and_padding_needs_consent(cli, tmp_path, pad):
    models.sequence(tmp_path / "s.onnx")
    np.save("calib.npy", random(16, 9, 8))
    cli("compile", "s.onnx", "-a", "ZCU104", "--calib", "calib.npy", "--shape", "frames=1,12/5,8", *["--pad"] * pad)
    deployment, exact = vaikit.load("build/s"), vaikit.load("build/s", "float")
    for length in (5, 12):
        frames = random(2, length, 8, seed=length)
        assert models.sqnr_db(exact.run(frames)["y"], deployment.run(frames)["y"]) > 25
    assert deployment.run(random(1, 3, 8), pad=not pad)["y"].shape == (1, 5, 4)
    if not pad:
        with pytest.raises(DataError, match="--pad"):
            deployment.run(random(1, 7, 8))
    with pytest.raises(DataError, match="--shape"):
        deployment.run(random(1, 13, 8), pad=True)
    cli("verify", "build/s")
    cli("compile", "build/s", "-a", "ZUBoard", "-o", "other")
    np.testing.assert_array_equal(vaikit.load("other").run(frames)["y"], deployment.run(frames)["y"])


def test_one_generator_calibrates_several_lengths(tmp_path):
    samples = (random(9, 8, seed=seed) for seed in range(10))
    shapes = {"frames": [(1, 4, 8), (1, 9, 8)]}
    deployment = vaikit.compile(
        models.sequence(tmp_path / "s.onnx"), "ZCU104", shape=shapes, calib=samples, output=tmp_path / "out"
    )
    assert deployment.report["accuracy"]["samples"] == 10
    assert deployment.run(random(1, 4, 8))["y"].shape == (1, 4, 4)


@pytest.mark.parametrize("on", ["sim", "float"])
def test_state_is_kept_for_each_sample_until_reset(tmp_path, on):
    vaikit.compile(models.accumulator(tmp_path / "m.onnx"), "ZCU104", output=tmp_path / "out")
    deployment, batch = vaikit.load(tmp_path / "out", on), random(2, 8)
    first, second = (deployment.run(batch)["total"] for _ in range(2))
    np.testing.assert_allclose(second, 2 * first, atol=0.2)
    assert np.abs(first).max() > 1
    with pytest.raises(DataError, match="reset"):
        deployment.run(batch[:1])
    deployment.reset()
    np.testing.assert_array_equal(deployment.run(batch[:1])["total"], first[:1])


def test_complex_ports_stay_complex(tmp_path):
    model = models.fourier(tmp_path / "m.onnx")
    values = (random(3, 4) + 1j * random(3, 4, seed=1)).astype(np.complex64)
    found = vaikit.compile(model, "ZCU104", allow_cpu_only=True, output=tmp_path / "out").run(values)["spectrum"]
    assert found.dtype == np.complex64
    np.testing.assert_allclose(found, np.fft.fft(values), atol=1e-5)


def test_the_models_own_types_go_in_and_come_out(tmp_path):
    text = """net (uint8[N,8] x) => (double[N,4] y, int64[N] best) {
        a = Cast<to=11>(x)
        y = MatMul(a, w)
        best = ArgMax<axis=1, keepdims=0>(y)
    }"""
    model = models.write(tmp_path / "m.onnx", text, w=random(8, 4).astype(np.float64))
    deployment = vaikit.compile(model, "ZCU104", output=tmp_path / "out")
    assert [array.dtype.name for array in deployment.run(np.full((2, 8), 200)).values()] == ["float64", "int64"]
    with pytest.raises(DataError, match="do not fit"):
        deployment.run(np.full((2, 8), 0.5))


def test_a_binding_travels_with_the_deployment(tmp_path):
    code = tmp_path / "ops.py"
    code.write_text("def twist(values):\n    return values[:, ::-1] * 2\n")
    model = models.custom(tmp_path / "m.onnx")
    vaikit.compile(model, "ZCU104", bind={"twist": f"{code}:twist"}, output=tmp_path / "out")
    code.unlink()
    (tmp_path / "out").rename(tmp_path / "moved")
    x = random(3, 8)
    for on in ("sim", "float"):
        found = vaikit.load(tmp_path / "moved", on).run(x)["y"]
        assert models.sqnr_db((x @ models.weights(8, 4, seed=1))[:, ::-1] * 2, found) > 25


@pytest.mark.parametrize("make", [models.custom, models.custom_in_a_branch])
def test_a_quantized_file_with_bound_code_needs_trust(cli, tmp_path, make):
    make(tmp_path / "m.onnx")
    (tmp_path / "ops.py").write_text("def twist(values):\n    return -values\n")
    said = cli("quantize", "m.onnx", "-a", "ZCU104", "--bind", "twist=ops.py:twist", "-o", "q.onnx").stdout
    assert "--trust" in cli("compile", "q.onnx", "-a", "ZCU104", status=1).stderr
    cli(*said.splitlines()[-1].split()[2:])


def test_inspecting_a_folder_runs_none_of_its_code(cli, tmp_path):
    models.custom(tmp_path / "m.onnx")
    (tmp_path / "ops.py").write_text("open('ran', 'w').close()\ndef twist(values):\n    return -values\n")
    cli("compile", "m.onnx", "-a", "ZCU104", "--bind", "twist=ops.py:twist", "-o", "out")
    (tmp_path / "ran").unlink()
    cli("inspect", "out", "-a", "KV260", "--html")
    cli("compile", "out", "-a", "KV260", "--time-cpu")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("on", ["sim", "float"])
def test_a_loaded_deployment_outlives_its_folder(copy, classifier, on):
    deployment, batch = vaikit.load(copy, on), models.images(1)
    shutil.rmtree(copy)
    np.testing.assert_array_equal(deployment.run(batch)["classes"], vaikit.load(classifier, on).run(batch)["classes"])


def test_the_api_warns_where_the_command_does(files, tmp_path):
    with pytest.warns(UserWarning, match="not to be trusted"):
        vaikit.compile(files / "net.onnx", arch=0x101000016010407, output=tmp_path / "out")


def test_inspect_gives_the_placement_that_compile_makes(files, mixed):
    def placement(report):
        return [(each["device"], [node["name"] for node in each["nodes"]]) for each in report["subgraphs"]]

    assert placement(vaikit.inspect(files / "mixed.onnx", "ZCU104")) == placement(vaikit.load(mixed).report)


def test_wrong_arguments_are_named(files, classifier, tmp_path):
    def compile(**arguments):
        vaikit.compile(files / "net.onnx", "ZCU104", output=tmp_path / "out", **arguments)

    for arguments, kind, cause in [
        ({"shapes": (1, 2)}, TypeError, "shapes"),
        ({"shape": {"image": (None, 3, 12, 12)}}, ModelError, "no shape"),
        ({"name": "../up"}, vaikit.VaikitError, "file's name"),
        ({"preprocess": "imagenet"}, DataError, "caffe"),
        ({"preprocess": {"std": 0}}, DataError, "> 0.*std"),
        ({"backend": "tvm"}, vaikit.VaikitError, "native"),
    ]:
        with pytest.raises(kind, match=cause):
            compile(**arguments)
    with pytest.raises(DeploymentError, match="reference"):
        vaikit.load(classifier, on="gpu")
    assert not list(tmp_path.iterdir())
