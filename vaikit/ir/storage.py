"""vaikit's own model file is ONNX that keeps the DPU operators, positions, placement and interface."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from vaikit.errors import ModelError
from vaikit.ir.interface import Port, interface_of
from vaikit.ir.names import make_names_unique
from vaikit.ir.nodes import DEVICE_KEY, DOMAIN, IR_VERSION, constant_of, position_of, subgraph_of
from vaikit.ir.verifier import verify_graph

FORMAT_VERSION = 1
_FORMAT_KEY = "vaikit.format"
_IR_VERSION_WITH_NODE_METADATA = 10


def save_model(model: ir.Model, path: str | os.PathLike[str]) -> None:
    """The same model always gives the same bytes."""
    make_names_unique(model.graph)
    proto = ir.serde.serialize_model(model)
    proto.ir_version = _IR_VERSION_WITH_NODE_METADATA
    if DOMAIN not in model.opset_imports:
        proto.opset_import.add(domain=DOMAIN, version=1)
    proto.metadata_props.add(key=_FORMAT_KEY, value=str(FORMAT_VERSION))
    Path(path).write_bytes(proto.SerializeToString(deterministic=True))


def load_model(path: str | os.PathLike[str]) -> ir.Model:
    """Python nodes come back as they were stored: whoever runs them must have reason to trust the file."""
    try:
        proto = onnx.ModelProto.FromString(Path(path).read_bytes())
    except (OSError, DecodeError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Make it again from the original model.") from error
    return model_from_proto(proto, path)


def is_stored_model(proto: onnx.ModelProto) -> bool:
    return any(entry.key == _FORMAT_KEY for entry in proto.metadata_props)


def model_from_proto(proto: onnx.ModelProto, path: str | os.PathLike[str]) -> ir.Model:
    version = {entry.key: entry.value for entry in proto.metadata_props}.get(_FORMAT_KEY)
    if version is None:
        raise ModelError(f"{path} is not a model that vaikit wrote. Make it again from the original model.")
    if version != str(FORMAT_VERSION):
        raise ModelError(
            f"{path} has format version {version!r}, and this vaikit reads version {FORMAT_VERSION}. "
            "Update vaikit, or make the file again from the original model."
        )
    try:
        model = ir.serde.deserialize_model(proto)
        _check(model)
    except Exception as error:  # A damaged file can fail anywhere in onnx-ir, or in an operator's shape rule.
        raise ModelError(f"{path} is damaged ({error}). Make it again from the original model.") from error
    del model.metadata_props[_FORMAT_KEY]
    model.ir_version = IR_VERSION
    for node in model.graph:  # The first files of this format state the device only in the subgraph's name.
        if (name := subgraph_of(node)) is not None:
            node.metadata_props.setdefault(DEVICE_KEY, "DPU" if name.split("_")[0] == "dpu" else "CPU")
    return model


def _check(model: ir.Model) -> None:
    interface = interface_of(model)
    _check_ports(interface.inputs, [state.input for state in interface.states], model.graph.inputs)
    _check_ports(interface.outputs, [state.output for state in interface.states], model.graph.outputs)
    verify_graph(model.graph)
    for graph in model.graphs():
        for value in graph.initializers.values():
            _check_inline(value.const_value)
            constant_of(value)
            position_of(value)
    for node in model.graph.all_nodes():
        for attribute in node.attributes.values():
            _check_inline(attribute.value)
        for value in filter(None, (*node.inputs, *node.outputs)):
            position_of(value)


def _check_ports(ports: Sequence[Port], states: Sequence[str], values: Sequence[ir.Value]) -> None:
    if {*(port.name for port in ports), *states} != {value.name for value in values}:
        raise ValueError("its interface does not match its graph")
    for port in ports:
        if any((size or 0) < 0 for size in port.shape or ()) or np.dtype(port.dtype).kind not in "biufcOSU":
            raise ValueError(f"the description of {port.name!r} makes no sense")


def _check_inline(content: object) -> None:
    if isinstance(content, ir.ExternalTensor):
        raise ValueError("it refers to another file")
