"""LSTM, GRU and SimpleRNN, alone or bidirectional, become ONNX's recurrent operators."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.emitters.slicing import reverse
from vaikit.frontends.keras.call import LayerCall, handles, with_mask
from vaikit.frontends.keras.config import parse_layer
from vaikit.frontends.keras.layers.activations import function_name
from vaikit.frontends.keras.network import KerasLayer, Weight, leaves, lone_or_list
from vaikit.ir.builder import FLOAT, INT64, GraphBuilder, dims

# The ONNX operator, which of Keras's gates comes at each of its places, and the settings that name its activations.
_CELLS = {
    "LSTM": ("LSTM", [0, 3, 1, 2], ("recurrent_activation", "activation", "activation")),
    "GRU": ("GRU", [0, 1, 2], ("recurrent_activation", "activation")),
    "SimpleRNN": ("RNN", [0], ("activation",)),
}

# ONNX's name, with its alpha and beta if it takes them.
_ACTIVATIONS: dict[str | None, tuple] = {
    **{name.lower(): (name,) for name in ("Tanh", "Sigmoid", "Relu", "Softsign", "Softplus")},
    "elu": ("Elu", 1.0),
    "leaky_relu": ("LeakyRelu", 0.2),
    "linear": ("Affine", 1.0, 0.0),
    "hard_sigmoid": ("HardSigmoid", 1 / 6, 0.5),
    "keras2_hard_sigmoid": ("HardSigmoid", 0.2, 0.5),
}


def _activation_attributes(call: LayerCall, settings: tuple[str, ...]) -> dict[str, Any]:
    """ONNX lists the names, then the alphas of those that take one, and then the betas."""
    names = [function_name(call, call.option(setting, "linear")) for setting in settings]
    if not all(name in _ACTIVATIONS for name in names):
        raise UnsupportedError("ONNX's recurrent operators lack its activation")
    columns = itertools.zip_longest(*(_ACTIVATIONS[name] for name in names))
    lists = ([item for item in column if item is not None] for column in columns)
    return dict(zip(("activations", "activation_alpha", "activation_beta"), lists, strict=False))


def _parameters(call: LayerCall, order: list[int], features: int | None, units: int) -> list[ir.Value | None]:
    """Returns ONNX's W, R and B, with the gates in this order."""
    width = len(order) * units

    def reorder(array: np.ndarray) -> np.ndarray:
        return array.reshape(-1, len(order), units)[:, order].reshape(-1, width)

    kernel = call.graph.constant(reorder(call.weight(features, width)).T[None], "kernel")
    recurrent = call.graph.constant(reorder(call.weight(units, width)).T[None], "recurrent_kernel")
    bias = call.bias(*((2, width) if call.option("reset_after", False) else (width,)))
    if bias is None:
        return [kernel, recurrent, None]
    both = reorder(bias if bias.ndim == 2 else np.stack([bias, np.zeros_like(bias)]))
    return [kernel, recurrent, call.graph.constant(both.reshape(1, -1), "bias")]


def _take_steps(graph: GraphBuilder, x: ir.Value, steps: ir.Value) -> ir.Value:
    """Takes from each sample its own choice of steps."""
    taken = graph.op("GatherND", x, graph.op("Unsqueeze", steps, [2]), batch_dims=1)
    return graph.with_sizes(taken, [*graph.sizes(steps), graph.sizes(x)[2]])


def _pack(graph: GraphBuilder, x: ir.Value, counted: ir.Value) -> ir.Value:
    """Moves the steps that count to the front. ONNX can skip only trailing steps, and Keras any."""
    length = graph.sizes(x)[1]
    # TopK keeps equal elements in their order.
    _, order = graph.multi_op("TopK", 2, graph.cast(counted, FLOAT), graph.vector([length]), axis=1)
    return _take_steps(graph, x, graph.with_sizes(order, graph.sizes(counted)))


def _given_inputs(call: LayerCall) -> tuple[ir.Value, list[ir.Value], ir.Value | None]:
    """Returns the sequence, the initial state, which Keras 2 appends to the inputs, and the mask."""
    x, *state = leaves(call.argument(0, "inputs", "sequences"))
    state += [part for part in leaves(call.argument(1, "initial_state", default=None)) if part is not None]
    # Keras 3 hands a layer its input's mask only if the call has no other tensor, and the model was trained that way.
    is_unmasked = call.keras3 and state and all(part is None for part in leaves(call.keyword("mask")))
    return call.graph.cast(x, FLOAT), state, None if is_unmasked else call.mask


