"""Small partitioned models, and their error once quantized."""

import numpy as np

from tests.graph.building import Net, random
from vaikit.arch import Target
from vaikit.compiler.passes import rewrite
from vaikit.data import open_samples
from vaikit.ir import ops
from vaikit.ir.interface import Interface, Port, interface_of, set_interface
from vaikit.ir.nodes import static_shape
from vaikit.ir.subgraphs import dpu_graph, subgraphs
from vaikit.partition import partition
from vaikit.quantize import quantize
from vaikit.reference import FloatExecutor, QuantizedExecutor

B4096 = Target.from_fingerprint(0x101000056010407)


def conv(net, x, channels, kernel=1, activation="none", *, gain=1.0, name=None):
    """`gain` scales the output channels."""
    seed, gain = len(net.graph), np.broadcast_to(np.float32(gain), channels)
    weights = random(channels, kernel, kernel, x.shape[3], seed=seed) / np.float32(kernel * x.shape[3] ** 0.5)
    op = ops.Conv(pads=(kernel // 2,) * 4, activation=activation)
    return net.dpu(op, x, weights * gain[:, None, None, None], random(channels, seed=seed + 99) * gain / 4, name=name)


def finished(net, *outputs, states=(), rewritten=False):
    model = net.model(*outputs)
    hidden = {name for state in states for name in (state.input, state.output)}
    inputs, results = (
        tuple(Port(value.name, "float32", static_shape(value), True) for value in values if value.name not in hidden)
        for values in (model.graph.inputs, outputs)
    )
    set_interface(model, Interface(inputs, results, tuple(states)))
    if rewritten:
        rewrite(model, B4096)
    partition(model, B4096)
    return model


def classifier(classes=10):
    net = Net()
    x = conv(net, net.input(), 8, 3, "relu", name="features")
    x = net.dpu(ops.Reshape((1, 1, 128)), net.dpu(ops.MaxPool((2, 2), (2, 2)), x))
    return finished(net, net.dpu(ops.Reshape((classes,)), conv(net, x, classes, name="dense"), name="scores"))


def images(count=32, seed=1):
    return random(count, 8, 8, 4, seed=seed)


def quantized(model, data, **options):
    """A quantized copy, whose shifts are all legal, with what `quantize` returned."""
    copy = model.clone()
    accuracy, notes = quantize(copy, open_samples(data, interface_of(copy)), **options)
    graphs = [dpu_graph(part) for part in subgraphs(copy) if part.device == "DPU"]
    assert not [text for graph in graphs for step in graph.steps for text in step.shift_violations()]
    return copy, accuracy, notes


def outputs(executor, data):
    return next(iter(executor.run_many([{"x": sample[None]} for sample in data]).values()))[:, 0]


def decibels(exact, found):
    return 10 * np.log10(np.square(exact, dtype=float).sum() / np.square(found - exact, dtype=float).sum())


def held_out_sqnr(model, scale=1.0, **options):
    copy, _, _ = quantized(model, images(64) * np.float32(scale), **options)
    data = images(32, seed=2) * np.float32(scale)
    return decibels(outputs(FloatExecutor(model), data), outputs(QuantizedExecutor(copy), data))
