"""Nearest-neighbour resizing picks TensorFlow's pixel where a place lies exactly between two."""

import itertools

import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf

from vaikit.frontends.emitters import emit
from vaikit.ir.builder import FLOAT, GraphBuilder
from vaikit.reference import FloatExecutor


def resized(sizes, is_known, settings):
    graph = GraphBuilder()
    shapes = [ir.Shape([1, size if is_known else None, 1, 1]) for size, _ in sizes]
    inputs = [ir.Value(name=f"x{index}", type=ir.TensorType(FLOAT), shape=each) for index, each in enumerate(shapes)]
    pairs = zip(inputs, sizes, strict=True)
    outputs = [emit(graph, "ResizeNearestNeighbor", x, [wanted, 1], **settings) for x, (_, wanted) in pairs]
    return graph.finish("resize", inputs, outputs)


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize(("corners", "centres"), [(False, True), (False, False), (True, False)])
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param([(300, 5), (14, 46), (26, 22), (2, 82), (2, 41), (14, 23), (3, 83), (5, 1), (1, 3)], id="ties"),
        pytest.param(list(itertools.product(range(2, 64, 3), range(1, 50, 2))), id="many", marks=pytest.mark.slow),
    ],
)
def test_the_pixels_are_tensorflows(sizes, corners, centres, is_known):
    settings = {"align_corners": corners, "half_pixel_centers": centres}
    images = {f"x{index}": np.arange(size, dtype="f").reshape(1, -1, 1, 1) for index, (size, _) in enumerate(sizes)}
    found = FloatExecutor(resized(sizes, is_known, settings)).run(images).values()
    for image, (size, wanted), result in zip(images.values(), sizes, found, strict=True):
        expected = tf.raw_ops.ResizeNearestNeighbor(images=image, size=[wanted, 1], **settings)
        np.testing.assert_array_equal(result, expected, f"{size} to {wanted}")


def test_the_usual_factors_stay_a_resize_which_the_dpu_can_run():
    sizes = [(13, 26), (7, 21), (5, 20), (20, 30), (64, 32), (19, 38)]
    assert {node.op_type for node in resized(sizes, True, {}).graph} == {"Resize", "Transpose"}
