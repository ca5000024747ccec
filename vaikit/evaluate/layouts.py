"""Finds which of a model's outputs hold a task's scores and boxes, from its graph and from one run of it.

The answer is the `task` entry of the manifest, which `vaikit.runtime.frames.results` follows.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.ir.interface import interface_of
from vaikit.ir.nodes import static_shape
from vaikit.runtime import Arrays, Json
from vaikit.runtime.data.images import image_axes
from vaikit.runtime.frames.results import columns, grid_cells, one_sample
from vaikit.runtime.messages import shape_text

TASKS = ("classify", "detect", "segment")
_PYRAMIDS = ([8, 16, 32], [8, 16, 32, 64], [4, 8, 16, 32], [16, 32])
_VIEWS = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Cast", "Resize")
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
}


def find_task(model: ir.Model, kind: str, feeds: Arrays, outputs: Arrays) -> dict[str, Any]:
    """Reads the layout from the `outputs` that the float model gives for `feeds`, or says why it has none."""
    layout, image = None, _image_of(model, feeds)
    first = next(iter(feeds.values()), np.zeros(()))
    outputs = {port.name: outputs[port.name] for port in interface_of(model).outputs}
    sample = dict(
        one_sample(outputs, 0, len(first) if first.ndim == 4 or (first.ndim > 1 and kind == "classify") else 1)
    )
    if kind == "classify":
        layout = _classifier(model, sample)
    elif image:
        layout = _segmenter(model, sample, image) if kind == "segment" else _detector(model, sample, image)
    if layout is None:
        found = ", ".join(f"{name!r} {shape_text(array.shape)}" for name, array in outputs.items())
        raise ModelError(
            f"--task {kind} needs {_TAKES[kind]}. This model gives {found}. "
            "Export it with its decoding, or leave out --task and read its outputs with `run`."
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
    return task if task["strides"] or all(0.7 < np.ptp(boxes[:, axis]) / image[axis] < 1.5 for axis in (0, 1)) else None


def describe_task(task: Json) -> str:
    """Says how a detector's outputs are read, since a shape alone can stand for several layouts."""

    def place(part: Json) -> str:
        span = f"{part['start']}" if part["stop"] - part["start"] == 1 else f"{part['start']} to {part['stop'] - 1}"
        return f"{part['output']!r}" + (f" at {span}" if part["stop"] - part["start"] < part["width"] else "")

    form = task["box_format"] + (", in shares of the image" if task["normalized"] else "")
    form += f", relative to grids of strides {task['strides']}" if task["strides"] else ""
    parts = (f"{key} in {place(task[key])}" for key in ("objectness", "scores", "classes") if task[key])
    return f"The detector is read as: boxes ({form}) in {place(task['boxes'])}, {', '.join(parts)}."


def is_probability(model: ir.Model, name: str) -> bool:
    """Tells whether an output comes from a softmax or a sigmoid."""
    node = next(value for value in model.graph.outputs if value.name == name).producer()
    while node is not None and node.op_type in _VIEWS and node.inputs[0]:
        node = node.inputs[0].producer()
    return node is not None and node.op_type in ("Softmax", "Sigmoid", "HardSigmoid")


def _image_of(model: ir.Model, feeds: Arrays) -> tuple[int, int, bool] | None:
    """Returns the width and the height of the model's only input, and whether its channels come first."""
    ports = interface_of(model).inputs
    shape = feeds[ports[0].name].shape if len(ports) == 1 else ()
    height, width, _, channels_first = (len(shape) > 2 and image_axes(shape)) or (None, None, 0, False)
    return (width, height, channels_first) if width and height else None


def _part(name: str, width: int, transposed: bool = False, start: int = 0, stop: int | None = None) -> dict[str, Any]:
    return {"output": name, "width": width, "transposed": transposed, "start": start, "stop": stop or width}


def _classifier(model: ir.Model, outputs: Arrays) -> dict[str, Any] | None:
    for name, array in outputs.items():
        if array.dtype.kind == "f" and array.size in (1, *array.shape):
            sums_to_one = array.size > 1 and array.min() >= 0 and abs(array.sum() - 1) < 1e-3
            return {"scores": _part(name, array.size), "logits": not (is_probability(model, name) or sums_to_one)}
    return None


def _segmenter(model: ir.Model, outputs: Arrays, image: tuple[int, int, bool]) -> dict[str, Any] | None:
    for name, array in outputs.items():
        shape = array.shape[1:] if array.ndim > 2 and array.shape[0] == 1 else array.shape
        if not array.size or len(shape) not in (2, 3) or sum(size > 1 for size in shape) < 2:
            continue
        # The two axes of the map are those in the image's proportions. In a tie, the input's order decides.
        first, last = (abs(np.log(sizes[1] / sizes[0] * image[1] / image[0])) for sizes in (shape[-2:], shape[:2]))
        transposed = len(shape) == 3 and bool((first, not image[2]) < (last, image[2]))
        part = _part(name, 1 if len(shape) == 2 else shape[0 if transposed else 2], transposed)
        if array.dtype.kind == "f":
            return {"scores": part, "logits": not is_probability(model, name)}
        if part["width"] == 1 and array.dtype.kind in "biu":
            return {"classes": part}
    return None


