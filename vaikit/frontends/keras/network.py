"""These classes hold a Keras model as plain data, whichever Keras and whichever kind of file it came from."""

import enum
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Weight:
    name: str
    """The name is as stored: "conv/kernel:0" in an .h5 file, "cell/vars/0" in a .keras file."""
    read: Callable[[], np.ndarray]

    @property
    def role(self) -> str:
        """The role is a word such as "kernel", where the file records it."""
        return self.name.rpartition("/")[2].partition(":")[0]


class Dialect(enum.Enum):
    """A model's steps come in four forms. The value is what vaikit writes before the step's class or function."""

    LAYER = ""
    TF_FUNCTION = "tf."  # TFOpLambda, in Keras 2.
    TF_NODE = "raw."  # TensorFlowOpLayer, in TensorFlow 2.0 to 2.3.
    KERAS_OP = "ops."  # keras.ops, in Keras 3.


@dataclass(eq=False)
class KerasLayer:
    name: str
    kind: str
    """This is the class name, or for an operation a name such as "tf.math.add", "raw.AddV2" or "ops.Add"."""
    config: dict[str, Any]
    generation: int
    """This is the major version of the Keras that wrote it."""
    stored: dict[str, Any] = field(default_factory=dict)
    """This is its whole entry in the file."""
    dialect: Dialect = Dialect.LAYER
    custom: bool = False
    """The class is known not to be Keras's own, whatever its name."""
    before_3_4: bool = False
    """Keras 3.0 to 3.3 wrote it."""
    weights: list[Weight] = field(default_factory=list)
    inner: "KerasLayer | None" = None
    """This is what a wrapper wraps."""
    network: "LayerGraph | None" = None
    live: Any = None
    """This is the Keras object, once there is one."""
    label: str = ""
    """This is what the user calls it: its name, after those of the models around it if another layer has that name
    too.
    """

    @property
    def symbol(self) -> str:
        """Returns the name of the class, function or operator, as its own library has it."""
        return self.kind[len(self.dialect.value) :]

    def walk(self) -> Iterator["KerasLayer"]:
        yield self
        for part in self.parts():
            yield from part.walk()

    def parts(self) -> list["KerasLayer"]:
        if self.network is not None:
            return self.network.layers
        return [] if self.inner is None else [self.inner]


@dataclass(frozen=True)
class TensorRef:
    """A reference names one output of one call of a layer."""

    layer: str
    call: int = 0
    output: int = 0


@dataclass(frozen=True)
class Invocation:
    """An invocation is one call of a layer. Its arguments are nests of TensorRefs and constants."""

    layer: KerasLayer
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class LayerGraph:
    layers: list[KerasLayer]
    steps: dict[tuple[str, int], Invocation]
    inputs: Any
    outputs: Any


def leaves(nest: Any, kind: type = object) -> list[Any]:
    """Returns the leaves of this `kind` in Keras's order, which sorts the keys of a dict."""
    if isinstance(nest, dict):
        return leaves([nest[key] for key in sorted(nest)], kind)
    if isinstance(nest, list | tuple):
        return [leaf for part in nest for leaf in leaves(part, kind)]
    if isinstance(nest, slice):
        return leaves([nest.start, nest.stop, nest.step], kind)
    return [nest] if isinstance(nest, kind) else []


def map_leaves(function: Callable[[Any], Any], nest: Any, kind: type = object) -> Any:
    """Returns a copy of the nest, in which the function has replaced each leaf of this `kind`."""
    if isinstance(nest, dict):
        return {key: map_leaves(function, nest[key], kind) for key in sorted(nest)}
    if isinstance(nest, list | tuple):
        return [map_leaves(function, part, kind) for part in nest]
    if isinstance(nest, slice):
        return slice(*map_leaves(function, [nest.start, nest.stop, nest.step], kind))
    return function(nest) if isinstance(nest, kind) else nest


def lone_or_list(items: list[Any]) -> Any:
    """Keras passes one tensor bare, and several in a list."""
    return items[0] if len(items) == 1 else items


def subscript_items(stored: Any) -> list[Any]:
    """Returns what stands between the brackets of a subscript. Keras 2 keeps a slice as a dict."""
    items = stored if isinstance(stored, list) else [stored]
    return [slice(*map(item.get, ("start", "stop", "step"))) if isinstance(item, dict) else item for item in items]


def refs(nest: Any) -> list[TensorRef]:
    return leaves(nest, TensorRef)


def numbered_name(class_name: str, uses: Counter[str]) -> str:
    """Returns a layer's folder in a .keras file: its class in snake case, numbered from the second use."""
    name = re.sub("([a-z])([A-Z])", r"\1_\2", re.sub("(.)([A-Z][a-z]+)", r"\1_\2", class_name)).lower()
    uses[name] += 1
    return name if uses[name] == 1 else f"{name}_{uses[name] - 1}"


def label_layers(model: KerasLayer) -> None:
    """Gives every layer inside the model a label that no other has. A wrapped layer goes by its wrapper's."""
    paths: dict[KerasLayer, str] = {}

    def visit(layer: KerasLayer, prefix: str) -> None:
        for part in layer.parts():
            if layer.network is None:
                visit(part, prefix)
            else:
                paths.setdefault(part, prefix + part.name)
                visit(part, f"{prefix}{part.name}/")

    visit(model, "")
    uses = Counter(layer.name for layer in paths)
    model.label = model.name
    for layer in model.walk():
        if layer in paths:
            layer.label = layer.name if uses[layer.name] == 1 else paths[layer]
        if layer.inner is not None:
            layer.inner.label = layer.label
