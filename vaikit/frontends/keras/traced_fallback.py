"""A layer with no handler is traced alone through TensorFlow, and its nodes are spliced into the graph."""

import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.agreement import COARSE_TOLERANCE, as_real, difference, draws_random_numbers
from vaikit.frontends.bindings import load_function, python_node
from vaikit.frontends.explanations import explained
from vaikit.frontends.keras import functions, rebuild
from vaikit.frontends.keras.assign import load_weights
from vaikit.frontends.keras.call import LayerBuilder, LayerCall, is_complex, mark_complex, mask_of, with_mask
from vaikit.frontends.keras.frameworks import tensorflow_session
from vaikit.frontends.keras.network import KerasLayer, leaves, lone_or_list, map_leaves
from vaikit.frontends.keras.user_code import UserCode
from vaikit.frontends.tensorflow import trace
from vaikit.ir.builder import FLOAT, GraphBuilder, dims
from vaikit.ir.metadata import set_layers
from vaikit.ir.nodes import constant_of
from vaikit.reference import FloatExecutor

_PROBE_SIZES = (1, 2, 5, 16, 61, 300)
_LARGEST_PROBE = 2**20
_KERAS_MASK = "_keras_mask"


def obstacle(layer: KerasLayer, user_code: UserCode) -> str | None:
    """Says why a layer cannot be traced, whatever its inputs."""
    try:
        _function_of(layer, user_code)
    except (ModelError, ValueError) as error:
        return str(error)
    return None


def _function_of(layer: KerasLayer, user_code: UserCode) -> Callable[..., Any]:
    if any(part.config.get("stateful") for part in layer.walk()):
        raise ModelError("it is stateful, and only LSTM, GRU and SimpleRNN can be. Pass its state in and out instead")
    if layer.live is not None:
        return layer.live
    if layer.kind == "Lambda" and not layer.custom:
        functions.check_lambda(layer, user_code.trusts_file)  # A refusal need not wait for TensorFlow.
    with tensorflow_session():
        return rebuild.rebuild(layer, user_code)


def trace_layer(call: LayerCall, reason: str = "") -> Any:
    """`reason` says why the layer's handler, if it has one, declined."""
    layer = call.layer
    try:
        function = _function_of(layer, call.converter.user_code)
        with tensorflow_session():
            tracing = _Tracing(call.graph, function, call.args, call.kwargs)
            if layer.live is None and hasattr(function, "weights"):
                tracing.build()
                load_weights(function, layer.weights)
                layer.live = function
            return tracing.splice()
    except ModelError as error:
        if reason:
            raise ModelError(f"{reason}; and tracing it instead failed, since {error}") from error
        raise


def trace_activation(call: LayerCall, x: ir.Value, setting: Any) -> ir.Value:
    with tensorflow_session():
        function = getattr(call.layer.live, "activation", None)
        function = function or functions.named_function(setting, call.layer.generation, call.converter.user_code)
        return _Tracing(call.graph, function, [with_mask(call.graph, x, None)], {}).splice()


def call_binding(call: LayerCall, spec: str) -> Any:
    """The function gets the layer's tensors, and then its weights if it has room for them."""
    function = load_function(spec)
    parameters = inspect.signature(function).parameters.values()
    room = sum(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters)
    tensors, weights = call.tensors, call.layer.weights
    if weights and room >= len(tensors) + len(weights):
        tensors += [call.graph.constant(weight.read(), weight.role) for weight in weights]
    elif weights:
        call.converter.note(
            f"The function bound to {call.layer.label!r} does not take that layer's {len(weights)} weights, which "
            "would follow its inputs. They are left out.",
            warning=True,
        )
    # Like a Lambda's function, it may take all its inputs as one list.
    args = [tensors] if room == 1 and len(tensors) > 1 else tensors
    names = {parameter.name for parameter in parameters}
    arguments = {key: item for key, item in (call.layer.config.get("arguments") or {}).items() if key in names}
    try:
        with tensorflow_session():
            return _Tracing(call.graph, function, args, arguments).splice()
    except ModelError as untraceable:
        if arguments or any(map(is_complex, tensors)):
            raise
        try:
            return lone_or_list(list(call.graph.add(python_node(spec, tensors, call.layer.label)).outputs))
        except ModelError as error:
            raise ModelError(f"{error} As TensorFlow code it failed too: {untraceable}") from error


def _spec(x: ir.Value) -> tuple[tuple[int | None, ...], str]:
    if is_complex(x):
        return tuple(dims(x)[:-1]), "complex64"
    return tuple(dims(x)), (x.dtype or FLOAT).numpy().name


