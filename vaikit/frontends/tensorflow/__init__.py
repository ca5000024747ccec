"""Reads SavedModels and frozen GraphDefs. TensorFlow is imported only when one of these functions is called.

A file becomes a pruned GraphDef (`source`), then a tree of loops and conditionals (`program`). The `interpreter` walks
that tree and builds real-valued operators with the best known shapes, `onnx_writer` turns those into ONNX, and `check`
compares the result with TensorFlow's own.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from vaikit.frontends.options import Dims, ReadOptions
from vaikit.frontends.tensorflow.loading import quiet_tensorflow
from vaikit.records import Note

__all__ = ["quiet_tensorflow", "read_tensorflow", "trace"]


def read_tensorflow(path: Path, options: ReadOptions) -> tuple[ir.Model, list[Note]]:
    """`path` is a GraphDef, a SavedModel's folder, or its saved_model.pb."""
    with quiet_tensorflow(f"Reading {path}"):
        from vaikit.frontends.tensorflow.reader import read_file

        return read_file(path, options)


def trace(
    function: Callable[..., Any], input_specs: Sequence[tuple[Dims, Any]], name: str, for_proof: bool = False
) -> ir.Model:
    """Returns a function of TensorFlow tensors, one for each (shape, dtype), as checked ONNX of the layer `name`.

    The outputs are the function's, flattened. Unknown dimensions stay unknown. A model `for_proof` is unchecked, and
    serves only to show whether the samples of an unknown batch mix.
    """
    with quiet_tensorflow(f"Converting {name!r}"):
        from vaikit.frontends.tensorflow.reader import read_function

        return read_function(function, input_specs, name, for_proof)
