"""These emitters resize, by any of TensorFlow's three ways to map a pixel of the result to a place in the source."""

import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters.images import ImageAxes
from vaikit.frontends.emitters.registry import elements, emits
from vaikit.ir.builder import FLOAT, INT64, GraphBuilder, Size

# These are ONNX's attributes for TensorFlow's methods.
INTERPOLATIONS: dict[str, dict[str, Any]] = {
    "nearest": {"mode": "nearest", "nearest_mode": "round_prefer_ceil"},
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
}
# Nearest takes pixel floor((i + before) * (size - ends) / (wanted - ends) + after). These are before, after and ends.
_MAPPINGS = {"half_pixel": (0.5, 0.0, 0), "asymmetric": (0.0, 0.0, 0), "align_corners": (0.0, 0.5, 1)}
# TensorFlow looks bicubic weights up in a table, with this many steps from one pixel to the next.
_TABLE_STEPS = 1024


@emits("ResizeBilinear")
@emits("ResizeNearestNeighbor", method="nearest")
def resize(graph: GraphBuilder, x: ir.Value, size: Any, *, method: str = "bilinear", **attributes: Any) -> ir.Value:
    """The result is float. Pixel centres lie at half-integers, as in TensorFlow 2, unless an attribute says not."""
    axes, has_centres = ImageAxes(graph, **attributes), attributes.get("half_pixel_centers", True)
    mapping = "align_corners" if attributes.get("align_corners") else "half_pixel" if has_centres else "asymmetric"
    x = graph.cast(axes.to_onnx(x), FLOAT)
    given = graph.sizes(x)
    sizes = [*given[:2], *elements(graph, size, 2)]
    if method == "nearest" and not all(_has_safe_ties(mapping, given[axis], sizes[axis]) for axis in (2, 3)):
        for axis in (2, 3):
            x = graph.op("Gather", x, _nearest_pixels(graph, mapping, given[axis], sizes[axis]), axis=axis)
    elif method == "bicubic" and not all(map(_lies_on_table, given[2:], sizes[2:])):
        for axis in (2, 3):
            x = _bicubic_along(graph, x, axis, given[axis], sizes[axis])
    else:
        options = INTERPOLATIONS[method] | {"coordinate_transformation_mode": mapping}
        options |= {"nearest_mode": "floor"} if (method, mapping) == ("nearest", "asymmetric") else {}
        x = graph.op("Resize", x, None, None, graph.vector(sizes), **options)
    return axes.from_onnx(graph.with_sizes(x, sizes))


def _has_safe_ties(mapping: str, size: Size, wanted: Size) -> bool:
    """Tells whether Resize picks TensorFlow's pixels.

    A place may lie exactly between two pixels, where float32's error decides. TensorFlow multiplies by a rounded
    scale, and onnxruntime divides by its rounded inverse.
    """
    if not (isinstance(size, int) and isinstance(wanted, int)):
        return False
    picked, (before, after, ends) = _tensorflow_pixels(mapping, size, wanted), _MAPPINGS[mapping]
    places = np.arange(wanted) + before
    picks: list[np.ndarray] = [places * (size - ends) / max(wanted - ends, 1)]
    if not ends:
        picks.append(places.astype(np.float32) / np.float32(wanted / size))
    return all(np.array_equal(np.floor(each + after).clip(0, size - 1), picked) for each in picks)


def _tensorflow_pixels(mapping: str, size: int, wanted: int) -> np.ndarray:
    before, after, ends = _MAPPINGS[mapping]
    places = (np.arange(wanted, dtype=np.float32) + before) * np.float32((size - ends) / max(wanted - ends, 1))
    return np.floor(places + after).astype(np.int64).clip(0, size - 1)


def _nearest_pixels(graph: GraphBuilder, mapping: str, size: Size, wanted: Size) -> Any:
    """Computes the source's pixel for each of the result's, in TensorFlow's own float32 arithmetic."""
    if isinstance(size, int) and isinstance(wanted, int):
        return _tensorflow_pixels(mapping, size, wanted)
    before, after, ends = _MAPPINGS[mapping]
    span, steps = graph.op("Sub", size, ends), graph.op("Max", graph.op("Sub", wanted, ends), 1)
    scale = graph.op("Div", graph.cast(span, FLOAT), graph.cast(steps, FLOAT))
    places = graph.op("Mul", graph.op("Add", graph.cast(graph.positions(wanted), FLOAT), before), scale)
    return graph.op("Min", graph.cast(graph.op("Add", places, after), INT64), graph.op("Sub", size, 1))


def _lies_on_table(size: Size, wanted: Size) -> bool:
    """Tells whether every place is a whole step of TensorFlow's table, so that Resize computes the same weights."""
    return isinstance(size, int) and isinstance(wanted, int) and size * _TABLE_STEPS % (2 * wanted) == 0


def _bicubic_along(graph: GraphBuilder, x: ir.Value, axis: int, size: Size, wanted: Size) -> ir.Value:
    """Sums four neighbours under Keys's kernel, at places that are rounded to the table's steps."""
    op = graph.op
    length, count = (graph.cast(graph.value(each), FLOAT) for each in (size, wanted))
    centres = op("Unsqueeze", op("Add", graph.cast(graph.positions(wanted), FLOAT), 0.5), [1])
    places = op("Sub", op("Mul", centres, op("Div", length, count)), 0.5)
    pixels = op("Add", op("Floor", places), [-1.0, 0.0, 1.0, 2.0])
    steps = op("Round", op("Mul", op("Sub", places, pixels), float(_TABLE_STEPS)))
    gaps = op("Abs", op("Div", steps, float(_TABLE_STEPS)))
    near, far = (
        functools.reduce(lambda total, term: op("Add", op("Mul", total, gaps), term), terms[1:], graph.value(terms[0]))
        for terms in ((1.5, -2.5, 0.0, 1.0), (-0.5, 2.5, -4.0, 2.0))
    )
    # Neighbours outside the image do not count, and the others make up for them.
    inside = op("Min", op("Max", pixels, 0.0), op("Sub", length, 1.0))
    weights = op("Where", op("Equal", inside, pixels), op("Where", op("Less", gaps, 1.0), near, far), 0.0)
    weights = op("Div", weights, op("ReduceSum", weights, [1]))
    neighbours = op("Gather", x, graph.cast(inside, INT64), axis=axis)
    terms = op("Mul", neighbours, op("Unsqueeze", weights, [2]) if axis == 2 else weights)
    return op("ReduceSum", terms, [axis + 1], keepdims=0)
