"""These functions read and write what vaikit stores on nodes and values: layers, positions and placement.

All of it survives saving the model.
"""

import json
from collections.abc import Iterable, Sequence
from typing import TypeGuard

import numpy as np
import onnx_ir as ir

from vaikit.ir.dpu_graph import reals_of_constant
from vaikit.ir.nodes import constant_of
from vaikit.records import Device

_LAYERS = "vaikit.layers"
_EXTRA_BITS = "vaikit.extra_bits"
_POSITION = "vaikit.position"
_SUBGRAPH = "vaikit.subgraph"
DEVICE_KEY = "vaikit.device"


def layers_of(node: ir.Node) -> tuple[str, ...]:
    """Returns the user's layers that this node came from; by default, the node's own name."""
    if _LAYERS in node.metadata_props:
        return tuple(json.loads(node.metadata_props[_LAYERS]))
    return (node.name,) if node.name else ()


def joined_layers(nodes: Iterable[ir.Node]) -> tuple[str, ...]:
    """Returns the layers of all these nodes, each once."""
    return tuple(dict.fromkeys(layer for node in nodes for layer in layers_of(node)))


def set_layers(node: ir.Node, layers: Iterable[str]) -> None:
    node.metadata_props[_LAYERS] = json.dumps(list(dict.fromkeys(layers)))


def position_of(value: ir.Value) -> int | None:
    """A quantized value stands for its integers times 2**-position."""
    position = value.metadata_props.get(_POSITION)
    return None if position is None else int(position)


def placed_position(value: ir.Value) -> int:
    """Returns the position of a value that must have one."""
    position = position_of(value)
    if position is None:
        raise ValueError(f"{value.name} has no position: the model is not quantized")
    return position


def set_position(value: ir.Value, position: int) -> None:
    value.metadata_props[_POSITION] = str(int(position))


def extra_bits_of(value: ir.Value) -> tuple[int, ...]:
    """Returns by how much each output channel of a constant has a higher position, or () if none has."""
    return tuple(json.loads(value.metadata_props.get(_EXTRA_BITS, "[]")))


def set_extra_bits(value: ir.Value, bits: Sequence[int]) -> None:
    if any(bits):
        value.metadata_props[_EXTRA_BITS] = json.dumps([int(each) for each in bits], separators=(",", ":"))


def real_constant(value: ir.Value) -> np.ndarray:
    """Returns a constant, with any quantization undone."""
    array, position = constant_of(value), position_of(value)
    assert array is not None
    if position is None or array.dtype != np.int8:
        return array
    return reals_of_constant(array, position, extra_bits_of(value))


def subgraph_of(node: ir.Node) -> str | None:
    return node.metadata_props.get(_SUBGRAPH)


def set_subgraph(node: ir.Node, name: str, device: Device | None = None) -> None:
    """Without a device, the node stays on the one that it is on."""
    node.metadata_props[_SUBGRAPH] = name
    node.metadata_props[DEVICE_KEY] = device or node.metadata_props.get(DEVICE_KEY, "CPU")


def is_on_dpu(node: ir.Node | None) -> TypeGuard[ir.Node]:
    return node is not None and node.metadata_props.get(DEVICE_KEY) == "DPU"


def is_read_off_dpu(value: ir.Value) -> bool:
    """Tells whether the CPU reads the value, or it is an output."""
    return value.is_graph_output() or not all(map(is_on_dpu, value.consumers()))
