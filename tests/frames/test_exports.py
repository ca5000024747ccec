"""Detectors as their own projects export them give the right boxes, or are refused."""

from functools import partial

import numpy as np
import pytest

import vaikit
from tests.frames import models
from tests.frames.test_predict import manifest_of
from vaikit.errors import ModelError
from vaikit.runtime.data.images import PREPROCESSING, ImageInput

YOLOX = {"preprocess": "yolox"}
READ = {
    "x": (models.stock_yolox, YOLOX),
    "x decoded": (partial(models.stock_yolox, decoded=True), YOLOX),
    "v8 with masks": (partial(models.yolov8_with, extra=32), {"cpu": ["m"]}),
    "v10": (models.yolov10, {"cpu": ["m"]}),
    "v10 with key points": (partial(models.yolov10, extra=51), {"cpu": ["m"]}),
}
SLOW = ("x decoded", "v10")
BOX = [([0.5, 0, 0], 0.2)] * 4


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in READ])
def test_the_boxes_are_right(build, name):
    make, options = READ[name]
    folder = build(make, **options)
    frame, boxes = models.scene(20, 2)
    for on in ("reference", "float"):
        result = vaikit.load(folder, on).predict(frame)
        assert sorted(result.classes) == [0, 1]
        np.testing.assert_allclose(result.boxes, boxes[result.classes], atol=1.6)
    if options is YOLOX:
        assert all(manifest_of(folder)["shortcuts"].values())
    if name == "v8 with masks":
        assert manifest_of(folder)["task"]["scores"]["stop"] == 6


def test_a_model_that_picks_classes_but_does_not_suppress(build):
    deployment = vaikit.load(build(partial(models.yolov10, best=0), cpu=["m"]), "reference")
    frame = np.full((64, 96, 3), models.RED, np.uint8)
    assert len(deployment.predict(frame, iou=1)) == 126 > len(deployment.predict(frame, iou=0.1))


def test_yolox_has_its_picture_at_the_top_left_in_bgr():
    image, fit = ImageInput(PREPROCESSING["yolox"], (3, 4, 8)).prepare(np.full((4, 16, 3), (1, 2, 3), np.uint8))
    assert image[:, :, 0].tolist() == [[3, 3, 114, 114], [2, 2, 114, 114], [1, 1, 114, 114]] and fit.offset == (0, 0)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (partial(models.bare_head, rows=BOX + models.OBJECTNESS + models.CLASSES, anchors=3), "its decoding"),
        (partial(models.bare_head, rows=BOX * 16 + models.CLASSES_ALONE, sigmoid=False), "its decoding"),
        (partial(models.yolov8_with, extra=1), "rotated"),
        (partial(models.yolov10, extra=1), "rotated"),
    ],
)
def test_what_would_be_misread_is_refused(build, make, cause):
    with pytest.raises(ModelError, match=f"{cause}.*leave out --task"):
        build(make)


def test_a_refused_head_runs_without_its_task(build, cli, pictures):
    folder = build(partial(models.bare_head, rows=BOX + models.CLASSES, anchors=3), task=None)
    assert "y: float32 (8, 378, 6)" in cli("run", folder, pictures, "--on", "reference").stdout
