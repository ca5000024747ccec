"""Accuracy in a task's own terms."""

import json
import warnings

import numpy as np
import pytest
from PIL import Image

import vaikit
from tests.frames import models
from tests.graph.building import random
from tests.ship.models import write
from vaikit.data import open_samples
from vaikit.data.annotations import TrueBoxes
from vaikit.deployment.host import load_graph
from vaikit.errors import DataError
from vaikit.evaluate import Subject, evaluate
from vaikit.evaluate.detection import AveragePrecision
from vaikit.ir.interface import interface_of
from vaikit.ir.nodes import constant_of, tensor_of
from vaikit.records import Rewrite
from vaikit.runtime.frames.results import Detections

SCENES = [models.scene(seed, 1 + seed % 2) for seed in range(8)]


def seeded_detections():
    random = np.random.default_rng(0)
    for _ in range(30):
        corners = random.uniform(0, 100, (6, 2))
        boxes, classes = np.hstack([corners, corners + random.uniform(10, 60, (6, 2))]), random.integers(0, 4, 6)
        near = random.integers(0, 6, 20)
        found = boxes[near] + random.normal(0, 2, (20, 4)), np.sort(random.random(20))[::-1]
        guessed = np.where(random.random(20) < 0.8, classes[near], random.integers(0, 5, 20))
        yield Detections(*found, guessed), TrueBoxes(boxes, classes, random.random(6) < 0.15)


def test_average_precision_is_cocos():
    precision = AveragePrecision()
    for found, truth in seeded_detections():
        precision.add(found, truth)
    means = precision.by_overlap()
    # pycocotools 2.0.11 gives these for the same boxes, crowds included.
    np.testing.assert_allclose([means.mean(), means[0], means[5]], [0.4076807, 0.6308924, 0.4802798], atol=1e-6)


def coco_file(path, categories=(3, 7)):
    images = [{"id": 100 - seed, "file_name": f"val/{seed:02}.png"} for seed in range(8)]
    annotations = [
        {"image_id": str(100 - seed), "category_id": category, "bbox": [*box[:2], box[2] - box[0], box[3] - box[1]]}
        for seed, (_, boxes) in enumerate(SCENES)
        for category, box in zip((3, 7), boxes.tolist(), strict=True)
    ]
    document = {"images": images, "annotations": annotations, "categories": [{"id": id} for id in categories]}
    path.write_text(json.dumps(document), "utf-8-sig")
    return path


def test_boxes_in_every_form_give_one_map(detector, pictures, tmp_path):
    deployment = vaikit.load(detector)
    targets = [{"boxes": boxes, "labels": [0, 1]} for _, boxes in SCENES]
    forms = (
        None,
        pictures.parent / "labels",
        coco_file(tmp_path / "a.json"),
        coco_file(tmp_path / "b.json", (0, 3, 7)),
    )
    results = [deployment.evaluate(pictures, labels=labels)["metrics"] for labels in (*forms, targets)]
    pairs = [(Image.fromarray(frame), target) for (frame, _), target in zip(SCENES, targets, strict=True)]
    assert all(result == results[0] for result in (*results, deployment.evaluate(pairs)["metrics"]))
    assert results[0]["mAP50"] == {"float": 1, "int8": 1, "samples": 8} and results[0]["mAP"]["int8"] > 0.8
    assert results[0]["detections_kept"]["int8"] == 1
    assert deployment.report["accuracy"]["metrics"]["mAP50"]["int8"] == 1
    swapped = [{"boxes": boxes, "labels": [1, 0]} for _, boxes in SCENES]
    assert deployment.evaluate(pictures, labels=swapped)["metrics"]["mAP"]["float"] < 0.5


@pytest.mark.parametrize(
    ("line", "cause"), [("0 48 24 8 8", "Line 1 of"), ("0 0,5 0,5 0,1 0,1", "Line 1 of"), ("2 .5 .5 .1 .1", "class 2")]
)
def test_wrong_yolo_labels_are_refused(detector, pictures, tmp_path, line, cause):
    (tmp_path / "00.txt").write_text(line)
    with pytest.raises(DataError, match=cause):
        vaikit.load(detector).evaluate(pictures, labels=tmp_path)


def test_a_damaged_label_file_is_no_picture_without_objects(detector, pictures, tmp_path):
    (tmp_path / "00.txt").write_bytes(bytes(range(256)))
    with pytest.raises(DataError, match=r"00\.txt is no text"):
        vaikit.load(detector).evaluate(pictures, labels=tmp_path)


def test_key_points_behind_a_box_are_no_polygon(detector, pictures, tmp_path):
    for number, file in enumerate(sorted((pictures.parent / "labels").iterdir())):
        points = " 0.1 0.9 2 0 0 0" if number % 2 else " 0.1 0.9 1"
        (tmp_path / file.name).write_text(file.read_text().replace("\n", points + "\n"))
    assert vaikit.load(detector).evaluate(pictures, labels=tmp_path)["metrics"]["mAP50"]["float"] == 1


