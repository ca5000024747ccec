"""Builds a Keras 2 model from a plan: in float, or with a rounding wherever the DPU has one."""

from typing import Any

import numpy as np

from vaikit.frontends.keras.network import leaves, map_leaves
from vaikit.ir import ops
from vaikit.ir.names import UniqueNames
from vaikit.qat import rounding
from vaikit.qat.libraries import keras
from vaikit.qat.plan import CallResult, Plan, UnitCall
from vaikit.qat.units import AFFINE, CONVOLUTIONS, Unit

_AVERAGES = ("AveragePooling1D", "AveragePooling2D", "GlobalAveragePooling1D", "GlobalAveragePooling2D")
_MERGES = ("Add", "Multiply", "Concatenate")


def float_model(plan: Plan) -> tuple[Any, dict[str, Unit]]:
    """Returns the model, and the units by the names of its layers."""
    assembly = _Assembly(plan)
    return assembly.model(), {name: unit for unit, name in assembly.name_of.items()}


def rounding_model(plan: Plan, batch: list[np.ndarray]) -> Any:
    model = _RoundingAssembly(plan).model()
    with rounding.calibrating():
        for _ in range(2):  # A bias's position depends on that of the output, which is rounded after it.
            model(plan.as_inputs(batch), training=False)
    return model


class _Assembly:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.results: dict[UnitCall, list[Any]] = {}
        self._layers: dict[Unit, Any] = {}
        self._names = UniqueNames()
        edges = [tensor.node.unit for tensor in leaves([plan.inputs, plan.outputs])]
        units = dict.fromkeys([*edges, *(node.unit for node in plan.nodes)])
        self.name_of = {unit: self._names.claim(unit.name) for unit in units}
        for node in plan.nodes:
            if node.unit.kind == "InputLayer":
                self.results[node] = [keras.Input(name=self.name_of[node.unit], **node.unit.config)]
            else:
                self.results[node] = leaves(self._call(node, *self._arguments(node)))

    def model(self) -> Any:
        return keras.Model(self.resolve(self.plan.inputs), self.resolve(self.plan.outputs), name=self.plan.name)

    def resolve(self, nest: Any) -> Any:
        return map_leaves(lambda tensor: self.results[tensor.node][tensor.index], nest, CallResult)

    def _arguments(self, node: UnitCall) -> Any:
        return self.resolve([node.args, node.kwargs])

    def _call(self, node: UnitCall, args: list[Any], kwargs: dict[str, Any]) -> Any:
        unit = node.unit
        if unit.kind == AFFINE and len(args[0].shape) == 2:  # The DPU scales channels with a depthwise convolution.
            name = self.name_of[unit]
            steps = keras.layers.Reshape((1, -1), name=self._names.claim(f"{name}_steps"))(args[0])
            flatten = keras.layers.Flatten(name=name if unit.calls == 1 else None)
            return flatten(self._apply(node, [steps], {}, self._names.claim(f"{name}_scale")))
        return self._apply(node, args, kwargs, self.name_of[unit])

    def _apply(self, node: UnitCall, args: list[Any], kwargs: dict[str, Any], name: str) -> Any:
        unit = node.unit
        if unit in self._layers:
            return self._layers[unit](*args, **kwargs)
        plain = _as_convolution(unit, args[0].shape) if unit.kind == AFFINE else unit
        layer = self._layers[unit] = self._new_layer(node, plain, name, args)
        result = layer(*args, **kwargs)
        if plain.weights:
            variables = layer.trainable_weights + layer.non_trainable_weights
            if plain.kind in CONVOLUTIONS:  # A wrapper's own weights are scalars.
                variables = [variable for variable in variables if variable.shape.rank]
            for variable, array in zip(variables, plain.weights, strict=True):
                variable.assign(array)
        return result

    def _new_layer(self, node: UnitCall, unit: Unit, name: str, args: list[Any]) -> Any:
        return unit.new_layer(name)


class _RoundingAssembly(_Assembly):
    def __init__(self, plan: Plan) -> None:
        self._readers = plan.only_readers()
        self._on_grid: set[UnitCall] = set()
        self._rounded: dict[CallResult, Any] = {}
        super().__init__(plan)

    def _arguments(self, node: UnitCall) -> Any:
        if _is_arithmetic(node):
            self._on_grid.add(node)
            return map_leaves(self._on_dpu, [node.args, node.kwargs], CallResult)
        if node.unit.selects and all(source.node in self._on_grid for source in node.sources):
            self._on_grid.add(node)
        return super()._arguments(node)

    def _on_dpu(self, tensor: CallResult) -> Any:
        """Whatever enters the DPU is rounded, once."""
        if tensor.node in self._on_grid:
            return self.resolve(tensor)
        if tensor not in self._rounded:
            name = self._names.claim(f"{self.name_of[tensor.node.unit]}_int8")
            self._rounded[tensor] = rounding.rounding_layer(name)(self.resolve(tensor))
        return self._rounded[tensor]

    def _new_layer(self, node: UnitCall, unit: Unit, name: str, args: list[Any]) -> Any:
        inner_name = f"{name}_float"
        if unit.kind in CONVOLUTIONS:
            kernel = "depthwise_kernel" if unit.kind.startswith("Depthwise") else "kernel"
            limits = {"lowest": ops.RELU6_POSITION} if unit.activation == "relu6" else {}
            return rounding.wrapped(unit.new_layer(inner_name), name, kernel, start=unit.position, **limits)
        if unit.kind in _AVERAGES:
            return rounding.wrapped(unit.new_layer(inner_name), name, gain=_average_gain(unit, args[0].shape))
        if (_is_arithmetic(node) and not self._defers(node)) or any(self._defers(s.node) for s in node.sources):
            return rounding.wrapped(unit.new_layer(inner_name), name, start=unit.position)
        return unit.new_layer(name)

    def _defers(self, node: UnitCall) -> bool:
        """The DPU rounds a sum or a product after the ReLU that follows it."""
        reader = self._readers.get(node)
        if node.unit.kind not in ("Add", "Multiply") or reader is None:
            return False
        return reader.unit.is_relu and node.unit.calls == reader.unit.calls == 1


def _is_arithmetic(node: UnitCall) -> bool:
    """Tells whether the DPU computes the call, and rounds its result."""
    return node.unit.kind in (*CONVOLUTIONS, AFFINE, *_AVERAGES, *_MERGES)


def _as_convolution(unit: Unit, shape: Any) -> Unit:
    scale, offset = unit.weights
    window = [1] * (len(shape) - 2)
    weights = [scale.reshape(*window, -1, 1), offset]
    return Unit(unit.name, f"DepthwiseConv{len(window)}D", {"kernel_size": 1}, weights, unit.activation)


def _average_gain(unit: Unit, shape: Any) -> float:
    window = shape[1:-1] if unit.kind.startswith("Global") else unit.config["pool_size"]
    if None in window:
        return 1.0
    rows, columns = [1, *window][-2:]
    return ops.AveragePool((rows, columns)).gain
