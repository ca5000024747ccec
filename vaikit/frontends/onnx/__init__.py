"""Reads ONNX files of any common opset.

The file is checked and loaded (`loading`), its inputs get their shapes (`inputs`), and it is copied node by node into
opset 17 (`importer`). An analysis of that graph then tells whether axis 0 counts independent samples.
"""

from pathlib import Path

import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.onnx.loading import MALFORMED, load_proto, source_model
from vaikit.frontends.onnx.reader import OnnxReader
from vaikit.frontends.onnx.stored import read_stored
from vaikit.frontends.options import ReadOptions
from vaikit.ir.storage import is_stored_model
from vaikit.records import Note

__all__ = ["read_onnx"]


def read_onnx(path: Path, options: ReadOptions | None = None) -> tuple[ir.Model, list[Note]]:
    """A file that vaikit stored comes back at the stage that it had reached."""
    path, options = Path(path), options or ReadOptions()
    proto = load_proto(path)
    if is_stored_model(proto):
        return read_stored(proto, path, options), []
    try:
        return OnnxReader(source_model(proto), path, options).read()
    except MALFORMED as error:
        cause = error.__cause__ or error
        raise ModelError(f"{path} is damaged ({type(cause).__name__}: {cause}). Export the model again.") from error