def test_labels_of_other_pictures_or_classes_are_refused(detector, pictures, tmp_path):
    (tmp_path / "other.txt").write_text("0 .5 .5 .1 .1")
    with pytest.raises(DataError, match="None of the data's files"):
        vaikit.load(detector).evaluate(pictures, labels=tmp_path)
    with pytest.raises(DataError, match="4 categories, but the model has 2"):
        vaikit.load(detector).evaluate(pictures, labels=coco_file(tmp_path / "a.json", (3, 7, 8, 9)))


def test_mean_iou_from_mask_images(cli, segmenter, pictures, tmp_path):
    counts = np.zeros(3)
    for seed, (frame, boxes) in enumerate(SCENES):
        mask = np.zeros(frame.shape[:2], np.uint8)
        for number, (left, top, right, bottom) in enumerate(boxes.astype(int), 1):
            mask[top:bottom, left:right] = number
        counts += np.bincount(mask.ravel())
        mask[mask == 1] = 255  # Unlabelled pixels count neither way, so class 1 is left out.
        mask[mask == 2] = 2 * (seed > 0)
        Image.fromarray(mask).convert("P").save(tmp_path / f"{seed:02}.png")
    metrics = json.loads(cli("evaluate", segmenter, pictures, "--labels", tmp_path, "--json").stdout)["metrics"]
    expected = (counts[0] / (counts[0] + 64) + (counts[2] - 64) / counts[2]) / 2
    assert metrics["mIoU"] == {"float": pytest.approx(expected), "int8": pytest.approx(expected), "samples": 8}
    assert metrics["pixels_kept"]["int8"] == 1


def test_the_users_own_metric_sees_the_whole_set(segmenter):
    data, targets = np.random.default_rng(0).random((5, 3, 64, 96), "f"), np.arange(5.0)

    def error(outputs, labels):
        return {"error": np.abs(outputs["y"].mean((1, 2, 3)) - labels).mean()}

    result = vaikit.load(segmenter).evaluate(data, labels=targets, metric=error)["metrics"]["error"]
    for key, on in (("float", "float"), ("int8", "reference")):
        assert result[key] == pytest.approx(error(vaikit.load(segmenter, on).run(data), targets)["error"])


def graphs(folder):
    variant = json.loads((folder / "manifest.json").read_text())["variants"][0]
    return [load_graph(folder, variant, kind) for kind in ("float", "rewritten", "quantized")]


def test_lost_detections_warn_even_with_no_task_and_name_an_approximation(detector, tmp_path):
    imported, rewritten, quantized = graphs(detector)
    for value in imported.graph.initializers.values():
        if constant_of(value).shape == (14,):  # Now the imported model also sees half-lit cells, and the others do not.
            value.const_value = tensor_of(constant_of(value) + np.float32(np.arange(14) == 4) * 2.2, value.name)
    frames = np.stack([models.scene(seed, rows=64)[0] for seed in range(6)])
    frames[:, 32:40, 40:48] = (170, 60, 60)
    samples = open_samples(frames.transpose(0, 3, 1, 2) / 255, interface_of(imported))
    for rewrites, blamed in (((), "most harmful layer"), ([Rewrite("hard_swish", "", (), False)], "hard_swish")):
        result = evaluate(Subject(imported, rewritten, quantized, rewrites), samples)
        (note,) = result.notes
        assert note.level == "warning" and "loses 6 of the float model's 18 detections" in note.text
        assert blamed in note.text
    parts = result.accuracy.part_sqnr_db
    assert list(parts) == ["y[:, :, 0:2]", "y[:, :, 2:4]", "y[:, :, 4:7]"]
    assert parts["y[:, :, 4:7]"] + 10 < result.accuracy.output_sqnr_db["y"]


@pytest.mark.parametrize("task", [None, "detect"])
def test_boxes_that_change_places_are_no_collapse(cli, tmp_path, task):
    text = """net (float[1,3,16,16] image) => (float[1,10,4] boxes, float[1,10] scores, float[1,10] classes) {
        c = Conv(image, w)
        s = Sigmoid(c)
        r = Reshape(s, flat)
        scores, order = TopK(r, k)
        boxes = Gather(anchors, order)
        classes = Gather(kinds, order)
    }"""
    corners = np.random.default_rng(0).uniform(0, 12, (256, 2))
    constants = {"anchors": np.hstack([corners, corners + 4]).astype("f"), "kinds": np.arange(256, dtype="f") % 3}
    write(tmp_path / "m.onnx", text, w=random(1, 3, 1, 1) / 8, flat=np.array([1, 256]), k=np.array([10]), **constants)
    data = np.random.default_rng(1).random((32, 3, 16, 16), "f")
    with warnings.catch_warnings(action="error"):
        deployment = vaikit.compile("m.onnx", "ZCU104", calib=data, task=task, output="out")
        result = deployment.evaluate(data)
    assert result["output_sqnr_db"]["classes"] < 10 and result["output_agreement"]["boxes"] > 0.8
    np.save("one.npy", data[:1])
    cli("verify", "out", "one.npy")
    assert deployment.report["accuracy"]["measured_samples"] < deployment.report["accuracy"]["samples"] == 32
