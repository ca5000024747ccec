"""Finds a detector's boxes, scores and classes in one sample's outputs, and refuses those that it would misread."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.evaluate.heads import has_box_distribution, is_undecoded, probabilities_in
from vaikit.evaluate.outputs import selected_outputs
from vaikit.runtime import Arrays
from vaikit.runtime.frames.results import columns, grid_cells

Layout = dict[str, Any]

_STRIDES = (4, 8, 16, 32, 64, 128)


class InputImage(NamedTuple):
    size: tuple[int, int]
    channels_first: bool


def part_of(name: str, width: int, transposed: bool = False, start: int = 0, stop: int | None = None) -> Layout:
    return {"output": name, "width": width, "transposed": transposed, "start": start, "stop": stop or width}


def detector_layout(model: ir.Model, outputs: Arrays, image: InputImage) -> Layout | None:
    """Returns the entries of the task, or None if no output looks like a detector's."""
    # Feature maps and mask prototypes beside the candidates have more axes, and are passed over.
    has_batch = all(array.shape[:1] == (1,) for array in outputs.values()) and any(a.ndim > 2 for a in outputs.values())
    tables = {name: array[0] if has_batch else array for name, array in outputs.items()}
    tables = {name: table for name, table in tables.items() if table.ndim in (1, 2) and table.dtype.kind in "fiu"}
    layout = _apart(tables) or next(filter(None, (_together(model, *each) for each in tables.items())), None)
    if layout is None:
        return None
    boxes, scores = (columns(layout[key], outputs[layout[key]["output"]]) for key in ("boxes", "scores"))
    layout["logits"] = not _are_shares(scores)
    if "classes" in layout:
        # An ArgMax alone picks each candidate's class, and leaves its repeats.
        layout["repeats"] = selected_outputs(model).get(layout["classes"]["output"]) is False
        return layout | _listed_form(boxes[scores[:, 0] != 0], image)
    return layout | _candidate_form(model, layout, boxes, image)


def _refusal(cause: str, remedy: str) -> ModelError:
    return ModelError(
        f"--task detect cannot read this model: {cause}. {remedy}, or leave out --task and read its outputs with `run`."
    )


def _are_shares(values: np.ndarray) -> bool:
    return bool(((values >= -1e-6) & (values <= 1 + 1e-6)).all())


def _are_whole(values: np.ndarray) -> bool:
    return bool((values == np.floor(values)).all())


def _are_small(boxes: np.ndarray) -> bool:
    return bool(np.median(np.abs(boxes)) < 1.5 and np.abs(boxes[:, :2]).max() < 16)