def _mask_passed_on(call: LayerCall, mask: ir.Value | None) -> ir.Value | None:
    """Only some versions of Keras 3 pass it on, and their files give it to the next layer as an argument."""
    return None if call.keras3 else mask


def _kept_state(call: LayerCall, batch: int | None, units: int) -> dict[str, ir.Value]:
    """Returns what a stateful layer was left with, by name."""
    states = call.converter.states
    direction = "" if call.layer.name == call.layer.label.rpartition("/")[2] else f"/{call.layer.name}"
    keys = [f"{call.layer.label}{direction}/{part}" for part in ("hc" if call.layer.kind == "LSTM" else "h")]
    for key in keys:
        if key not in states:
            first = ir.val(call.graph.names.claim(key), FLOAT, [batch, units])
            states[key] = (first, first)
    return {key: states[key][1] for key in keys}


@handles(*_CELLS, mask="own")
def recurrent(call: LayerCall) -> ir.Value | list[ir.Value]:
    graph, (op_type, gates, activations) = call.graph, _CELLS[call.layer.kind]
    call.ignore("unroll", "implementation", "unit_forget_bias", "use_cudnn", "enable_caching_device")
    call.choice("time_major", (False,), False)
    x, initial, mask = _given_inputs(call)
    batch, _, features = dims(x)
    (units,) = call.sizes("units", 1)
    attributes = {"hidden_size": units, **_activation_attributes(call, activations)}
    if op_type == "GRU":
        attributes["linear_before_reset"] = int(call.option("reset_after", False))
    parameters = _parameters(call, gates, features, units)
    kept = {}
    if call.option("stateful", False):
        call.remaining_weights()  # Keras 3 stores the state that training left.
        kept = _kept_state(call, batch, units)
        if initial:
            raise ModelError("it is stateful and is also given an initial state. Build it with only one of those")
    initial = initial or list(kept.values())

    counted = None if mask is None else graph.cast(mask, INT64)
    as_given = counted
    if call.option("go_backwards", False):
        x, counted = reverse(graph, x, [1]), counted and reverse(graph, counted, [1])
    lengths = counted and graph.cast(graph.op("ReduceSum", counted, [1], keepdims=0), ir.DataType.INT32)
    steps = graph.transpose(x if counted is None else _pack(graph, x, counted), [1, 0, 2])
    starts = [graph.op("Unsqueeze", part, [0]) for part in initial]
    outputs = graph.multi_op(op_type, 3 if op_type == "LSTM" else 2, steps, *parameters, lengths, *starts, **attributes)
    sequence = graph.transpose(graph.op("Squeeze", outputs[0], [1]), [1, 0, 2])
    state = [graph.op("Squeeze", part, [0]) for part in outputs[1:]]
    last = state[0]

    zero_skipped = call.option("zero_output_for_mask", False)
    if counted is not None:
        # A skipped step repeats the output before it, or gives zeros.
        seen = graph.op("CumSum", counted, 1)
        padded = graph.op("Pad", sequence, [0, 1, 0, 0, 0, 0])
        # Unrolled and backwards, Keras does not reverse the mask for this, and the model was trained that way.
        shown = as_given if call.option("unroll", False) and call.option("return_sequences", False) else counted
        sequence = _take_steps(graph, padded, graph.op("Mul", seen, shown) if zero_skipped else seen)
        last = graph.op("Gather", sequence, -1, axis=1)
        if initial:
            ran = graph.op("Greater", graph.op("ReduceSum", counted, [1]), 0)
            state = [graph.op("Where", ran, new, old) for new, old in zip(state, initial, strict=True)]
    for key, new in zip(kept, state, strict=False):
        call.converter.states[key] = (call.converter.states[key][0], new)
    y = with_mask(graph, sequence, _mask_passed_on(call, mask)) if call.option("return_sequences", False) else last
    return [y, *state] if call.option("return_state", False) else y


