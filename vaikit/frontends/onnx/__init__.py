"""Reads ONNX files of any common opset.

The file is checked and loaded (`loading`), its inputs get their shapes (`inputs`), and it is copied node by node into
opset 17 (`importer`). An analysis of that graph then tells whether axis 0 counts independent samples.
"""

from pathlib import Path

import onnx_ir as ir

from vaikit.frontends.explanations import explained, root_cause_of
from vaikit.frontends.onnx.loading import MALFORMED, load_proto, source_model
from vaikit.frontends.onnx.reader import OnnxReader
from vaikit.frontends.onnx.stored import read_stored
from vaikit.frontends.options import ReadOptions
from vaikit.ir.storage import is_stored_model
from vaikit.records import Note

__all__ = ["read_onnx"]


def read_onnx(path: Path, options: ReadOptions) -> tuple[ir.Model, list[Note]]:
    """A file that vaikit stored comes back at the stage that it had reached."""
    proto = load_proto(path)
    if is_stored_model(proto):
        return read_stored(proto, path, options)
    with explained(f"{path} is damaged", "Export the model again.", MALFORMED, root_cause_of):
        return OnnxReader(source_model(proto), path, options).read()
