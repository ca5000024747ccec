import gc
import json
import sys
import threading
import weakref
from functools import partial

import numpy as np
import pytest
from PIL import Image

import vaikit
from tests.frames import models
from tests.ship import models as small
from vaikit import runtime, xmodel
from vaikit.deployment.executors import ReferenceDpu
from vaikit.errors import DataError, DeploymentError, ModelError
from vaikit.runtime.frames.boxes import overlaps, suppress
from vaikit.runtime.frames.entry import byte_function

HEADS = {
    "v5": models.yolov5,
    "x": models.yolox,
    "x decoded": partial(models.yolox, decoded=True),
    "v8": models.yolov8,
    "v8 by rows": partial(
        models.yolov8,
        ending="j = Concat<axis=1>(boxes, scores) y = Transpose<perm=[0,2,1]>(j)",
        outputs="float[1,126,6] y",
    ),
    "apart, as logits": partial(models.yolov8, ending="", outputs="float[1,4,126] boxes, float[1,2,126] logits"),
}


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def opened(folder, dpu=ReferenceDpu, **changes):
    return runtime.Runner(folder, manifest_of(folder) | changes, dpu(xmodel.read_xmodel(folder / "net.xmodel")))


def assert_same(first, second):
    np.testing.assert_array_equal(first.classes, second.classes)
    np.testing.assert_allclose(first.scores, second.scores, atol=1e-5)
    np.testing.assert_allclose(first.boxes, second.boxes, atol=1e-3)


@pytest.mark.parametrize("name", HEADS)
def test_each_head_gives_the_objects_in_the_frames_own_pixels(build, name):
    # A toy gets all that can be on the DPU, even the small convolution behind the softmax of YOLOv8.
    folder = build(HEADS[name], cpu=[] if name in ("v5", "x", "x decoded") else ["m"])
    short, long = opened(folder), opened(folder, shortcuts=None)
    for zoom in (1, 3):
        frame, boxes = models.scene(20, zoom)
        for result in (short.predict(frame), vaikit.load(folder, "float").predict(frame)):
            assert sorted(result.classes) == [0, 1]
            np.testing.assert_allclose(result.boxes, boxes[result.classes], atol=0.8 * zoom)
        for thresholds in ({}, {"score": 0.004, "iou": 0.2}, {"score": 0}, {"score": 1}):
            assert_same(short.predict(frame, **thresholds), long.predict(frame, **thresholds))
    assert all(group["gate"] for group in manifest_of(folder)["shortcuts"]["decoder"])
    called, call = [], short.call
    short.call = lambda step, values: called.append(step["kind"]) or call(step, values)
    short.predict(frame)
    assert called == ["dpu"]


@pytest.mark.parametrize(
    "preprocess", ["unit", "torch", {"order": "bgr", "mean": [9, 50, 70], "std": 200, "crop_share": 0.8}]
)
def test_the_table_gives_the_dpu_the_bytes_that_floats_would(build, preprocess, tmp_path):
    seen = []

    class Watched(ReferenceDpu):
        def run(self, subgraph, inputs):
            seen.extend(inputs.values())
            return super().run(subgraph, inputs)

    folder = build(models.segmenter, task="segment", preprocess=preprocess, letterbox=isinstance(preprocess, str))
    assert manifest_of(folder)["shortcuts"]["entry"]
    runner, frame = opened(folder, Watched), np.random.default_rng(0).integers(0, 256, (77, 31, 3), np.uint8)
    Image.fromarray(frame).save(tmp_path / "frame.png")
    runner.run(runner.read_inputs([tmp_path / "frame.png"]))
    for given in (frame, frame[..., ::-1].copy()[..., ::-1], Image.fromarray(frame), tmp_path / "frame.png"):
        runner.predict(given)
        np.testing.assert_array_equal(seen[-1], seen[0])


