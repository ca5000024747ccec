"""Finds which of a model's outputs hold a task's scores and boxes, from its graph and from one run of it.

The answer is the `task` entry of the manifest, which `vaikit.runtime.frames.results` follows.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.evaluate.classification import holds_scores
from vaikit.evaluate.detectors import InputImage, detector_layout, part_of
from vaikit.evaluate.heads import is_probability
from vaikit.ir.interface import interface_of
from vaikit.runtime import Arrays, Json
from vaikit.runtime.data.images import image_axes
from vaikit.runtime.frames.results import columns, one_sample
from vaikit.runtime.messages import shape_text

TASKS = ("classify", "detect", "segment")
_FEWEST_CANDIDATES = 100
_TAKES = {
    "classify": "an output with one row of class scores",
    "detect": "one image as input, and as outputs either a table with a box and class scores for each candidate, as "
    "YOLOv5, YOLOX and YOLOv8 give, or boxes and their scores apart",
    "segment": "one image as input, and an output with class scores or a class for each pixel",
}
_NO_LAYOUT = dict.fromkeys(("boxes", "scores", "objectness", "classes", "strides")) | {
    "box_format": "xyxy",
    "normalized": False,
    "logits": False,
    "repeats": False,
}


def find_task(model: ir.Model, kind: str, feeds: Arrays, outputs: Arrays) -> dict[str, Any]:
    """Reads the layout from the `outputs` that the float model gives for `feeds`, or says why it has none."""
    layout, image = None, _image_of(model, feeds)
    first = next(iter(feeds.values()), np.zeros(()))
    outputs = {port.name: outputs[port.name] for port in interface_of(model).outputs}
    is_batch = first.ndim == 4 or (first.ndim > 1 and kind == "classify")
    sample = one_sample(outputs, 0, len(first) if is_batch else 1)
    if kind == "classify":
        layout = _classifier(model, sample)
    elif image:
        layout = _segmenter(model, sample, image) if kind == "segment" else detector_layout(model, sample, image)
    if layout is None:
        found = ", ".join(f"{name!r} {shape_text(array.shape)}" for name, array in outputs.items())
        raise ModelError(
            f"--task {kind} needs {_TAKES[kind]}. This model gives {found}. "
            "Export it with such outputs, or leave out --task and read its outputs with `run`."
        )
    return {"kind": kind, **_NO_LAYOUT, **layout}


def evident_detector(model: ir.Model, feeds: Arrays, run: Callable[[Arrays], Arrays]) -> dict[str, Any] | None:
    """Recognizes a detector without being told: many candidates, with probabilities and boxes all over the image."""
    if not (image := _image_of(model, feeds)):
        return None
    outputs = run(feeds)
    try:
        task = find_task(model, "detect", feeds, outputs)
    except ModelError:
        return None
    if task["logits"] or task["normalized"] or task["classes"]:
        return None
    boxes = columns(task["boxes"], outputs[task["boxes"]["output"]])
    if len(boxes) < _FEWEST_CANDIDATES:
        return None
    spread = np.ptp(boxes[:, :2], 0) / image.size
    return task if task["strides"] or ((spread > 0.7) & (spread < 1.5)).all() else None


def describe_task(task: Json) -> str:
    """Says how a detector's outputs are read, since a shape alone can stand for several layouts."""

    def place(part: Json) -> str:
        span = f"{part['start']}" if part["stop"] - part["start"] == 1 else f"{part['start']} to {part['stop'] - 1}"
        return f"{part['output']!r}" + (f" at {span}" if part["stop"] - part["start"] < part["width"] else "")

    form = task["box_format"] + (", in shares of the image" if task["normalized"] else "")
    form += f", relative to grids of strides {task['strides']}" if task["strides"] else ""
    parts = (f"{key} in {place(task[key])}" for key in ("objectness", "scores", "classes") if task[key])
    text = f"The detector is read as: boxes ({form}) in {place(task['boxes'])}, {', '.join(parts)}."
    return text + (" That is YOLOX's head. Its stock weights need --preprocess yolox." if task["strides"] else "")


def _image_of(model: ir.Model, feeds: Arrays) -> InputImage | None:
    """Describes the model's only input, if that is an image."""
    ports = interface_of(model).inputs
    shape = feeds[ports[0].name].shape if len(ports) == 1 else ()
    height, width, _, channels_first = (len(shape) > 2 and image_axes(shape)) or (None, None, 0, False)
    return InputImage((width, height), channels_first) if width and height else None


def _classifier(model: ir.Model, outputs: Arrays) -> dict[str, Any] | None:
    for name, array in outputs.items():
        if holds_scores(array):
            sums_to_one = array.size > 1 and array.min() >= 0 and abs(array.sum() - 1) < 1e-3
            return {"scores": part_of(name, array.size), "logits": not (is_probability(model, name) or sums_to_one)}
    return None


def _segmenter(model: ir.Model, outputs: Arrays, image: InputImage) -> dict[str, Any] | None:
    shape_ratio = image.size[1] / image.size[0]
    for name, array in outputs.items():
        shape = array.shape[1:] if array.ndim > 2 and array.shape[0] == 1 else array.shape
        if not array.size or len(shape) not in (2, 3) or sum(size > 1 for size in shape) < 2:
            continue
        # The two axes of the map are those in the image's proportions. In a tie, the input's order decides.
        first, last = (abs(np.log(sizes[1] / sizes[0] * shape_ratio)) for sizes in (shape[-2:], shape[:2]))
        if min(first, last) > np.log(2):  # It is no map, but a table such as a detector's.
            continue
        transposed = len(shape) == 3 and bool((first, not image.channels_first) < (last, image.channels_first))
        part = part_of(name, 1 if len(shape) == 2 else shape[0 if transposed else 2], transposed)
        if part["width"] > 1 and part["width"] == _mask_coefficients(model, outputs, image):
            raise ModelError(
                f"--task segment gives a class for each pixel, but {name!r} holds the prototypes of each object's own "
                "mask. Use --task detect for the boxes; `run` gives the prototypes and their coefficients."
            )
        if array.dtype.kind == "f":
            return {"scores": part, "logits": not is_probability(model, name)}
        if part["width"] == 1 and array.dtype.kind in "biu":
            return {"classes": part}
    return None


def _mask_coefficients(model: ir.Model, outputs: Arrays, image: InputImage) -> int:
    """Counts the columns behind the scores, if the model is a detector too."""
    with contextlib.suppress(ModelError):
        if layout := detector_layout(model, outputs, image):
            last = layout.get("classes") or layout["scores"]
            return last["width"] - last["stop"]
    return 0
