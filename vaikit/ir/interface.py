"""An interface says what a model takes and gives, as its user knows it. It is kept in the model's metadata."""

import dataclasses
import json
from dataclasses import dataclass

import msgspec
import onnx_ir as ir

_KEY = "vaikit.interface"


@dataclass(frozen=True)
class Port:
    """A port is an input or an output. The graph's value has the same name.

    A complex port is float32 in the graph, with a last axis of 2 for the real and imaginary parts.
    """

    name: str
    dtype: str
    """This is NumPy's name for the type in the user's model."""
    shape: tuple[int | None, ...] | None
    """This is the compiled shape, with None for a dimension, or a rank, that stays unknown."""
    batched: bool = False
    """Axis 0 counts samples."""


@dataclass(frozen=True)
class State:
    """A state is a graph input that starts as zeros and, in later calls, takes the last value of a graph output."""

    input: str
    output: str


@dataclass(frozen=True)
class Interface:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: tuple[State, ...] = ()
    independent_samples: bool = True
    """A batch of another size may be run in pieces, joined along axis 0 of the batched ports."""


def set_interface(model: ir.Model, interface: Interface) -> None:
    model.metadata_props[_KEY] = json.dumps(dataclasses.asdict(interface))


def interface_of(model: ir.Model) -> Interface:
    return msgspec.json.decode(model.metadata_props[_KEY], type=Interface)
