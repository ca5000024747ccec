"""compile, evaluate and run take the same files, and see the same samples in the same order."""

import json
import re

import numpy as np
import pytest
import soundfile
from PIL import Image

import vaikit
from tests.graph.building import random
from tests.ship import models
from tests.ship.conftest import cli  # noqa: F401
from vaikit.data import open_samples
from vaikit.errors import DataError
from vaikit.ir.interface import Interface, Port
from vaikit.runtime import load_image

pytestmark = pytest.mark.usefixtures("cli")
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8), np.uint8)


@pytest.fixture(scope="module")
def grey(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grey")
    text = "net (float[N,8,8,1] x) => (float[N,3] y) { f = Flatten(x) y = MatMul(f, w) }"
    weights = random(64, 3)
    model = models.write(folder / "m.onnx", text, w=(weights - weights.mean(0)) / 8)
    return vaikit.compile(model, "ZCU104", calib=PIXELS.repeat(2, 0) / 255, preprocess="unit", output=folder / "out")


@pytest.fixture
def run(request):
    def outputs(deployment, *inputs):
        result = request.getfixturevalue("cli")("run", deployment.folder, *inputs, "-o", "out.npz")
        return np.load("out.npz")["y"], re.findall(r"row \d+: (.*)", result.stdout), result.stderr

    return outputs


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "JPEG" if path.suffix == ".jfif" else None)


def test_hidden_and_linked_folders(grey, run, tmp_path):
    names = ["set/a/1.png", "set/a/2.png", "set/a/.ipynb_checkpoints/1.png", "away/3.png", "set/c/4.png", "beside.png"]
    for name, pixels in zip(names, PIXELS, strict=True):
        save(tmp_path / name, pixels)
    for link, target in (("set/b", "away"), ("set/a/up", "."), ("set/0 again", "set/c"), ("set/c/loop", "set")):
        (tmp_path / link).symlink_to(tmp_path / target)
    found, files, _ = run(grey, "set")
    assert files == ["set/a/1.png", "set/a/2.png", "set/b/3.png", "set/c/4.png"]
    np.testing.assert_array_equal(found, grey.run(PIXELS[[0, 1, 3, 4]] / 255)["y"])
    seen = []
    grey.evaluate("set", metric=lambda outputs, labels: seen.append((outputs["y"], labels)) or 0)
    np.testing.assert_array_equal(seen[1][0], found)
    assert seen[1][1].tolist() == [0, 0, 1, 2]


def test_run_takes_arrays_in_every_form(grey, run, tmp_path):
    data = np.float32(PIXELS / 255)
    np.savez("labelled.npz", images=data[..., None], labels=np.arange(6))
    np.save("bare.npy", data)
    np.save("batches.npy", data.reshape(3, 2, 8, 8, 1))
    (tmp_path / "each").mkdir()
    for index, part in enumerate((data[0], data[1, ..., None], data[2:])):
        np.save(f"each/{index}.npy", part)
    for source in ("labelled.npz", "bare.npy", "batches.npy", "each"):
        found, files, _ = run(grey, source)
        np.testing.assert_array_equal(found, grey.run(data[..., None])["y"])
    assert files == ["each/0.npy", "each/1.npy", *["each/2.npy"] * 4]
    np.testing.assert_array_equal(grey.run(data[0])["y"], found[:1])


@pytest.mark.parametrize("pixels", [np.float32(PIXELS[0] / 255), np.float32(PIXELS[0]), PIXELS[0] * np.uint16(257)])
def test_deep_and_float_pictures_are_scaled(tmp_path, pixels):
    save(tmp_path / "a.tif", pixels)
    np.testing.assert_array_equal(load_image("a.tif", {}, (8, 8, 3)), PIXELS[0, ..., None].repeat(3, 2))


@pytest.mark.parametrize("pixels", [PIXELS[0] / 200, PIXELS[0] - 128.0, PIXELS[0] * 9.0, PIXELS[0] * np.nan, PIXELS[0]])
def test_pictures_with_no_evident_white_are_refused(tmp_path, pixels):
    save(tmp_path / "a.tif", pixels.astype(np.float32 if pixels.dtype.kind == "f" else np.int32))
    with pytest.raises(DataError, match="unclear what stands for white"):
        load_image("a.tif", {}, (8, 8, 1))


