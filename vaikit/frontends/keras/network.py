"""A Keras model as plain data, whichever Keras and whichever kind of file it came from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Weight:
    name: str
    """As stored: "conv/kernel:0" in an .h5 file, "cell/vars/0" in a .keras file."""
    read: Callable[[], np.ndarray]

    @property
    def role(self) -> str:
        """Such as "kernel", where the file records it."""
        return self.name.rpartition("/")[2].partition(":")[0]


@dataclass(eq=False)
class Layer:
    name: str
    kind: str
    """The class name. Operations are "tf.math.add" (TFOpLambda), "raw.AddV2" (TensorFlowOpLayer) or "ops.Add"."""
    config: dict[str, Any]
    generation: int
    """The major version of the Keras that wrote it."""
    stored: dict[str, Any] = field(default_factory=dict)
    """Its whole entry in the file."""
    custom: bool = False
    """The class is known not to be Keras's own, whatever its name."""
    before_3_4: bool = False
    """Keras 3.0 to 3.3 wrote it."""
    weights: list[Weight] = field(default_factory=list)
    inner: "Layer | None" = None
    """What a wrapper wraps."""
    network: "Network | None" = None
    live: Any = None
    """The Keras object, once there is one."""
    label: str = ""
    """What the user calls it: its name, after those of the models around it if another layer has that name too."""

    def walk(self) -> Iterator["Layer"]:
        yield self
        for part in self.parts():
            yield from part.walk()

    def parts(self) -> list["Layer"]:
        if self.network is not None:
            return self.network.layers
        return [] if self.inner is None else [self.inner]


@dataclass(frozen=True)
class Ref:
    """One output of one call of a layer."""

    layer: str
    call: int = 0
    output: int = 0


@dataclass(frozen=True)
class Step:
    """One call of a layer. Arguments are nests of Refs and constants."""

    layer: Layer
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass
class Network:
    layers: list[Layer]
    steps: dict[tuple[str, int], Step]
    inputs: Any
    outputs: Any


def leaves(nest: Any) -> list[Any]:
    """In Keras's order, which sorts the keys of a dict."""
    if isinstance(nest, dict):
        return [leaf for key in sorted(nest) for leaf in leaves(nest[key])]
    if isinstance(nest, list | tuple):
        return [leaf for part in nest for leaf in leaves(part)]
    if isinstance(nest, slice):
        return [nest.start, nest.stop, nest.step]
    return [nest]


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: map_leaves(function, nest[key]) for key in sorted(nest)}
    if isinstance(nest, list | tuple):
        return [map_leaves(function, part) for part in nest]
    if isinstance(nest, slice):
        return slice(*map(function, leaves(nest)))
    return function(nest)


def refs(nest: Any) -> list[Ref]:
    return [leaf for leaf in leaves(nest) if isinstance(leaf, Ref)]


def label_layers(model: Layer) -> None:
    """Gives every layer inside the model a label that no other has. A wrapped layer goes by its wrapper's."""
    paths: dict[Layer, str] = {}

    def visit(layer: Layer, prefix: str) -> None:
        for part in layer.parts():
            if layer.network is None:
                visit(part, prefix)
            else:
                paths.setdefault(part, prefix + part.name)
                visit(part, f"{prefix}{part.name}/")

    visit(model, "")
    uses: dict[str, int] = {}
    for layer in paths:
        uses[layer.name] = uses.get(layer.name, 0) + 1
    model.label = model.name
    for layer in model.walk():
        if layer in paths:
            layer.label = layer.name if uses[layer.name] == 1 else paths[layer]
        if layer.inner is not None:
            layer.inner.label = layer.label