@handles("RNN", mask="own")
def cell_layer(call: LayerCall) -> Any:
    """RNN(LSTMCell(...)) is an LSTM."""
    cell = call.option("cell")
    kind = cell["class_name"].removesuffix("Cell")
    if kind not in _CELLS or call.converter.user_code.defines(cell["class_name"]):
        raise UnsupportedError(f"its cell is a {cell['class_name']}")
    return _call_as(call, kind, call.layer.weights, {**cell["config"], **call.layer.config, "cell": None})


@handles("CuDNNLSTM", "CuDNNGRU", mask="own")
def cudnn(call: LayerCall) -> Any:
    """cuDNN's layers keep each gate's kernels transposed, and a second bias."""
    kind = call.layer.kind.removeprefix("CuDNN")
    gates = len(_CELLS[kind][1])
    kernel, recurrent_kernel = np.hsplit(call.weight(), gates), np.hsplit(call.weight(), gates)
    bias = call.weight().reshape(2, -1)
    arrays = [
        np.hstack([part.T.reshape(part.shape, order="F") for part in kernel]),
        np.hstack([part.T for part in recurrent_kernel]),
        bias if kind == "GRU" else bias.sum(axis=0),
    ]
    fixed = {"activation": "tanh", "recurrent_activation": "sigmoid", "reset_after": kind == "GRU"}
    return _call_as(call, kind, [Weight("converted", array.view) for array in arrays], call.layer.config | fixed)


def _call_as(call: LayerCall, kind: str, weights: list[Weight], config: dict[str, Any]) -> Any:
    """Converts the call as one of the plain recurrent layer that is described."""
    call.ignore_all()
    layer = dataclasses.replace(call.layer, kind=kind, weights=weights, config=config)
    inner = LayerCall(call.converter, layer, call.all_arguments(), call.kwargs)
    result = recurrent(inner)
    inner.check_all_used()
    return result


def _directions(call: LayerCall) -> list[KerasLayer]:
    forward = call.inner
    if (stored := call.option("backward_layer", None)) is not None:
        backward = parse_layer(stored, forward.generation)
    else:
        reversed_config = {**forward.config, "go_backwards": not forward.config.get("go_backwards")}
        backward = dataclasses.replace(forward, config=reversed_config)
    weights = call.remaining_weights()
    named = [[weight for weight in weights if word in weight.name] for word in ("forward", "backward")]
    if len(named[0]) + len(named[1]) != len(weights) or not all(named):
        named = [weights[: len(weights) // 2], weights[len(weights) // 2 :]]
    return [
        dataclasses.replace(
            layer,
            name=name,
            label=call.layer.label,
            weights=[Weight(weight.name.removeprefix(f"{name}_layer/"), weight.read) for weight in own],
            config={**layer.config, "zero_output_for_mask": layer.config.get("return_sequences", False)},
            live=getattr(call.layer.live, f"{name}_layer", None),
        )
        for name, layer, own in zip(("forward", "backward"), (forward, backward), named, strict=True)
    ]


@handles("Bidirectional", mask="own")
def bidirectional(call: LayerCall) -> ir.Value | list[ir.Value]:
    graph = call.graph
    x, initial, mask = _given_inputs(call)
    layers = _directions(call)
    halves = (initial[: len(initial) // 2], initial[len(initial) // 2 :])
    (forward, *forward_state), (backward, *backward_state) = (
        leaves(call.converter.apply(layer, [with_mask(graph, x, mask)], {"initial_state": half or None, "mask": mask}))
        for layer, half in zip(layers, halves, strict=True)
    )
    sequences = layers[0].config.get("return_sequences", False)
    if sequences:
        backward = reverse(graph, backward, [1])
    mode = call.choice("merge_mode", ("concat", "sum", "ave", "mul", None), None)
    if mode is None:
        merged = [forward, backward]
    elif mode == "concat":
        merged = [graph.op("Concat", forward, backward, axis=-1)]
    else:
        y = graph.op("Mul" if mode == "mul" else "Add", forward, backward)
        merged = [graph.op("Mul", y, 0.5) if mode == "ave" else y]
    kept = _mask_passed_on(call, mask) if sequences else None
    return lone_or_list([*(with_mask(graph, y, kept) for y in merged), *forward_state, *backward_state])
