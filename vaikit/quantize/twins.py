"""Gives the noisiest activations a ninth bit, by computing their channels twice.

A channel and its twin are rounded half a step apart, and the next layer reads their mean, whose step is half as large.
In float that changes nothing. It pays in the first layers of trained networks, whose few channels have long tails.
"""

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.cost.dpu import operator_cycles
from vaikit.errors import DataError
from vaikit.ir import ops
from vaikit.ir.interface import interface_of
from vaikit.ir.nodes import constant_value, known_shape, position_of, real_constant
from vaikit.quantize.comparison import Noise
from vaikit.quantize.network import DpuLayer, DpuNetwork, channels_of, give_constants_one_reader, only_reader
from vaikit.quantize.profile import Profile, profile_network
from vaikit.quantize.runs import Stream
from vaikit.quantize.saturation import felt
from vaikit.quantize.statistics import Calibration
from vaikit.quantize.widths import fits_twice
from vaikit.reference import FloatExecutor
from vaikit.reference.executors import Feeds

_KEY = "vaikit.twins"
_SAMPLES = 3
_FEWEST_LAYERS = 12
# The profile takes rounding noise to be white, which it is not in a picture's flat areas. So it only names suspects,
# to which the first layers are added, and their harm is measured.
_FIRST_SUSPECTS, _OTHER_SUSPECTS = 3, 3
# A tensor gets twins if it makes this share of all noise, and they remove this many times the share of cycles they add.
_LEAST_SHARE, _LEAST_RETURN = 0.12, 1.5
_MOST_ADDED_CYCLES = 0.15


@dataclass(frozen=True)
class _Passage:
    """A convolution's result passes through layers that keep its channels apart, and only convolutions read it then."""

    layers: tuple[DpuLayer, ...]
    readers: tuple[DpuLayer, ...]


def offsets_of(value: ir.Value) -> np.ndarray:
    """Returns what is to be added to each channel before it is rounded, in steps."""
    originals, offsets = json.loads(value.metadata_props.get(_KEY, "[]")), np.zeros(channels_of(value), np.float32)
    offsets[originals], offsets[len(offsets) - len(originals) :] = -0.25, 0.25
    return offsets


def add_twin_channels(model: ir.Model, samples: Iterable[Feeds], target: Target) -> None:
    """Rewrites a partitioned float model in place. A few samples show where its rounding noise will come from."""
    give_constants_one_reader(model, model.graph)
    network = DpuNetwork(model.graph)
    layers = {layer.node: layer for layer in network.layers}
    passages = [passage for layer in network.layers if (passage := _passage(layer, layers, target))]
    if not passages or len(network.layers) < _FEWEST_LAYERS or interface_of(model).states:
        return
    executor, few = FloatExecutor(model), list(itertools.islice(samples, _SAMPLES))
    try:
        profile = _profile(executor, network, few)
    except DataError:  # The quantizer meets this too, and deals with it.
        return

    def modelled(passage: _Passage) -> np.ndarray:
        made = profile[passage.layers[-1].output]
        return made.cost * np.square(made.reach)

    others = sorted(passages[_FIRST_SUSPECTS:], key=lambda passage: -modelled(passage).sum())
    suspects = [*passages[:_FIRST_SUSPECTS], *others[:_OTHER_SUSPECTS]]
    roundings = [set(network.values), *({each.layers[0].output} for each in suspects)]
    total, *harms = _harms(executor, network, profile, few, roundings)
    cycles, lanes = sum(operator_cycles(node, target) for node in layers), target.channel_parallel
    budget = _MOST_ADDED_CYCLES * cycles
    for harm, passage in sorted(zip(harms, suspects, strict=True), key=lambda pair: -pair[0]):
        if not harm > _LEAST_SHARE * total:
            break
        shares = modelled(passage) / modelled(passage).sum() * harm / total
        own_cycles = sum(operator_cycles(layer.node, target) for layer in (*passage.layers, *passage.readers))
        group_cycles = own_cycles / math.ceil(len(shares) / lanes)
        # One instruction computes a whole group of channels, so twins come a group at a time, the noisiest first.
        chosen: list[int] = []
        for group in np.split(np.argsort(-shares), range(lanes, len(shares), lanes)):
            if group_cycles <= budget and 0.75 * shares[group].sum() >= _LEAST_RETURN * group_cycles / cycles:
                chosen += group.tolist()
                budget -= group_cycles
        if chosen:
            _duplicate(passage, chosen)


