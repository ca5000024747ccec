"""A plan is a model as one flat list of calls, which is easier to change than a Keras model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from vaikit.errors import ModelError
from vaikit.frontends import ReadOptions
from vaikit.frontends.keras.live import describe_model
from vaikit.frontends.keras.network import KerasLayer, LayerGraph, TensorRef, label_layers, leaves, map_leaves, refs
from vaikit.qat.units import Unit, units_of


@dataclass(eq=False)
class UnitCall:
    unit: Unit
    args: list[Any]
    kwargs: dict[str, Any]

    @property
    def sources(self) -> list["CallResult"]:
        return leaves([self.args, self.kwargs], CallResult)


@dataclass(frozen=True)
class CallResult:
    node: UnitCall
    index: int = 0
    """This picks one of the node's outputs. While the plan is made, -1 stands for all of them."""


@dataclass
class Plan:
    name: str
    nodes: list[UnitCall]
    """They are in an order that runs."""
    inputs: Any
    outputs: Any

    def as_inputs(self, items: list[Any]) -> Any:
        """Nests one item for each input as the model takes them."""
        by_input = dict(zip(leaves(self.inputs), items, strict=True))
        return map_leaves(by_input.get, self.inputs)

    def only_readers(self) -> dict[UnitCall, UnitCall]:
        """Returns the reader of each node that is read once and is no output."""
        uses = Counter(tensor.node for tensor in leaves([self.outputs, [node.sources for node in self.nodes]]))
        return {source.node: node for node in self.nodes for source in node.sources if uses[source.node] == 1}


def plan_of(model: Any) -> Plan:
    if not hasattr(model, "layers"):
        raise ModelError(f"Training needs a Keras model, not a {type(model).__name__}. Load it with Keras first.")
    described = describe_model(model, ReadOptions())
    assert described.network is not None
    label_layers(described)
    _check_has_no_rounding(described)
    flattener = _Flattener()
    layers = {layer.name: layer for layer in described.network.layers}
    inputs = map_leaves(lambda ref: flattener.call(layers[ref.layer], [], {}), described.network.inputs)
    outputs = flattener.run(described.network, leaves(inputs))
    if flattener.problems:
        lines = ["Training needs Keras 2, and these layers have no exact form there:", *flattener.problems.values()]
        raise ModelError("\n  ".join(lines) + "\nBuild the model with tf_keras, and copy its weights with set_weights.")
    # Losses and deployments know an output by the top-level layer that gives it.
    names = [ref.layer for ref in refs(described.network.outputs)]
    for name, output in zip(names, leaves(outputs), strict=False):
        if names.count(name) == 1 and len(names) == len(leaves(outputs)):
            output.node.unit.name = name
    return Plan(described.name, flattener.nodes, inputs, outputs)


def _check_has_no_rounding(model: KerasLayer) -> None:
    for layer in model.walk():
        if layer.kind.startswith(("Quantize", "PruneLowMagnitude", "ClusterWeights")):
            raise ModelError(
                f"Layer {layer.label!r} is a {layer.kind}. Give the float model, after strip_pruning or "
                "strip_clustering if it needs them."
            )


class _Flattener:
    def __init__(self) -> None:
        self.nodes: list[UnitCall] = []
        self.problems: dict[KerasLayer, str] = {}
        self._units: dict[KerasLayer, list[Unit]] = {}

    def run(self, network: LayerGraph, inputs: list[CallResult]) -> Any:
        results = {(ref.layer, ref.call): tensor for ref, tensor in zip(refs(network.inputs), inputs, strict=True)}

        def resolve(ref: TensorRef) -> CallResult:
            result = results[ref.layer, ref.call]
            is_layers = isinstance(result, CallResult) and result.index == -1
            return CallResult(result.node, ref.output) if is_layers else leaves(result)[ref.output]

        for key, step in network.steps.items():
            args, kwargs = map_leaves(resolve, [step.args, step.kwargs], TensorRef)
            results[key] = self.call(step.layer, args, kwargs, index=-1)
        return map_leaves(resolve, network.outputs, TensorRef)

    def call(self, layer: KerasLayer, args: list[Any], kwargs: dict[str, Any], index: int = 0) -> Any:
        if layer.network is not None:
            return self.run(layer.network, leaves(args[0]))
        if layer not in self._units:
            try:
                self._units[layer] = units_of(layer)
            except ModelError as error:
                self.problems[layer] = f"{layer.label!r} ({layer.kind}): {error}."
                self._units[layer] = [Unit(layer.name, layer.kind, {})]
        kwargs = {name: item for name, item in kwargs.items() if name not in ("training", "mask")}
        for unit in self._units[layer]:
            unit.calls += 1
            self.nodes.append(UnitCall(unit, args, kwargs))
            args, kwargs = [CallResult(self.nodes[-1])], {}
        return CallResult(self.nodes[-1], index)