def _apart(tables: Arrays) -> Layout | None:
    """Finds boxes in one output, and in others either a score for each class, or one score and a class."""
    name = next((name for name, table in tables.items() if table.ndim == 2 and 4 in table.shape), None)
    if name is None:
        return None
    transposed = tables[name].shape[1] != 4
    count, boxes = tables[name].shape[transposed], part_of(name, 4, transposed)
    others = {other: table for other, table in tables.items() if other != name and count in table.shape}
    lists = [other for other, table in others.items() if table.size == count]
    # Where both lists could be either, as when they are empty, the one of whole-number type holds the classes.
    lists.sort(
        key=lambda other: (_are_whole(tables[other]), tables[other].dtype.kind != "f", -float(tables[other].sum()))
    )
    if len(lists) > 1 and _are_whole(tables[lists[-1]]):
        return {"boxes": boxes, "scores": part_of(lists[0], 1), "classes": part_of(lists[-1], 1)}
    # Mask coefficients or key points may be the larger table, so probabilities come first.
    other = max(others, key=lambda each: (each not in lists, _are_shares(others[each]), others[each].size), default="")
    if not (other and others[other].size):
        return None
    scores = part_of(other, others[other].size // count, others[other].shape[0] != count)
    if objectness := [each for each in lists if each != other]:
        return {"boxes": boxes, "scores": scores, "objectness": part_of(objectness[0], 1)}
    return {"boxes": boxes, "scores": _without_background(scores, columns(scores, others[other]))}


def _without_background(part: Layout, scores: np.ndarray) -> Layout:
    """SSD's first class and DETR's last stand for no object, which is what most candidates are sure of."""
    for column, rest in ((0, {"start": 1}), (-1, {"stop": part["width"] - 1})) if part["width"] > 1 else ():
        own = scores[:, column]
        if np.allclose(scores.sum(1), 1, atol=1e-3) and np.median(own) > 0.8:
            return part | rest
        if np.median(own) > 2 and (own == scores.max(1)).mean() > 0.5:
            cause = f"{part['output']!r} has logits, with a class for no object"
            raise _refusal(cause, "Export it with the softmax over its classes")
    return part


def _together(model: ir.Model, name: str, table: np.ndarray) -> Layout | None:
    """Finds a box and its scores side by side in one output. Mask coefficients or key points may follow them."""
    if table.ndim != 2 or table.dtype.kind != "f":
        return None
    is_selected, transposed = name in selected_outputs(model), False
    has_score_and_class = table.shape[1] >= 6 and _are_shares(table[:, 4]) and _are_whole(table[:, 5])
    if has_score_and_class and (is_selected or (table[:, 2:4] >= table[:, :2]).all()):
        spans = {"scores": (4, 5), "classes": (5, 6)}
    else:
        # There are more candidates than columns, unless only the other way round puts probabilities behind a box.
        turns = [turned for turned in (False, True) if table.shape[not turned] > 4]
        if not is_selected and (min(table.shape) < 2 or not turns):
            return None
        transposed = max(
            turns or [False], key=lambda turned: (_are_shares((table if turned else table.T)[4:5]), table.shape[turned])
        )
        if is_selected and (transposed or min(table.shape) < 5 or not _are_shares(table[:, 4:])):
            cause = f"it chooses its own detections, but the rows of {name!r} are not a box, a score and a class"
            raise _refusal(cause, "Export it without its suppression")
        spans = _score_spans(model, name, table, transposed)
    width = table.shape[not transposed]
    if width == max(stop for _, stop in spans.values()) + 1:
        cause = f"one column of {name!r} follows the scores, as the angle of a rotated box does"
        raise _refusal(cause, "If the boxes are upright, export it without that column")
    return {key: part_of(name, width, transposed, *span) for key, span in ({"boxes": (0, 4)} | spans).items()}


def _score_spans(model: ir.Model, name: str, table: np.ndarray, transposed: bool) -> dict[str, tuple[int, int]]:
    """Returns the columns of the class scores, and that of the objectness if there is one."""
    squashed = probabilities_in(model, name, table.shape).min(int(transposed))
    table = table.T if transposed else table
    shares = np.array([_are_shares(column) for column in table.T])

    def end_of_run(marks: np.ndarray, start: int) -> int:
        return start + int(np.argmin([*marks[start:], False])) if marks[start] else len(marks)

    stop = end_of_run(shares, 4)
    has_objectness = stop > 5 and ((table[:, 4] == 1).all() or not (transposed or has_box_distribution(model, name)))
    start = 5 if has_objectness else 4
    # What follows the scores may happen to lie in 0..1 too, so the graph's own sigmoids also set the end.
    spans = {"scores": (start, min(stop, end_of_run(squashed, start)))}
    return spans | {"objectness": (4, 5)} if has_objectness else spans


def _listed_form(boxes: np.ndarray, image: InputImage) -> Layout:
    """Tells the form of the boxes that a model has chosen. If it has found nothing, they are corners in pixels."""
    if not len(boxes):
        return {}
    normalized = _are_small(boxes)
    # A weak detection's second corner may fall just short of its first. A size is often far less than a centre.
    if (boxes[:, 2:] < boxes[:, :2] / 2).mean() > 0.1:
        return {"normalized": normalized, "box_format": "cxcywh"}
    # Normalized boxes from a channels-last model are in TensorFlow's order.
    return {"normalized": normalized, "box_format": "yxyx" if normalized and not image.channels_first else "xyxy"}


def _candidate_form(model: ir.Model, layout: Layout, boxes: np.ndarray, image: InputImage) -> Layout:
    """Tells the form of the candidates' boxes."""
    name, scores, normalized = layout["boxes"]["output"], layout["scores"], _are_small(boxes)
    strides, is_relative = _strides(len(boxes), image.size), False
    if is_undecoded(model, name):
        is_relative = normalized or np.abs(boxes[:, :2]).max() < min(image.size) / 4
    elif normalized and strides and "objectness" in layout:
        cells, steps = grid_cells(image.size, strides, np.arange(len(boxes)))
        is_relative = np.abs(boxes[:, :2] - (cells + 0.5) * steps / image.size).mean() > 0.2
    if not is_relative:
        # Far from the origin, a size is mostly less than a centre, whereas a second corner is beyond the first.
        are_corners = (boxes[:, 2:] >= boxes[:, :2]).mean() > 0.98
        return {"normalized": normalized, "box_format": "xyxy" if are_corners else "cxcywh"}
    # Only YOLOX's offsets can be decoded here. Other heads need anchors, or give distances or their distributions.
    if strides and "objectness" in layout and scores["stop"] == scores["width"] and not layout["logits"]:
        return {"box_format": "cxcywh", "strides": strides}
    raise _refusal(f"the boxes in {name!r} are relative to their cells or anchors", "Export it with its decoding")


def _strides(count: int, size: tuple[int, int]) -> list[int] | None:
    """Finds the levels of a feature pyramid that have `count` cells in all."""
    pyramids = (_STRIDES[start:stop] for start, stop in itertools.combinations(range(len(_STRIDES) + 1), 2))
    cells = {step: math.ceil(size[0] / step) * math.ceil(size[1] / step) for step in _STRIDES}
    return next((list(each) for each in pyramids if count == sum(cells[step] for step in each)), None)
