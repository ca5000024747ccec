"""A Hadamard rotation spreads one large channel over a block of channels, so that int8's range fits them all."""

from functools import cache

import numpy as np
import onnx_ir as ir

from vaikit.ir.nodes import known_shape
from vaikit.transforms.transformers.editing import Editor

# The CPU rotates this many channels together in about the time of one more pass over the tensor.
RUN_TIME_BLOCK = 16


@cache
def hadamard(size: int) -> np.ndarray:
    """Returns an orthogonal matrix whose entries all have one magnitude. `size` is a power of two."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    # With Sylvester's own signs, channels that are all positive, as after a GELU, would pile up in the first.
    signs = np.where(np.random.default_rng(size).random((size, 1)) < 0.5, -1, 1)
    return (matrix * signs / np.sqrt(size)).astype(np.float32)


def rotated(array: np.ndarray, matrix: np.ndarray, axis: int = -1) -> np.ndarray:
    """Multiplies each block of channels along the axis by the matrix."""
    last = np.moveaxis(array, axis, -1)
    return np.moveaxis((last.reshape(-1, len(matrix)) @ matrix).reshape(last.shape), -1, axis)


def rotate(editor: Editor, x: ir.Value, matrix: np.ndarray) -> ir.Value:
    """Adds the nodes that do at run time what `rotated` does."""
    blocks = editor.reshape(x, [-1, len(matrix)])
    return editor.reshape(editor.op("MatMul", blocks, matrix), known_shape(x))
