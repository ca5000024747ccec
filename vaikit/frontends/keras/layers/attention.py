"""Attention layers become projections by constant weights around products of two computed tensors."""

import math

import onnx_ir as ir

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.keras.call import LayerCall, handles, mask_of, with_mask
from vaikit.frontends.keras.layers.activations import LARGE_NEGATIVE, masked_softmax, softmax
from vaikit.frontends.keras.layers.core import project
from vaikit.frontends.keras.layers.merging import combined
from vaikit.ir.builder import BOOL, FLOAT, GraphBuilder, dims, rank


def _causal_mask(graph: GraphBuilder, query: ir.Value, value: ir.Value) -> ir.Value:
    rows, columns = (graph.positions(graph.sizes(x)[1]) for x in (query, value))
    return graph.op("GreaterOrEqual", graph.op("Unsqueeze", rows, [0, 2]), graph.op("Unsqueeze", columns, [0, 1]))


def _heads(call: LayerCall, x: ir.Value, heads: int, width: int) -> ir.Value:
    """Projects (batch, steps, features) to (batch, heads, steps, width)."""
    graph = call.graph
    kernel, bias = call.weight(dims(x)[-1], heads, width), call.bias(heads, width)
    y = project(graph, graph.cast(x, FLOAT), kernel.reshape(len(kernel), -1), None if bias is None else bias.ravel())
    return graph.transpose(graph.reshape(y, [*graph.sizes(y)[:2], heads, width]), [0, 2, 1, 3])


def _head_mask(call: LayerCall, query: ir.Value, value: ir.Value, key: ir.Value) -> ir.Value | None:
    """Finds which of the (batch, heads, queries, keys) scores count."""
    graph = call.graph
    masks = []
    for name, x, axes in (("query", query, [1, 3]), ("value", value, [1, 2]), ("key", key, [1, 2])):
        if (mask := call.keyword(f"{name}_mask", mask_of(x))) is not None:
            masks.append(graph.op("Unsqueeze", graph.cast(graph.value(mask), BOOL), axes))
    if call.keyword("use_causal_mask", False):
        masks.append(graph.op("Unsqueeze", _causal_mask(graph, query, value), [1]))
    if (given := call.keyword("attention_mask")) is not None:
        mask = graph.cast(graph.value(given), BOOL)
        masks.append(graph.op("Unsqueeze", mask, [1]) if rank(mask) == 3 else mask)
    return combined(graph, "And", masks) if masks else None


@handles("MultiHeadAttention", mask="own")
def multi_head_attention(call: LayerCall) -> ir.Value | list[ir.Value]:
    graph = call.graph
    call.ignore("query_shape", "key_shape", "value_shape", "flash_attention", "mask")
    for setting in ("use_gate", "softmax_robust_masking"):
        call.choice(setting, (False,), False)
    query, value = call.argument(0, "query"), call.argument(1, "value")
    key = call.argument(2, "key", default=None) or value
    own_axes = list(range(1, rank(query) - 1))
    if call.option("attention_axes", own_axes) != own_axes:
        raise UnsupportedError("it attends along only some of its axes")
    wants_scores = call.keyword("return_attention_scores", False)
    leading, query_mask = graph.sizes(query)[:-1], mask_of(query)
    if rank(query) != 3:
        if wants_scores or call.kwargs.get("use_causal_mask") or any(map(mask_of, call.tensors)):
            raise UnsupportedError("it masks, or returns, the scores of several axes")
        if call.kwargs.get("attention_mask") is not None:
            raise UnsupportedError("it masks the scores of several axes")
        query, value, key = (graph.reshape(x, [leading[0], -1, graph.sizes(x)[-1]]) for x in (query, value, key))

    heads, key_width = call.option("num_heads"), call.option("key_dim")
    value_width = call.option("value_dim", key_width)
    queries, keys = _heads(call, query, heads, key_width), _heads(call, key, heads, key_width)
    values = _heads(call, value, heads, value_width)
    scores = graph.op("Mul", graph.op("MatMul", queries, graph.transpose(keys, [0, 1, 3, 2])), key_width**-0.5)
    mask = _head_mask(call, query, value, key)
    if mask is not None and call.keras3 and not wants_scores and not call.option("dropout", 0):
        # Keras 3 takes another path here, on which a query with no key at all attends to every one alike.
        weights = softmax(graph, graph.op("Where", mask, scores, LARGE_NEGATIVE))
    else:
        weights = masked_softmax(call, scores, mask)
    mixed = graph.transpose(graph.op("MatMul", weights, values), [0, 2, 1, 3])

    call.ignore("output_shape")
    kernel, bias = call.weight(), call.bias()
    features = kernel.shape[2:]
    mixed = graph.reshape(mixed, [*leading, heads * value_width])
    y = project(graph, mixed, kernel.reshape(-1, math.prod(features)), None if bias is None else bias.ravel())
    y = with_mask(graph, y if len(features) == 1 else graph.reshape(y, [*leading, *features]), query_mask)
    return [y, weights] if wants_scores else y


@handles("Attention", "AdditiveAttention", mask="own")
def attention(call: LayerCall) -> ir.Value | list[ir.Value]:
    graph = call.graph
    scaled = call.option("use_scale")
    query, value, *others = call.argument(0, "inputs")
    if rank(query) != 3:
        raise UnsupportedError(f"its query has {rank(query)} axes")
    query_mask, value_mask = (call.keyword("mask") or [mask_of(query), mask_of(value)])[:2]
    scores = _scores(call, query, others[0] if others else value, scaled)
    masks = [] if value_mask is None else [graph.op("Unsqueeze", graph.cast(value_mask, BOOL), [1])]
    if call.argument(None, "use_causal_mask", default=False) or call.option("causal", False):
        masks.append(_causal_mask(graph, query, value))
    weights = masked_softmax(call, scores, combined(graph, "And", masks) if masks else None)
    y = graph.op("MatMul", weights, value)
    if query_mask is not None:
        query_mask = graph.cast(query_mask, BOOL)
        y = with_mask(graph, graph.op("Where", graph.op("Unsqueeze", query_mask, [2]), y, 0.0), query_mask)
    return [y, weights] if call.keyword("return_attention_scores", False) else y


def _scores(call: LayerCall, query: ir.Value, key: ir.Value, scaled: bool) -> ir.Value:
    graph = call.graph
    mode = call.choice("score_mode", ("dot", "concat"), "dot")
    scale = graph.constant(call.weight(), "scale") if scaled else None

    def scaled_by(x: ir.Value) -> ir.Value:
        return x if scale is None else graph.op("Mul", x, scale)

    if call.layer.kind == "Attention" and mode == "dot":
        return scaled_by(graph.op("MatMul", query, graph.transpose(key, [0, 2, 1])))
    pairs = graph.op("Add", graph.op("Unsqueeze", query, [2]), graph.op("Unsqueeze", key, [1]))
    if call.layer.kind == "AdditiveAttention":
        return graph.op("ReduceSum", scaled_by(graph.op("Tanh", pairs)), [3], keepdims=0)
    return graph.op("Mul", graph.op("ReduceSum", graph.op("Tanh", scaled_by(pairs)), [3], keepdims=0), call.weight())