class _Tracing:
    """This presents one call as a function from a flat list of tensors and masks to another."""

    def __init__(
        self, graph: LayerBuilder, function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]
    ) -> None:
        self.graph, self.function, self.arguments = graph, function, [args, kwargs]
        graph.may_hold_batch_size = True
        self.tf = importlib.import_module("tensorflow")
        computed = [x for x in leaves(self.arguments, ir.Value) if x.const_value is None]
        self.inputs = list(dict.fromkeys([*computed, *filter(None, map(mask_of, computed))]))
        self.specs = [_spec(x) for x in self.inputs]
        self.has_mask: list[bool] = []
        """This tells, for each result of the latest call, whether its mask follows the results."""

    def __call__(self, *tensors: Any) -> list[Any]:
        given = {x: self.tf.identity(tensor) for x, tensor in zip(self.inputs, tensors, strict=True)}
        for x, tensor in given.items():
            mask = mask_of(x)
            if mask is not None:
                setattr(tensor, _KERAS_MASK, given[mask])

        def argument(x: ir.Value) -> Any:
            return given[x] if x in given else self.tf.constant(constant_of(x))

        args, kwargs = map_leaves(argument, self.arguments, ir.Value)
        if "training" in kwargs or _takes_training(self.function, len(args)):
            kwargs["training"] = False
        results = [result for result in leaves(self.function(*args, **kwargs)) if result is not None]
        results = [result if self.tf.is_tensor(result) else self.tf.convert_to_tensor(result) for result in results]
        masks = [getattr(result, _KERAS_MASK, None) for result in results]
        self.has_mask = [mask is not None for mask in masks]
        return [*results, *(mask for mask in masks if mask is not None)]

    def build(self) -> list[Any]:
        """Calls the function on symbolic tensors, which makes a layer create its weights."""
        remedy = "Check --shape; names that it needs can be defined in --custom-layers FILE.py"
        with explained(f"it fails on inputs of shape {[list(shape) for shape, _ in self.specs]}", remedy):
            specs = [self.tf.TensorSpec(*spec) for spec in self.specs]
            function = self.tf.function(lambda *tensors: self(*tensors), autograph=False)
            return function.get_concrete_function(*specs).structured_outputs

    def _check_open_sizes(self, traced: ir.Model) -> None:
        """Python code may take another path for a size that it knows than the one that was traced without it."""
        declared, types = zip(*self.specs, strict=True)
        if not any(None in shape[1:] for shape in declared) or draws_random_numbers(traced):
            return
        executor, random = FloatExecutor(traced), np.random.default_rng(0)
        for size in _PROBE_SIZES:
            shapes = [[each or (size if axis else 2) for axis, each in enumerate(shape)] for shape in declared]
            if max(map(math.prod, shapes)) > _LARGEST_PROBE:
                break
            arrays = [random.uniform(0.1, 1.9, shape).astype(dtype) for shape, dtype in zip(shapes, types, strict=True)]
            feeds = {str(x.name): as_real(array) for x, array in zip(traced.graph.inputs, arrays, strict=True)}
            try:
                expected = [np.asarray(result) for result in self(*map(self.tf.constant, arrays))]
                found = executor.run(feeds)
            except Exception:  # A size that fails gives no wrong number.
                continue
            for array, value in zip(expected, traced.graph.outputs, strict=False):
                if text := difference(as_real(array), found[str(value.name)], COARSE_TOLERANCE):
                    raise ModelError(
                        f"it behaves otherwise once its input's size is known: on {shapes[0]}, the result {text}. "
                        "Give the model's input its size with --shape"
                    )

    def splice(self) -> Any:
        if not self.inputs:  # Such as tf.range of a known size.
            return lone_or_list([self.graph.constant(result.numpy()) for result in self()])
        signature = self.build()
        has_mask = self.has_mask
        traced = trace(self, self.specs, self.graph.layer, self.graph.for_proof)
        if not self.graph.for_proof:
            self._check_open_sizes(traced)
        values = _splice(self.graph, traced, self.inputs)
        for value, tensor in zip(values, signature, strict=True):
            if tensor.shape.rank is not None:
                sizes = [*tensor.shape.as_list(), *[2] * tensor.dtype.is_complex]
                found = dims(value) if value.shape is not None else sizes
                value.shape = ir.Shape([size or other for size, other in zip(sizes, found, strict=True)])
            if tensor.dtype.is_complex:
                mark_complex(value)
        results, masks = values[: len(has_mask)], iter(values[len(has_mask) :])
        own_masks = [next(masks) if masked else None for masked in has_mask]
        return lone_or_list([with_mask(self.graph, y, mask) for y, mask in zip(results, own_masks, strict=True)])


def _takes_training(function: Callable[..., Any], given: int) -> bool:
    """Some layers, such as RandomCrop, train unless they are told not to."""
    call = getattr(function, "call", None)
    return callable(call) and "training" in list(inspect.signature(call).parameters)[given:]


def _splice(graph: GraphBuilder, traced: ir.Model, inputs: list[ir.Value]) -> list[ir.Value]:
    inner = traced.graph
    replacements = dict(zip(inner.inputs, inputs, strict=True))
    replacements |= {value: graph.constant(constant_of(value)) for value in inner.initializers.values()}
    outputs = [replacements.get(value, value) for value in inner.outputs]
    inner.outputs.clear()
    for old, new in replacements.items():
        old.replace_all_uses_with(new)
    nodes = list(inner)
    for node in inner.all_nodes():
        set_layers(node, [graph.layer])
        for value in node.outputs:
            if value.shape is not None:  # Two traces may use one name for different sizes.
                value.shape = ir.Shape(dims(value))
    inner.remove(nodes)
    for node in nodes:
        graph.add(node)
    return [graph.op("Identity", value) if value.shape is not None else value for value in outputs]
