"""Reads what `vaikit quantize` wrote, with the same care for stored code as any other file gets."""

from pathlib import Path

import onnx
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.bindings import BUILT_IN, read_binding
from vaikit.frontends.options import ReadOptions, resolve_shapes
from vaikit.ir.interface import interface_of
from vaikit.ir.metadata import layers_of
from vaikit.ir.names import suggestion
from vaikit.ir.nodes import is_python
from vaikit.ir.storage import model_from_proto
from vaikit.records import Note


def read_stored(proto: onnx.ModelProto, path: Path, options: ReadOptions) -> tuple[ir.Model, list[Note]]:
    model = model_from_proto(proto, path)
    shapes = {port.name: port.shape for port in interface_of(model).inputs}
    resolved = resolve_shapes(shapes, options)
    if options.inputs or options.outputs or (options.shapes and resolved != shapes):
        raise ModelError(
            f"{path} is already quantized, so its inputs, outputs and shapes are fixed. "
            "Give --inputs, --outputs and --shape with the original model."
        )
    nodes = [node for node in model.graph.all_nodes() if is_python(node)]
    untrusted = [node for node in nodes if not _vouch(node, options)]
    if untrusted:
        raise ModelError(
            f"{path} holds Python code for {', '.join(repr(node.name) for node in untrusted)}. Pass --trust to let "
            "it run, or give the functions again with --bind NODE=file.py:function."
        )
    # A script may repeat the bindings that the file was made with, so one that fits nothing is no error.
    bindable = [name for node in nodes for name in _names(node)]
    return model, [
        Note(f"--bind {name} was not used: {path} has no function of that name.{suggestion(name, bindable)}", "warning")
        for name in options.bindings
        if name not in bindable
    ]


def _names(node: ir.Node) -> tuple[str, ...]:
    return str(node.name), *layers_of(node)


def _vouch(node: ir.Node, options: ReadOptions) -> bool:
    """Binds the node again where the user says so. Tells whether its code may run."""
    for name in _names(node):
        if name in options.bindings:
            for key, text in zip(("function", "source"), read_binding(options.bindings[name]), strict=True):
                node.attributes[key] = ir.AttrString(key, text)
            return True
    stored = (node.attributes.get_string("function"), node.attributes.get_string("source"))
    return options.trust or any(stored == read_binding(spec) for spec in BUILT_IN)
