"""Reads the JSON that describes a model, in the dialects of Keras 2.0 to 2.x and Keras 3."""

import dataclasses
from collections.abc import Container
from typing import Any

import numpy as np

from vaikit.frontends.keras.network import Dialect, Invocation, KerasLayer, LayerGraph, TensorRef, map_leaves, refs
from vaikit.ir.limits import check_nesting

_KERAS_PACKAGES = ("keras", "tf_keras", "tensorflow", "tensorflow_model_optimization")
_BARE_LAYERS = ("SpatialDropout", "Discretization", "HashedCrossing", "Pipeline")  # They omit the usual settings.
_CONSTANT = "_CONSTANT_VALUE"


def parse_layer(stored: dict[str, Any], generation: int, depth: int = 0) -> KerasLayer:
    check_nesting(depth)
    config = stored["config"]
    if isinstance(config, list):  # Before Keras 2.2.3, a Sequential was its list of layers.
        config = {"name": "sequential", "layers": config}
    name = stored.get("name") or config.get("name") or stored["class_name"]
    if not isinstance(name, str) or not isinstance(stored["class_name"], str):
        raise TypeError(f"a layer is named {name!r}")
    dialect, symbol = _identify(stored, config, generation)
    layer = KerasLayer(name, dialect.value + symbol, {}, generation, stored, dialect)
    if "input_layers" in config or (layer.kind == "Sequential" and "layers" in config):
        parts = [parse_layer(part, generation, depth + 1) for part in config["layers"]]
        layer.config = {"trainable": config.get("trainable", True)}
        layer.network = _functional(config, parts) if "input_layers" in config else _sequential(stored, config, parts)
        return layer
    layer.config = decode(config)
    layer.custom = not is_keras_module(stored.get("module") or "keras") and ">" not in layer.kind
    if isinstance(config.get("layer"), dict) and "class_name" in config["layer"]:
        layer.inner = parse_layer(config["layer"], generation, depth + 1)
    return layer


def is_keras_module(module: str) -> bool:
    return module.partition(".")[0] in _KERAS_PACKAGES


def _identify(stored: dict[str, Any], config: dict[str, Any], generation: int) -> tuple[Dialect, str]:
    kind: str = stored["class_name"]
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        return Dialect.TF_FUNCTION, config["function"]
    if kind == "TensorFlowOpLayer":
        return Dialect.TF_NODE, config["node_def"]["op"]
    if generation < 3 or kind in ("InputLayer", "Sequential", "Functional"):
        return Dialect.LAYER, kind
    # An .h5 file names no module, so only the lack of a layer's settings tells keras.ops.add from layers.Add.
    module = stored.get("module")
    is_bare = "trainable" not in config and not kind.startswith(_BARE_LAYERS)
    is_operation = module.startswith("keras.src.ops") if module else is_bare
    return Dialect.KERAS_OP if is_operation else Dialect.LAYER, kind


def decode(item: Any) -> Any:
    """Turns Keras's tagged JSON back into lists, slices, arrays and references to tensors."""
    if isinstance(item, list):
        return [decode(part) for part in item]
    if not isinstance(item, dict):
        return item
    tag, body = item.get("class_name"), item.get("config")
    if tag in ("__tuple__", "TensorShape"):
        body = item.get("items", body)
        return decode(body["value"] if isinstance(body, dict) else body)
    if tag == "__ellipsis__":
        return Ellipsis
    if isinstance(body, dict):
        if tag == "__keras_tensor__":
            return _ref(body["keras_history"])
        if tag in ("__numpy__", "__tensor__"):
            array = np.array(body["value"], body["dtype"] if "int" in body["dtype"] else None)
            return array.astype(np.float32) if "float" in body["dtype"] else array
        if tag == "__slice__":
            return slice(decode(body["start"]), decode(body["stop"]), decode(body["step"]))
    return {key: decode(part) for key, part in item.items()}


def _ref(item: list[Any]) -> TensorRef:
    return TensorRef(str(item[0]), int(item[1]), int(item[2]))


def _is_ref(item: Any, names: Container[str]) -> bool:
    return isinstance(item, list) and len(item) in (3, 4) and isinstance(item[0], str) and item[0] in names


