"""The readers turn a model, in any format, into standard ONNX with its interface and its layer names."""

import os
from pathlib import Path
from typing import Any

import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.formats import Format, detect_format
from vaikit.frontends.options import ReadOptions
from vaikit.frontends.pytorch import is_module, read_pytorch
from vaikit.records import Note

__all__ = ["Format", "ReadOptions", "detect_format", "read_model"]


def read_model(source: Any, options: ReadOptions | None = None) -> tuple[ir.Model, list[Note]]:
    """`source` is a path or a live Keras or PyTorch model. Each reader is imported only when it is needed."""
    options = options or ReadOptions()
    if isinstance(source, str | os.PathLike):
        source = Path(source)
        found = detect_format(source)
    elif hasattr(source, "get_config") and hasattr(source, "weights"):
        found = Format.KERAS
    elif is_module(source):
        found = Format.PYTORCH
    else:
        raise ModelError(
            f"Cannot read a {type(source).__name__} as a model. Give a Keras model or an nn.Module, or save this one "
            "as ONNX or a SavedModel and give its path."
        )

    if found is Format.KERAS:
        from vaikit.frontends.keras import read_keras

        return read_keras(source, options)
    if found is Format.ONNX:
        from vaikit.frontends.onnx import read_onnx

        return read_onnx(source, options)
    if found is Format.PYTORCH:
        return read_pytorch(source, options)
    if found is Format.XMODEL:
        raise ModelError(f"{source} is an xmodel, which holds no float model. Give the model that it was made from.")
    from vaikit.frontends.tensorflow import read_tensorflow

    return read_tensorflow(source, options)