def test_any_byte_table_is_computed_exactly():
    random, pixels = np.random.default_rng(0), np.arange(256, dtype=np.uint8).reshape(16, 16)
    lines = [pixels.ravel() * slope + offset for slope, offset in random.uniform((-2, -130), (2, 130), (300, 2))]
    for reals in (*lines, pixels.ravel() / 255 * 128, np.zeros(256), random.uniform(-128, 127, 256)):
        table = runtime.quantize(reals, 0)
        np.testing.assert_array_equal(byte_function(table)(pixels).astype(np.int8).ravel(), table)


def test_a_mask_has_the_frames_size(segmenter):
    frame, boxes = models.scene(3, zoom=2)
    expected = np.zeros(frame.shape[:2], int)
    for number, (left, top, right, bottom) in enumerate(boxes.astype(int), 1):
        expected[top:bottom, left:right] = number
    np.testing.assert_array_equal(vaikit.load(segmenter).predict(frame).mask, expected)


def test_a_classifier_gives_its_best_classes(build):
    folder = build(small.classifier, task="classify", letterbox=False)
    frame = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)
    deployment = vaikit.load(folder)
    scores, result = deployment.run(frame.transpose(2, 0, 1) / 255)["classes"][0], deployment.predict(frame)
    np.testing.assert_array_equal(result.classes, np.argsort(-scores, kind="stable"))
    np.testing.assert_allclose(result.scores, scores[result.classes], atol=1e-6)


def test_suppression_is_greedy_within_each_class():
    random = np.random.default_rng(0)
    corners = random.uniform(0, 100, (700, 2))
    boxes, classes = np.hstack([corners, corners + random.uniform(10, 40, (700, 2))]), random.integers(0, 3, 700)
    shared, kept = overlaps(boxes, boxes), []
    for index in range(700):
        if not any(classes[other] == classes[index] and shared[index, other] > 0.3 for other in kept):
            kept.append(index)
    assert overlaps(np.array([[0, 0, 2, 2]]), np.array([[1, 0, 3, 2]])) == 1 / 3
    assert suppress(boxes, classes, 0.3, 1000).tolist() == kept and kept[-1] > 512
    assert suppress(boxes, classes, 0.3, 5).tolist() == kept[:5]


def test_a_stream_keeps_order_from_a_reused_buffer_and_reads_only_a_little_ahead(detector):
    runner, taken = opened(detector), []
    frames = [models.scene(seed, rows=64)[0] for seed in range(9)]

    def camera():
        buffer = np.empty_like(frames[0])
        for buffer[:] in frames:
            taken.append(1)
            yield buffer
        yield None

    results = runner.stream(camera())
    for count, frame in enumerate(frames, 1):
        assert_same(next(results), runner.predict(frame))
        assert len(taken) <= count + runner.cores + 1
    with pytest.raises(DataError, match="None"):
        next(results)


def test_a_stream_that_ends_early_leaves_no_thread_and_no_runner(detector):
    def camera():
        yield from [models.scene(0)[0]] * 4
        raise OSError("unplugged")

    before, runner, found = set(threading.enumerate()), opened(detector), []
    with pytest.raises(OSError, match="unplugged"):
        found.extend(map(len, runner.stream(camera())))
    assert found == [2] * 4
    gc.disable()
    try:
        runner = opened(detector)
        for _ in runner.stream(camera()):
            break
        assert set(threading.enumerate()) <= before
        alive, runner = weakref.ref(runner), None
        assert alive() is None  # On a board it holds contiguous memory, which the next deployment needs.
    finally:
        gc.enable()


def test_one_frame_is_no_stream(detector, pictures):
    for given in (models.scene(0)[0], str(pictures / "00.png")):
        with pytest.raises(DataError, match="`predict`"):
            list(opened(detector).stream(given))


@pytest.mark.parametrize("zoom", [1, 2])
def test_frames_of_any_channels_and_strides(detector, zoom):
    runner, frame = opened(detector), models.scene(0, zoom)[0]
    rgba = np.dstack([frame, np.zeros_like(frame[..., 0])])
    for given in (rgba, rgba[..., :3], np.asfortranarray(frame), frame.repeat(2, 1)[:, ::2]):
        assert_same(runner.predict(given), runner.predict(frame))
    grey = frame[..., 0]
    assert_same(runner.predict(grey, score=0), runner.predict(np.dstack([grey] * 3), score=0))


