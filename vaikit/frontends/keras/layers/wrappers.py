"""Converts wrappers: TimeDistributed, and tensorflow-model-optimization's pruning and clustering."""

import dataclasses
import re
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.keras.call import LayerCall, handles, mask_of, with_mask
from vaikit.frontends.keras.network import Weight, leaves, lone_or_list
from vaikit.ir.builder import FLOAT, GraphBuilder, rank

_ROLE_ORDER = (
    "depthwise_kernel",
    "pointwise_kernel",
    "kernel",
    "recurrent_kernel",
    "bias",
    "gamma",
    "beta",
    "moving_mean",
    "moving_variance",
)


@handles("TimeDistributed", mask="own")
def time_distributed(call: LayerCall) -> ir.Value | list[ir.Value]:
    """The frames are folded into axis 0, so the inner layer appears once."""
    graph, inner, mask = call.graph, call.inner, call.mask
    call.ignore_all()
    given = leaves(call.argument(0, "inputs"))
    leading = graph.sizes(given[0])[:2]

    def fold(x: ir.Value) -> ir.Value:
        return graph.reshape(x, [graph.product(leading), *graph.sizes(x)[2:]])

    def unfold(x: ir.Value) -> ir.Value:
        return graph.reshape(x, [*leading, *graph.sizes(x)[1:]])

    def output_mask(y: ir.Value) -> ir.Value | None:
        if call.keras3:
            return None
        inner_mask = mask_of(y)
        return _any_step(graph, mask) if inner_mask is None else unfold(inner_mask)

    if inner.kind == "Dense" and not inner.custom:  # It works on the last axis anyway.
        return with_mask(graph, call.converter.apply(inner, given, {}), None if call.keras3 else mask)
    folded = [with_mask(graph, fold(x), fold(mask) if mask and rank(mask) > 2 else None) for x in given]
    results = leaves(call.converter.apply(inner, [lone_or_list(folded)], {}))
    return lone_or_list([with_mask(graph, unfold(y), output_mask(y)) for y in results])


def _any_step(graph: GraphBuilder, mask: ir.Value | None) -> ir.Value | None:
    """A frame counts if anything in it does."""
    if mask is None or rank(mask) == 2:
        return mask
    counted = graph.op("ReduceMax", graph.cast(mask, FLOAT), axes=list(range(2, rank(mask))), keepdims=0)
    return graph.op("Greater", counted, 0.0)


@handles("SpectralNormalization", "Addons>SpectralNormalization")
def spectral_normalization(call: LayerCall) -> ir.Value:
    """Training leaves the wrapped kernel normalised. The wrapper's own weight is a row vector."""
    call.ignore_all()
    own = re.compile(r"(.*/)?(vector_u|sn_u)(:0)?|vars/\d+")
    return call_wrapped(call, [weight for weight in call.layer.weights if not own.fullmatch(weight.name)])


def split_weights(call: LayerCall, bookkeeping: str) -> tuple[list[Weight], list[Weight]]:
    """Returns the wrapped layer's weights in their usual order, and the wrapper's own, whose roles match
    `bookkeeping`.
    """
    stored = call.layer.weights
    call.ignore_all()
    if any(weight.role.isdigit() for weight in stored):
        raise ModelError("a .keras file does not name this wrapper's weights. Save the model as .h5")
    own = [weight for weight in stored if re.fullmatch(bookkeeping, weight.role)]
    wrapped = [weight for weight in stored if weight not in own]
    roles = [weight.role for weight in wrapped]
    if len(set(roles)) == len(roles) and set(roles) <= set(_ROLE_ORDER):
        wrapped.sort(key=lambda weight: _ROLE_ORDER.index(weight.role))
    return wrapped, own


def call_wrapped(call: LayerCall, weights: list[Weight], **settings: Any) -> Any:
    changed = dataclasses.replace(call.inner, weights=weights, config={**call.inner.config, **settings})
    if changed.inner is not None and changed.kind == "TimeDistributed":
        changed.inner = dataclasses.replace(changed.inner, weights=weights)
    return call.converter.apply(changed, call.all_arguments(), call.kwargs)


def replaced(weight: Weight, array: np.ndarray) -> Weight:
    return Weight(weight.name, array.view)


@handles("PruneLowMagnitude", mask="own")
def pruned(call: LayerCall) -> Any:
    weights, own = split_weights(call, r"(mask|threshold)(_\d+)?|pruning_step")
    masks = [weight.read() for weight in own if weight.role.startswith("mask")]
    for index, weight in enumerate(weights):
        array = weight.read()
        if masks and masks[0].shape == array.shape:
            weights[index] = replaced(weight, array * masks.pop(0))
    if masks:
        raise ValueError("a pruning mask fits none of its weights")
    return call_wrapped(call, weights)


@handles("ClusterWeights", mask="own")
def clustered(call: LayerCall) -> Any:
    """Each weight becomes the nearest of its centroids."""
    stored = call.layer.weights
    if call.option("preserve_sparsity", False) or any("/" in w.name.partition("cluster_centroids_")[2] for w in stored):
        raise ModelError("vaikit does not read this kind of clustering. Apply tfmot's strip_clustering before saving")
    weights, own = split_weights(call, r"(cluster_centroids|pulling_indices)_.*")
    centroids = {weight.role.removeprefix("cluster_centroids_"): weight for weight in own}
    for index, weight in enumerate(weights):
        if weight.role in centroids:
            array = weight.read()
            candidates = centroids[weight.role].read().T  # A row of centroids for each channel, or one for all.
            nearest = np.broadcast_to(candidates[0], array.shape)
            for candidate in candidates[1:]:
                nearest = np.where(abs(candidate - array) < abs(nearest - array), candidate, nearest)
            weights[index] = replaced(weight, nearest)
    return call_wrapped(call, weights)
