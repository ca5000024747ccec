"""Reads live `nn.Module`s and .pt2 files. PyTorch is imported only when `read_pytorch` is called.

A module gets its inputs from a batch of data or from the given shapes (`examples`). PyTorch's own exporter writes ONNX,
which the ONNX reader imports, and the result is compared with PyTorch's outputs (`reader`).
"""

import contextlib
import io
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.extras import import_extra, silenced
from vaikit.frontends.options import ReadOptions
from vaikit.records import Note

__all__ = ["is_module", "read_pytorch", "with_example"]


def is_module(source: Any) -> bool:
    """Tells whether this is an `nn.Module` or an `ExportedProgram`. Whoever has one has imported PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)


def with_example(data: Any) -> tuple[Any, Any]:
    """Returns the data, still whole, and data that starts alike and may be read. They differ for a generator."""
    if not isinstance(data, Iterator):
        return data, data
    first = list(itertools.islice(data, 1))
    return itertools.chain(first, data), first


def read_pytorch(source: Any, options: ReadOptions) -> tuple[ir.Model, list[Note]]:
    """`source` is an `nn.Module`, an `ExportedProgram`, or the Path of a .pt2 file."""
    is_file = isinstance(source, Path)
    if is_file and not options.trust:
        raise ModelError(
            f"{source} is a PyTorch archive, and loading one unpickles parts of it, which can run any code. "
            "If you trust the file, pass --trust."
        )
    # The exporter prints whole graphs when it fails.
    with silenced(), contextlib.redirect_stderr(io.StringIO()):
        for package in ("torch", "onnxscript"):
            import_extra(package, "torch", "Reading a PyTorch model")
        from vaikit.frontends.pytorch import reader

        return reader.read_file(source, options) if is_file else reader.read_live(source, options)
