"""Which channels can be scaled without changing the model, and which must share their scale."""

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.metadata import position_of
from vaikit.quantize.network import DpuLayer, DpuNetwork, channels_of

FIXED = 0


def channel_sources(layer: DpuLayer, index: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns pairs of (input channel, output channel) such that scaling the first scales the second alike.

    It returns None where the operator does not carry the scales of that input.
    """
    op, inputs, outputs = layer.op, channels_of(layer.inputs[index]), channels_of(layer.output)
    if isinstance(op, ops.Convolution | ops.HardSigmoid) or (isinstance(op, ops.Mul | ops.ChannelMul) and index):
        return None
    if isinstance(op, ops.BatchMatMul):
        return None
    if isinstance(op, ops.Pointwise):
        return (np.arange(inputs),) * 2 if op.is_gated else None
    if not isinstance(op, ops.Movement | ops.Pool | ops.Add | ops.Mul | ops.ChannelMul):
        raise NotImplementedError(f"It is not known whether {op} carries channel scales")
    if isinstance(op, ops.Slice):
        return np.arange(op.starts[2], op.ends[2]), np.arange(outputs)
    if isinstance(op, ops.Concat) and op.axis == 3:
        return np.arange(inputs), np.arange(inputs) + sum(map(channels_of, layer.inputs[:index]))
    if max(inputs, outputs) % min(inputs, outputs):
        return None
    both = np.arange(max(inputs, outputs))
    return both % inputs, both % outputs


def connected(count: int, pairs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Returns, for each of `count` items, the lowest item that a chain of pairs joins it to."""
    roots = np.arange(count)
    first, second = (np.concatenate([[0], *(pair[side] for pair in pairs)]) for side in (0, 1))
    while (roots[first] != roots[second]).any():
        ends = roots[first], roots[second]
        np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots


def scale_numbers(network: DpuNetwork) -> dict[ir.Value, np.ndarray]:
    """Returns, for each channel of each tensor, the number of its scale. Scale FIXED must stay 1."""
    numbers, count = {}, FIXED + 1
    for value in network.values:
        numbers[value] = np.arange(count, count + channels_of(value))
        count += channels_of(value)
    fixed = [*network.entries, *network.exits, *(value for value in network.maker if position_of(value) is not None)]
    pairs = []
    for layer in network.layers:
        if layer.is_convolution:
            fixed += [layer.inputs[0], layer.output] if layer.keeps_scales else []
            continue
        for index, value in enumerate(layer.inputs):
            sources = channel_sources(layer, index)
            is_factor = isinstance(layer.op, ops.Mul | ops.ChannelMul) and index == 1
            if sources is None:
                fixed += [value] if is_factor else [value, layer.output]
            else:
                read = numbers[value][sources[0]] if value in numbers else np.full_like(sources[0], FIXED)
                pairs.append((read, numbers[layer.output][sources[1]]))
    pairs += [(numbers[value], np.full_like(numbers[value], FIXED)) for value in fixed if value in numbers]
    compact = np.unique(connected(count, pairs), return_inverse=True)[1]
    return {value: compact[own] for value, own in numbers.items()}