def _detector(model: ir.Model, outputs: Arrays, image: tuple[int, int, bool]) -> dict[str, Any] | None:
    # Feature maps and mask prototypes beside the candidates have more axes, and are passed over.
    has_batch = all(array.shape[:1] == (1,) for array in outputs.values()) and any(a.ndim > 2 for a in outputs.values())
    tables = {name: array[0] if has_batch else array for name, array in outputs.items()}
    tables = {name: table for name, table in tables.items() if table.ndim in (1, 2) and table.dtype.kind in "fiu"}
    layout = _apart(tables) or next(filter(None, (_together(model, *each) for each in tables.items())), None)
    if layout is None:
        return None
    boxes, scores = (columns(layout[key], outputs[layout[key]["output"]]) for key in ("boxes", "scores"))
    layout["logits"] = not _are_shares(scores)
    if not len(boxes):  # A model that chooses for itself has found nothing. Such models give corners in pixels.
        return layout
    layout["normalized"] = bool(np.median(np.abs(boxes)) < 1.5 and np.abs(boxes[:, :2]).max() < 16)
    if layout.get("classes"):  # Normalized boxes from a channels-last model are in TensorFlow's order.
        return layout | {"box_format": "yxyx" if layout["normalized"] and not image[2] else "xyxy"}
    if layout["normalized"] and (strides := _undecoded_grids(boxes, image)):
        return layout | {"box_format": "cxcywh", "normalized": False, "strides": strides}
    # Far from the origin, a size is mostly less than a centre, whereas a second corner is always beyond the first.
    return layout | {"box_format": "xyxy" if (boxes[:, 2:] >= boxes[:, :2]).mean() > 0.98 else "cxcywh"}


def _are_shares(values: np.ndarray) -> bool:
    return bool(((values >= -1e-6) & (values <= 1 + 1e-6)).all())


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == np.floor(values)).all())


def _apart(tables: Arrays) -> dict[str, Any] | None:
    """Finds boxes in one output, and in others either a score for each class, or one score and a class."""
    name = next((name for name, table in tables.items() if table.ndim == 2 and 4 in table.shape), None)
    if name is None:
        return None
    transposed = tables[name].shape[1] != 4
    count, boxes = tables[name].shape[transposed], _part(name, 4, transposed)
    others = {other: table for other, table in tables.items() if other != name and count in table.shape}
    lists = [other for other, table in others.items() if table.size == count]
    # Where both lists could be either, as when they are empty, the one of whole-number type holds the classes.
    lists.sort(
        key=lambda other: (_are_whole(tables[other]), tables[other].dtype.kind != "f", -float(tables[other].sum()))
    )
    if len(lists) > 1 and _are_whole(tables[lists[-1]]):
        return {"boxes": boxes, "scores": _part(lists[0], 1), "classes": _part(lists[-1], 1)}
    for other, table in sorted(others.items(), key=lambda item: -item[1].size) if count else ():
        if not table.size:
            return None
        scores = _part(other, table.size // count, table.shape[0] != count)
        return {"boxes": boxes, "scores": scores} | ({"objectness": _part(lists[0], 1)} if set(lists) - {other} else {})
    return None


def _together(model: ir.Model, name: str, table: np.ndarray) -> dict[str, Any] | None:
    """Finds a box, perhaps an objectness, and class scores side by side in one output."""
    if table.ndim != 2 or table.dtype.kind != "f":
        return None
    if table.shape[1] == 6 and _are_whole(table[:, 5]) and (table[:, 2:4] >= table[:, :2]).all():
        ends = {"boxes": (0, 4), "scores": (4, 5), "classes": (5, 6)}
        return {key: _part(name, 6, False, *span) for key, span in ends.items()}
    # There are more candidates than columns, unless only the other way round puts probabilities behind a box.
    turns = [turned for turned in (False, True) if table.shape[not turned] > 4]
    if min(table.shape) < 2 or not turns:
        return None
    transposed = max(turns, key=lambda turned: (_are_shares((table if turned else table.T)[4]), table.shape[turned]))
    table = table.T if transposed else table
    shares = [_are_shares(column) for column in table.T[4:]]
    # Mask coefficients or key points may follow the probabilities.
    stop = 4 + (shares.index(False) if shares[0] and False in shares else len(shares))
    width, parts = table.shape[1], {"boxes": (0, 4), "scores": (4, stop)}
    if stop > 5 and ((table[:, 4] == 1).all() or not (transposed or _has_box_distribution(model, name))):
        parts |= {"objectness": (4, 5), "scores": (5, stop)}
    return {key: _part(name, width, transposed, *span) for key, span in parts.items()}


def _has_box_distribution(model: ir.Model, name: str) -> bool:
    """Heads that give a box's edges as a softmax over distances, as YOLOv8's does, have no objectness."""
    waiting, seen = [value for value in model.graph.outputs if value.name == name], set()
    while waiting:
        if (node := waiting.pop().producer()) is None or node in seen:
            continue
        seen.add(node)
        if node.op_type == "Softmax":
            return True
        # The search ends at the head's own convolutions. The one that takes the expectation has a single output.
        if node.op_type != "Conv" or (static_shape(node.inputs[1]) or (0,))[0] == 1:
            waiting += filter(None, node.inputs)
    return False


def _undecoded_grids(boxes: np.ndarray, image: tuple[int, int, bool]) -> list[int] | None:
    """Finds the strides of grids that have as many cells as there are boxes, if the boxes do not follow them."""
    for strides in _PYRAMIDS:
        if len(boxes) == sum(-(-image[0] // stride) * -(-image[1] // stride) for stride in strides):
            cells, steps = grid_cells(image[:2], strides, np.arange(len(boxes)))
            centres = (cells + 0.5) * steps / image[:2]
            return strides if np.abs(boxes[:, :2] - centres).mean() > 0.2 else None
    return None