def _passage(first: DpuLayer, layers: dict[ir.Node, DpuLayer], target: Target) -> _Passage | None:
    def is_free(layer: DpuLayer) -> bool:
        is_unpinned = all(position_of(value) is None for value in (*layer.inputs, layer.output))
        return isinstance(layer.op, ops.Conv) and is_unpinned and not layer.keeps_scales

    chain = [first]
    while (node := only_reader(chain[-1].output)) in layers and isinstance(
        layers[node].op, ops.Pointwise | ops.MaxPool
    ):
        chain.append(layers[node])
    readers = chain[-1].output.consumers()
    if chain[-1].output.is_graph_output() or not is_free(first) or not all(node in layers for node in readers):
        return None
    passage = _Passage(tuple(chain), tuple(layers[node] for node in readers))
    return passage if all(is_free(layer) and fits_twice(layer, target) for layer in passage.readers) else None


def _profile(executor: FloatExecutor, network: DpuNetwork, samples: Sequence[Feeds]) -> Profile:
    calibration = Calibration(network)
    calibration.samples = len(samples)
    for feeds in samples:
        Stream(executor).run([feeds], calibration.observe)
    calibration.ignore_flat_tails(network)
    return profile_network(network, calibration)


def _harms(
    executor: FloatExecutor,
    network: DpuNetwork,
    profile: Profile,
    samples: Sequence[Feeds],
    roundings: list[set[ir.Value]],
) -> list[float]:
    """Returns the relative error at the DPU's outputs from rounding each set of tensors, with ideal channel scales."""
    exits = list(filter(network.leaves_dpu, network.maker))

    def run(feeds: Feeds, rounded: set[ir.Value]) -> dict[ir.Value, np.ndarray]:
        values, results = executor.start([feeds]), dict[ir.Value, np.ndarray]()
        for made in executor.steps(values, 1):
            for value in rounded.intersection(made).difference(exits):
                step = (profile[value].reach / 127).astype(np.float32)
                values[value] = np.rint(np.asarray(values[value]) / step) * step
            results |= {value: felt(value, np.asarray(values[value])) for value in made if value in exits}
            if len(results) == len(exits):
                break
        return results

    noises = [{value: Noise() for value in exits} for _ in roundings]
    for feeds in samples:
        exact = run(feeds, set())
        for rounded, by_exit in zip(roundings, noises, strict=True):
            for value, found in run(feeds, rounded).items():
                by_exit[value].add(exact[value], found)
    return [sum(noise.ratio for noise in by_exit.values()) for by_exit in noises]


def _duplicate(passage: _Passage, originals: list[int]) -> None:
    first = passage.layers[0]
    order = [*range(channels_of(first.output)), *originals]
    for constant in first.inputs[1:]:
        _set_constant(constant, real_constant(constant)[order])
    for layer in passage.layers:
        layer.output.shape = ir.Shape((*known_shape(layer.output)[:3], len(order)))
    first.output.metadata_props[_KEY] = json.dumps(originals)
    for reader in passage.readers:
        shares = np.float32(1) / np.bincount(order)[order].astype(np.float32)
        _set_constant(reader.inputs[1], real_constant(reader.inputs[1])[..., order] * shares)


def _set_constant(value: ir.Value, array: np.ndarray) -> None:
    new = constant_value(np.ascontiguousarray(array), value.name)
    value.const_value, value.shape = new.const_value, new.shape