def test_opencv_alone_reads_and_resizes(detector, tmp_path, monkeypatch):
    pytest.importorskip("cv2")
    (frame, boxes), runner = models.scene(5, zoom=3), opened(detector)
    Image.fromarray(frame).save(tmp_path / "frame.png")
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    for given in (tmp_path / "frame.png", frame[..., ::-1].copy()[..., ::-1]):
        result = runner.predict(given)
        assert sorted(result.classes) == [0, 1]
        np.testing.assert_allclose(result.boxes, boxes[result.classes], atol=2.4)


def test_with_one_core_the_next_frame_is_ready_while_the_dpu_works(detector):
    both = threading.Barrier(2, timeout=20)

    class Waiting(ReferenceDpu):
        cores = 1

        def run(self, subgraph, inputs):
            both.wait()  # A call ends only once another has arrived.
            return super().run(subgraph, inputs)

    assert [len(result) for result in opened(detector, Waiting).stream([models.scene(0)[0]] * 4)] == [2] * 4


@pytest.mark.parametrize("frame", [np.zeros((8, 8, 3), "f"), np.zeros((3, 8, 8), "B"), np.zeros((0, 8, 3), "B")])
def test_what_is_no_frame_is_refused(detector, frame):
    with pytest.raises(DataError, match="height x width x RGB"):
        opened(detector).predict(frame)


def test_a_missing_or_impossible_task_is_explained(build, detector):
    with pytest.raises(DeploymentError, match="--task"):
        opened(detector, task=None).predict(models.scene(0)[0])
    with pytest.raises(DataError, match="--preprocess"):
        opened(detector, preprocessing=None).predict(models.scene(0)[0])
    with pytest.raises(ModelError, match=r"--task detect needs .* \(1, 5\)"):
        build(small.classifier)


def test_a_rebuilt_folder_keeps_its_task(detector, tmp_path):
    frame = models.scene(0)[0]
    assert_same(vaikit.compile(detector, "ZUBoard", output=tmp_path).predict(frame), opened(detector).predict(frame))


def test_run_prints_and_draws_results(cli, detector, pictures, tmp_path):
    said = cli("run", detector, pictures, "--draw", "drawn", "-o", "raw.npz", "--on", "reference").stdout
    for seed in range(8):
        result = opened(detector).predict(pictures / f"{seed:02}.png")
        assert f"row {seed}: {pictures}/{seed:02}.png: {result}" in said
    assert np.load("raw.npz")["y"].shape == (8, 252, 7)
    drawn, picture = (np.asarray(Image.open(path)) for path in ("drawn/01.drawn.png", pictures / "01.png"))
    assert 0 < (drawn != picture).any(2).mean() < 0.3
    assert "another folder" in cli("run", detector, pictures, "--draw", pictures, status=1).stderr


def test_the_board_gives_the_same(board, detector, pictures, tmp_path):
    board.install(detector)
    frames = np.stack([models.scene(seed)[0] for seed in range(3)])
    np.save(tmp_path / "frames.npy", frames)
    program = """
import sys, numpy
sys.modules["onnxruntime"] = None
sys.path.insert(0, "deployed")
from run import load
numpy.save("boxes.npy", [result.boxes for result in load().stream(numpy.load("frames.npy"))])
"""
    board.run("-c", program)
    said = board.run("deployed/run.py", pictures / "01.png", "--draw", "drawn")
    assert str(opened(detector).predict(pictures / "01.png")) in said and (tmp_path / "drawn/01.drawn.png").exists()
    np.testing.assert_allclose(
        np.load(tmp_path / "boxes.npy"), [opened(detector).predict(frame).boxes for frame in frames], atol=1e-3
    )