def test_a_stray_image_costs_only_its_own_label(grey, tmp_path):
    best = vaikit.load(grey.folder, "float").run(PIXELS / 255)["y"].argmax(1)
    for index, pixels in enumerate(PIXELS):
        save(tmp_path / f"set/{best[index]}/{index}.png", pixels)
    save(tmp_path / "set/cover.jfif", PIXELS[0])
    with pytest.warns(UserWarning, match="1 of the 7 samples have no label, such as cover.jfif"):
        assert grey.evaluate("set")["top_k"][0]["float"] == 1


def test_a_damaged_picture_shifts_no_label(grey, run, tmp_path):
    for index, pixels in enumerate(PIXELS):
        save(tmp_path / f"set/{index}.png", pixels)
    (tmp_path / "set/1.png").write_text("<html>")
    best = vaikit.load(grey.folder, "float").run(PIXELS / 255)["y"].argmax(1)
    with pytest.warns(UserWarning, match="1.png"):
        assert grey.evaluate("set", labels=best)["top_k"][0]["float"] == 1
    _, files, warned = run(grey, "set")
    assert files == [f"set/{index}.png" for index in (0, 2, 3, 4, 5)] and "1.png" in warned


def tone(path, rate, seconds=0.02):
    path.parent.mkdir(exist_ok=True)
    time = np.arange(round(rate * seconds)) / rate
    soundfile.write(path, np.sin(2 * np.pi * 500 * time) * np.sin(np.pi * time / seconds) * 0.9, rate)


def test_sound_is_resampled_to_the_recorded_rate(run, tmp_path):
    model = models.write("m.onnx", "net (float[N,320] x) => (float[N,4] y) { y = MatMul(x, w) }", w=random(320, 4))
    for index in range(8):
        tone(tmp_path / f"slow/{index}.wav", 16000)
    tone(tmp_path / "fast/a.wav", 44100)
    deployment = vaikit.compile(model, "ZCU104", calib="slow", output="out")
    assert json.loads((deployment.folder / "manifest.json").read_text())["sample_rate"] == 16000
    found, _, warned = run(deployment, "fast")
    assert models.sqnr_db(run(deployment, "slow/0.wav")[0], found) > 30 and "44100 Hz to the model's 16000" in warned
    assert "44100 Hz" in deployment.evaluate("fast")["notes"][0]["text"]

    tone(tmp_path / "slow/other.flac", 8000)
    with pytest.raises(DataError, match="--sample-rate"):
        vaikit.compile(model, "ZCU104", calib="slow", output="out")
    mixed = vaikit.compile(model, "ZCU104", calib="slow", sample_rate=16000, output="out")
    assert mixed.report["accuracy"]["samples"] == 9
    from_arrays = vaikit.compile(model, "ZCU104", calib=random(8, 320), output="out")
    assert "records no sample rate" in run(from_arrays, "slow/0.wav")[2]


@pytest.mark.parametrize(
    "targets",
    [
        lambda: np.zeros((2, 1, 8, 8)),
        lambda: np.zeros((2, 8, 8, 1)),
        lambda: [{"boxes": np.zeros((count, 4))} for count in (1, 3)],
        lambda: np.zeros((5, 6)),
        lambda: ("a.jpg", "b.jpg"),
    ],
)
def test_whatever_follows_a_batch_is_no_sample(targets):
    loader = [[batch, targets()] for batch in PIXELS.reshape(3, 2, 8, 8, 1)]
    samples = open_samples(loader, Interface((Port("x", "float32", (1, 8, 8, 1), True),), ()))
    np.testing.assert_array_equal(np.concatenate([feeds["x"] for feeds in samples])[..., 0], PIXELS)


def test_a_model_that_mixes_its_batch_gets_each_picture_alone(run, tmp_path):
    text = "net (float[N,8,8,1] x) => (float[N,8,8,1] y) { peak = ReduceMax(x) y = Div(x, peak) }"
    options = {"preprocess": "raw", "allow_cpu_only": True, "output": "out"}
    deployment = vaikit.compile(models.write("m.onnx", text), "ZCU104", **options)
    for index in range(2):
        save(tmp_path / f"set/{index}.png", PIXELS[index] >> index)
    np.testing.assert_array_equal(run(deployment, "set")[0].max((1, 2, 3)), [1, 1])
