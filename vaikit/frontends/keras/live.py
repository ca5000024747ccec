"""Describes a Keras 2 or Keras 3 model that is in memory. Its own code is the user's, so it may run."""

import inspect
import re
import warnings
from typing import Any

import numpy as np

from vaikit.errors import ModelError
from vaikit.frontends.explanations import explained
from vaikit.frontends.keras.config import decode, is_keras_module
from vaikit.frontends.keras.frameworks import keras_of
from vaikit.frontends.keras.network import (
    Dialect,
    Invocation,
    KerasLayer,
    LayerGraph,
    TensorRef,
    Weight,
    leaves,
    lone_or_list,
    map_leaves,
)
from vaikit.frontends.options import ReadOptions

_STANDARD_ACTIVATIONS = r"tensorflow\.|(tf_)?keras\.(src\.)?activations"


def describe_model(model: Any, options: ReadOptions) -> KerasLayer:
    generation = 3 if hasattr(model, "_inbound_nodes") and hasattr(model, "compute_output_spec") else 2
    if _graph_of(model) is None:
        model = _as_functional(model, generation, options)
    return describe_layer(model, generation, {})


def _graph_of(model: Any) -> Any:
    """Returns the functional model that a model is or holds, unless a subclass changes how it is called."""
    holder = getattr(model, "_functional", None) or model
    has_graph = getattr(holder, "_nodes_by_depth", None) and is_keras_module(type(model).call.__module__)
    return holder if has_graph else None


def _as_functional(model: Any, generation: int, options: ReadOptions) -> Any:
    """Calls a subclassed model's `call` on symbolic tensors, so that its layers keep their names and handlers."""
    keras = keras_of(generation)
    inputs = [keras.Input(batch_shape=shape, name=name) for name, shape in _input_shapes(model, options).items()]
    given = lone_or_list(inputs)
    if not model.built and not model.weights:
        raise ModelError("This model has no weights yet. Build and train it, or load its weights, first.")
    try:
        settings = {"training": False} if "training" in inspect.signature(model.call).parameters else {}
        unfolded = keras.Model(given, model.call(given, **settings), name=model.name)
        if {id(weight) for weight in unfolded.weights} == {id(weight) for weight in model.weights}:
            return unfolded
    except Exception:  # Its `call` needs real tensors, so it is traced whole.
        pass
    with explained("Keras cannot call this model", "Check the shapes given for it."):
        return keras.Model(given, model(given), name=model.name)


def _input_shapes(model: Any, options: ReadOptions) -> dict[str, Any]:
    if options.shapes:
        return {name or "input": (None, *shape[1:]) for name, shape in options.shapes.items()}
    recorded = getattr(model, "_build_shapes_dict", None)
    shape: Any = next(iter(recorded.values())) if recorded else getattr(model, "_build_input_shape", None)
    if shape is None and (spec := getattr(model, "_saved_model_inputs_spec", None)) is not None:
        shape = map_leaves(lambda part: part.shape, spec)
    if shape is None:
        raise ModelError("This model does not record its input shapes. Give them by name, as in shape={'x': (1, 8)}.")
    if isinstance(shape, dict):
        raise ModelError("This subclassed model takes a dict. Wrap it: keras.Model(inputs, model(inputs)).")
    if isinstance(shape[0], int | None):
        return {"input": (None, *shape[1:])}
    return {f"input_{index}": (None, *part[1:]) for index, part in enumerate(shape)}


def describe_layer(source: Any, generation: int, described: dict[int, KerasLayer]) -> KerasLayer:
    if id(source) in described:
        return described[id(source)]
    kind = type(source).__name__
    custom = not is_keras_module(type(source).__module__) and not type(source).__module__.startswith("vaikit.")
    layer = described[id(source)] = KerasLayer(source.name, kind, {}, generation, custom=custom, live=source)
    if (graph := _graph_of(source)) is not None:
        layer.network = _network(graph, generation, described)
        return layer
    if not hasattr(source, "weights"):
        layer.dialect, layer.kind = Dialect.KERAS_OP, f"ops.{kind}"
    else:
        variables = [*source.trainable_weights, *source.non_trainable_weights]
        layer.weights = [Weight(getattr(variable, "path", variable.name), _reader(variable)) for variable in variables]
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        layer.dialect, layer.kind = Dialect.TF_FUNCTION, f"tf.{source.symbol}"
    if not custom and kind != "Lambda":
        layer.config = _config(source)
        if _is_own_function(getattr(source, "activation", None)):
            layer.config["activation"] = {"class_name": "function", "module": "user", "config": "activation"}
        wrapped = getattr(source, "forward_layer", None) or getattr(source, "layer", None)
        layer.inner = None if wrapped is None else describe_layer(wrapped, generation, described)
        if kind == "Bidirectional" and layer.inner is not None:
            layer.inner.config["zero_output_for_mask"] = source.return_sequences
    return layer


def _is_own_function(activation: Any) -> bool:
    """Keras records only a function's name, which may be that of a built-in that differs."""
    return inspect.isfunction(activation) and not re.match(_STANDARD_ACTIVATIONS, activation.__module__ or "")


def _reader(variable: Any) -> Any:
    return lambda: np.array(variable.numpy(), np.float32 if "float" in str(variable.dtype) else None)


def _config(source: Any) -> dict[str, Any]:
    try:
        with warnings.catch_warnings(action="ignore"):  # About reloading, which will not happen.
            return decode(map_leaves(lambda number: number.item(), source.get_config(), np.generic))
    except Exception:  # It wraps a layer that has no get_config. Its handler will decline, and it will be traced.
        return {"unknown": True}


def _network(model: Any, generation: int, described: dict[int, KerasLayer]) -> LayerGraph:
    sources: dict[int, TensorRef] = {}
    layers: dict[str, KerasLayer] = {}
    steps: dict[tuple[str, int], Invocation] = {}
    calls: dict[str, int] = {}

    def argument(leaf: Any) -> Any:
        if id(leaf) in sources:
            return sources[id(leaf)]
        if hasattr(leaf, "as_numpy_dtype"):
            return leaf.name
        return np.asarray(leaf) if hasattr(leaf, "numpy") else leaf

    for depth in sorted(model._nodes_by_depth, reverse=True):
        for node in model._nodes_by_depth[depth]:
            layer = describe_layer(node.operation if generation >= 3 else node.layer, generation, described)
            layers[layer.name] = layer
            index = calls[layer.name] = calls.get(layer.name, -1) + 1
            if layer.kind != "InputLayer":
                steps[layer.name, index] = Invocation(layer, *map_leaves(argument, _arguments(node, generation)))
            for place, tensor in enumerate(leaves(node.outputs)):
                sources[id(tensor)] = TensorRef(layer.name, index, place)
    inputs = model._inputs_struct if generation >= 3 else model._nested_inputs
    outputs = model._outputs_struct if generation >= 3 else model._nested_outputs
    return LayerGraph(list(layers.values()), steps, *map_leaves(argument, [inputs, outputs]))


def _arguments(node: Any, generation: int) -> tuple[Any, dict[str, Any]]:
    """Returns a call's arguments as a file has them: Keras 2 stores all but the first by name."""
    if generation >= 3:
        return node.arguments.args, node.arguments.kwargs
    first, others = node.call_args[:1], node.call_args[1:]
    names = node.layer._call_spec.arg_names[1:]
    if len(others) > len(names):
        return node.call_args, node.call_kwargs
    return first, dict(zip(names, others, strict=False)) | node.call_kwargs