def _find_refs(item: Any, names: Container[str]) -> Any:
    """Keras 2 writes a tensor as a bare [layer, call, output]."""
    if _is_ref(item, names):
        return _ref(item)
    if isinstance(item, list):
        return [_find_refs(part, names) for part in item]
    if isinstance(item, dict):
        return {key: _find_refs(part, names) for key, part in item.items()}
    return item


def _keras2_step(layer: KerasLayer, node: Any, names: Container[str]) -> Invocation:
    """Each tensor of the first argument carries a copy of the other arguments."""
    kwargs: dict[str, Any] = {}

    def first_argument(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: first_argument(part) for key, part in item.items()}
        if not isinstance(item[0], str):
            return [first_argument(part) for part in item]
        kwargs.update(_find_refs(item[3] or {}, names) if len(item) > 3 else {})
        return _find_refs(item[2], names) if item[0] == _CONSTANT else _ref(item)

    first = first_argument(decode(node))
    if isinstance(first, list) and len(first) == 1 and layer.dialect is not Dialect.TF_FUNCTION:
        first = first[0]
    return Invocation(layer, [first], kwargs)


def _functional(config: dict[str, Any], layers: list[KerasLayer]) -> LayerGraph:
    by_name = {layer.name: layer for layer in layers}
    if len(by_name) != len(layers):
        raise ValueError("two layers of one model have the same name")
    steps = {}
    for layer in layers:
        for index, node in enumerate(layer.stored.get("inbound_nodes", ())):
            if layer.generation >= 3 and isinstance(node, dict):
                steps[layer.name, index] = Invocation(layer, list(decode(node["args"])), dict(decode(node["kwargs"])))
            else:
                steps[layer.name, index] = _keras2_step(layer, node, by_name)
    inputs, outputs = (_find_refs(decode(config[key]), by_name) for key in ("input_layers", "output_layers"))

    # Some versions count a nested model's own construction as its first call, and Keras 3 does so only in `outputs`.
    if layers and layers[0].generation >= 3:
        nested = {layer.name for layer in layers if "input_layers" in layer.stored["config"]}
        outputs = _shift_calls(outputs, nested)
    used = refs([outputs, [[step.args, step.kwargs] for step in steps.values()]])
    uncalled = {ref.layer for ref in used if (ref.layer, ref.call) not in steps}
    excess = {name for name in uncalled if by_name[name].kind != "InputLayer"}
    if excess:
        outputs = _shift_calls(outputs, excess) if layers[0].generation < 3 else outputs
        for key, step in steps.items():
            steps[key] = Invocation(step.layer, *_shift_calls([step.args, step.kwargs], excess))
    return LayerGraph(layers, steps, inputs, outputs)


def _shift_calls(nest: Any, layers: Container[str]) -> Any:
    """Makes the references to these layers name one call earlier."""

    def shift(ref: TensorRef) -> TensorRef:
        return dataclasses.replace(ref, call=max(ref.call - 1, 0)) if ref.layer in layers else ref

    return map_leaves(shift, nest, TensorRef)


def _sequential(stored: dict[str, Any], config: dict[str, Any], layers: list[KerasLayer]) -> LayerGraph:
    """Each layer takes all that the one before it gives."""
    if layers[0].kind != "InputLayer":
        built = config.get("build_input_shape") or (stored.get("build_config") or {}).get("input_shape")
        layers = [_implied_input(layers[0], decode(built)), *layers]
    steps = {}
    first = last = TensorRef(layers[0].name)
    calls: dict[str, int] = {}
    for layer in layers[1:]:
        calls[layer.name] = calls.get(layer.name, -1) + 1
        steps[layer.name, calls[layer.name]] = Invocation(layer, [last])
        last = TensorRef(layer.name, calls[layer.name], output=-1)
    return LayerGraph(layers, steps, first, last)


def _implied_input(first: KerasLayer, built_shape: list[int | None] | None) -> KerasLayer:
    """Returns the input of a Sequential that has no InputLayer, named as Keras 2 names it."""
    declaring = next((part for part in first.walk() if input_shape(part) is not None), None)
    shape, dtype = (input_shape(declaring), declaring.config.get("dtype")) if declaring else (built_shape, None)
    config = {"batch_shape": shape, "dtype": dtype if isinstance(dtype, str) else "float32"}
    return KerasLayer(f"{first.name}_input", "InputLayer", config, first.generation)


def input_shape(layer: KerasLayer) -> list[int | None] | None:
    return layer.config.get("batch_shape") or layer.config.get("batch_input_shape")
