"""Builds small standard ONNX models, rewrites them, and checks what every rewrite must keep."""

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.compiler.passes import rewrite
from vaikit.constraints import cpu_reasons
from vaikit.ir.analysis.shapes import infer_node
from vaikit.ir.export import to_standard_onnx
from vaikit.ir.matching import VIEWS
from vaikit.ir.metadata import layers_of
from vaikit.ir.nodes import constant_value, dpu_op, known_shape
from vaikit.ir.sessions import plain_session
from vaikit.partition import describe, partition
from vaikit.records import PlacedSubgraph, Rewrite

B4096 = Target.from_fingerprint(0x101000056010407)
B2304 = Target.from_fingerprint(0x101000056010405)
B512 = Target.from_fingerprint(0x101000056010200)
WITHOUT_LEAKY_RELU = Target.from_fingerprint(0x101000007010407)


class Net:
    """`net.Relu(x)` appends a node. A list becomes an int64 constant, and a number or an array a float32 one."""

    def __init__(self, seed=0):
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 17}, name="net")
        self.random = np.random.default_rng(seed)

    def __getattr__(self, op_type):
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return functools.partial(self.node, op_type)

    def input(self, *shape, dtype=ir.DataType.FLOAT):
        self.graph.inputs.append(ir.val(f"x{len(self.graph.inputs)}", dtype, shape))
        return self.graph.inputs[-1]

    def array(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def weights(self, *shape):
        return self.array(*shape) / np.sqrt(np.prod(shape[1:]), dtype=np.float32)

    def node(self, op_type, *inputs, name=None, outputs=1, **attributes):
        name = name or f"{op_type}_{len(self.graph)}"
        node = ir.node(op_type, [self._value(item) for item in inputs], attributes, num_outputs=outputs, name=name)
        for index, value in enumerate(node.outputs):
            value.name = f"{name}:{index}"
        self.graph.append(node)
        infer_node(node)
        return node.outputs[0] if outputs == 1 else node.outputs

    def _value(self, item):
        if item is None or isinstance(item, ir.Value):
            return item
        is_integer = isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.dtype.kind == "i")
        value = constant_value(
            np.array(item, np.int64 if is_integer else np.float32), f"c{len(self.graph.initializers)}"
        )
        self.graph.register_initializer(value)
        return value

    def conv(self, x, channels=None, kernel=1, group=1, **attributes):
        """On a channels-first tensor."""
        channels = channels or x.shape[1]
        kernel = [kernel] * (len(x.shape) - 2) if isinstance(kernel, int) else kernel
        weights = self.weights(channels, x.shape[1] // group, *kernel)
        return self.Conv(x, weights, self.array(channels) / 4, group=group, **attributes)

    def dense(self, x, units=None, **attributes):
        units = units or x.shape[-1]
        return self.Add(self.MatMul(x, self.weights(units, x.shape[-1]).T, **attributes), self.array(units) / 4)

    def batch_norm(self, x):
        gamma, beta, mean = self.array(3, x.shape[1])
        return self.BatchNormalization(x, gamma, beta, mean, self.random.uniform(0.5, 2, x.shape[1]))

    def channels_first(self, x):
        return self.Transpose(x, perm=[0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])

    def channels_last(self, x):
        return self.Transpose(x, perm=[0, *range(2, len(x.shape)), 1])

    def model(self, *outputs):
        self.graph.outputs.extend(outputs)
        return ir.Model(self.graph, ir_version=8)


@dataclass
class Outcome:
    model: ir.Model
    rewrites: list[Rewrite]
    subgraphs: tuple[PlacedSubgraph, ...]
    error: float
    """The largest difference from the original model, as a share of an output's peak."""

    def nodes(self, device):
        return [node for part in self.subgraphs if part.device == device for node in part.nodes]

    @property
    def dpu_subgraphs(self):
        return sum(part.device == "DPU" for part in self.subgraphs)

    @property
    def dpu_ops(self):
        return [node.op for node in self.nodes("DPU") if node.op != "Reshape"]

    @property
    def cpu_ops(self):
        """Without the changes of layout at the edges of DPU subgraphs."""
        return [node.op for node in self.nodes("CPU") if node.op not in VIEWS]

    @property
    def is_one_subgraph(self):
        return self.dpu_subgraphs == 1 and not self.cpu_ops

    @property
    def fired(self):
        return {record.rule for record in self.rewrites}

    def reasons(self, op_type):
        return next(node.reasons for node in self.nodes("CPU") if node.op == op_type)


def rewritten(net, *outputs, target=B4096, tolerance=1e-4, feeds=None, **options):
    model = net.model(*outputs)
    feeds = feeds or {value.name: 2 * net.array(*known_shape(value)) for value in model.graph.inputs}
    names = [value.name for value in outputs]
    expected = plain_session(ir.to_proto(model)).run(None, feeds)

    rewrites = rewrite(model, target, **options)
    _check_well_formed(model, target)
    assert [value.name for value in model.graph.outputs] == names
    partition(model, target, cpu_layers=options.get("cpu_layers", ()))
    subgraphs = describe(model, target, cpu_layers=options.get("cpu_layers", ()))
    assert all(node.reasons for part in subgraphs if part.device == "CPU" for node in part.nodes)

    results = plain_session(to_standard_onnx(model)).run(None, feeds)
    assert [result.shape for result in results] == [array.shape for array in expected]
    error = max(_error(result, array) for result, array in zip(results, expected, strict=True))
    assert error <= tolerance
    return Outcome(model, rewrites, subgraphs, error)


def _error(result, expected):
    return np.abs(np.subtract(result, expected, dtype=float)).max(initial=0) / np.abs(expected).max(initial=0.1)


def _check_well_formed(model, target):
    made = {*model.graph.inputs, *model.graph.initializers.values()}
    for node in model.graph:
        assert made.issuperset(filter(None, node.inputs)), f"{node.name} is out of order"
        assert layers_of(node)
        made.update(node.outputs)
        if dpu_op(node) is not None:
            assert not cpu_reasons(node, target)
            assert dpu_op(node).output_shape([known_shape(value) for value in node.inputs]) == node.outputs[0].shape
    assert len({value.name for value in made}) == len(made)


def kept_on_dpu(*arguments, **options):
    outcome = between_convolutions(*arguments, **options)
    assert outcome.is_one_subgraph
    return outcome


def between_convolutions(middle, shape=(1, 8, 8, 6), *, padded=True, **options):
    """Rewrites Conv, `middle(net, x)`, Conv, with channels first."""
    net = Net()
    x = middle(net, net.conv(net.input(*shape)))
    return rewritten(net, net.conv(x, 4, 3, auto_pad="SAME_UPPER") if padded else net.conv(x, 4), **options)
