"""Compiles and inspects the small models of these tests."""

import onnx
import onnx_ir as ir

from tests.lower.building import B4096
from vaikit.compiler.jobs import inspect_model
from vaikit.compiler.options import Options
from vaikit.records import with_inner_subgraphs


def saved(folder, model):
    onnx.save(model if isinstance(model, onnx.ModelProto) else ir.to_proto(model), folder / "net.onnx")
    return folder / "net.onnx"


def inspected(path, target=B4096, **options):
    return inspect_model(path, target, Options(**options))


def nodes_on(report, device):
    return [node for part in with_inner_subgraphs(report.subgraphs) if part.device == device for node in part.nodes]


def causes(report):
    return {layer: node.reasons[0].cause for node in nodes_on(report, "CPU") for layer in node.layers}
