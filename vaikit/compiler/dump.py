"""--dump writes the model after each stage, as standard ONNX that Netron opens and onnxruntime runs."""

from pathlib import Path

import onnx
import onnx_ir as ir

from vaikit.ir.export import to_standard_onnx
from vaikit.ir.subgraphs import cpu_model, subgraphs
from vaikit.runtime.files import staged_file


def dump_model(folder: Path | None, name: str, model: ir.Model) -> None:
    if folder is not None:
        _write(folder, name, to_standard_onnx(model))


def dump_subgraphs(folder: Path | None, name: str, model: ir.Model) -> None:
    if folder is not None:
        for subgraph in subgraphs(model):
            _write(folder, f"{name}_{subgraph.name}", cpu_model(subgraph))


def _write(folder: Path, name: str, proto: onnx.ModelProto) -> None:
    with staged_file(folder / f"{name}.onnx") as path:
        path.write_bytes(proto.SerializeToString(deterministic=True))
