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
from vaikit.ir.memory import LARGE_BYTES
from vaikit.ir.metadata import DEVICE_KEY, position_of, subgraph_of
from vaikit.ir.names import make_names_unique
from vaikit.ir.nodes import DOMAIN, IR_VERSION, all_values, constant_of
from vaikit.ir.verifier import verify_graph

FORMAT_VERSION = 1
_FORMAT_KEY = "vaikit.format"
_IR_VERSION_WITH_NODE_METADATA = 10


def save_model(model: ir.Model, path: str | os.PathLike[str]) -> None:
    """The same model always gives the same bytes."""
    make_names_unique(model.graph)
    # Protobuf would make three copies of a large weight. It merges repeated messages, so such bytes are appended.
    large = {
        value: tensor
        for value in model.graph.initializers.values()
        if isinstance(tensor := value.const_value, ir.Tensor) and tensor.nbytes > LARGE_BYTES
    }
    try:
        for value, tensor in large.items():
            value.const_value = ir.Tensor(np.empty(0, tensor.dtype.numpy()), name=value.name)
        proto = ir.serde.serialize_model(model)
    finally:
        for value, tensor in large.items():
            value.const_value = tensor
    for stand_in in [each for each in proto.graph.initializer if model.graph.initializers[each.name] in large]:
        proto.graph.initializer.remove(stand_in)
    proto.ir_version = _IR_VERSION_WITH_NODE_METADATA
    if DOMAIN not in model.opset_imports:
        proto.opset_import.add(domain=DOMAIN, version=1)
    proto.metadata_props.add(key=_FORMAT_KEY, value=str(FORMAT_VERSION))
    with Path(path).open("wb") as file:
        file.write(proto.SerializeToString(deterministic=True))
        for value, tensor in large.items():
            head = onnx.TensorProto(name=value.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
            raw_data = _field_head(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, tensor.nbytes)
            start = head.SerializeToString(deterministic=True) + raw_data
            for number in (onnx.GraphProto.INITIALIZER_FIELD_NUMBER, onnx.ModelProto.GRAPH_FIELD_NUMBER):
                start = _field_head(number, len(start) + tensor.nbytes) + start
            file.write(start)
            file.write(np.ascontiguousarray(tensor.numpy()).data)


def _field_head(number: int, size: int) -> bytes:
    """Returns the tag and the length, seven bits to a byte, with which protobuf starts a field of `size` bytes."""
    shifts = range(0, size.bit_length(), 7)
    return bytes([number << 3 | 2, *(size >> shift & 127 | 128 * (shift != shifts[-1]) for shift in shifts)])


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
    for value in all_values(model.graph):
        _check_inline(value.const_value)
        constant_of(value)
        position_of(value)
    for node in model.graph.all_nodes():
        for attribute in node.attributes.values():
            _check_inline(attribute.value)


def _check_ports(ports: Sequence[Port], states: Sequence[str], values: Sequence[ir.Value]) -> None:
    if {*(port.name for port in ports), *states} != {value.name for value in values}:
        raise ValueError("its interface does not match its graph")
    for port in ports:
        if any((size or 0) < 0 for size in port.shape or ()) or np.dtype(port.dtype).kind not in "biufcOSU":
            raise ValueError(f"the description of {port.name!r} makes no sense")


def _check_inline(content: object) -> None:
    if isinstance(content, ir.ExternalTensor):
        raise ValueError("it refers to another file")
