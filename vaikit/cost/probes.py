"""Each of the host's rates is measured by one small model, which does little but that kind of work."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from vaikit.ir.nodes import IR_VERSION, OPSET
from vaikit.ir.ops import Shape

_IMAGE = (1, 32, 96, 96)
_VALUES = math.prod(_IMAGE)
_BLOCKS, _ITERATIONS = 20, 200
# One empty session, run again and again, takes this share of a step, which also has the runtime's Python and finds
# the caches filled by other steps.
_SHARE_OF_A_STEP = 1 / 3

# A chain of one operator would keep its code in the cache, and start twice as fast as the nodes of a real model do.
_BLOCK = """
    a{i} = MatMul(x{i}, c0)  b{i} = ReduceMean<axes = [1]>(a{i})  d{i} = Sub(a{i}, b{i})  e{i} = Slice(d{i}, c1, c2, c1)
    f{i} = Concat<axis = 1>(e{i}, e{i})  g{i} = Reshape(f{i}, c3)  h{i} = Transpose(g{i})  k{i} = Mul(h{i}, g{i})
    m{i} = Flatten<axis = 0>(k{i})  x{after} = Softmax(m{i})
"""


@dataclass(frozen=True)
class HostProbe:
    """The field `rate` of `HostCosts` is the model's time in nanoseconds, divided by `units`."""

    rate: str
    model: bytes
    inputs: dict[str, Shape]
    """The inputs are float32, and any values between 0.5 and 1.5 will do."""
    units: float


def host_probes() -> list[HostProbe]:
    rows, same = (512, _VALUES // 512), {"pads": [1] * 4}
    return [
        _probe("step_ns", _SHARE_OF_A_STEP, (1,), [helper.make_node("Neg", ["x"], ["y"])]),
        _small_nodes(),
        _probe("iteration_ns", _ITERATIONS, (1, 16), _loop(), [np.array(_ITERATIONS), np.array(True)]),
        _one("conv_mac_ns", 64 * 64 * 9 * 32 * 32, "Conv", (1, 64, 32, 32), _weights(64, 64, 3, 3), **same),
        _one("matmul_mac_ns", 256**3, "MatMul", (256, 256), _weights(256, 256)),
        _one("depthwise_mac_ns", 9 * _VALUES, "Conv", _IMAGE, _weights(32, 1, 3, 3), group=32, **same),
        _one("unfold_ns", 9 * _VALUES, "Conv", _IMAGE, _weights(2, 32, 3, 3), **same),
        _one("weight_ns", 1024 * 1024, "MatMul", (1, 1024), _weights(1024, 1024)),
        _one("stream_ns", 2 * _VALUES, "Mul", _IMAGE, np.float32(3)),
        _one("memory_ns", 2 << 22, "Mul", (1 << 22,), np.float32(3)),
        _one("transpose_ns", _VALUES, "Transpose", _IMAGE, perm=[0, 2, 3, 1]),
        _one("shuffle_ns", _VALUES, "Transpose", _IMAGE, perm=[0, 3, 2, 1]),
        _one("reduction_ns", _VALUES, "ReduceMean", rows, axes=[1]),
        _one("curve_ns", _VALUES, "Sigmoid", _IMAGE),
        _one("function_ns", _VALUES, "Pow", _IMAGE, np.float32(0.7)),
        _one("softmax_ns", _VALUES, "Softmax", rows),
        _one("normalization_ns", _VALUES, "LayerNormalization", rows, _weights(rows[1]), _weights(rows[1])),
        _one("interpolation_ns", _VALUES, "Resize", (1, 32, 48, 48), None, np.array([1, 1, 2, 2], "f"), mode="linear"),
        _one("gather_ns", _VALUES // 2, "Gather", (_VALUES // 2, 2), np.array([1]), axis=1),
        _one("pool_tap_ns", 9 * _VALUES, "MaxPool", _IMAGE, kernel_shape=[3, 3], **same),
        _one("fft_mac_ns", 32 * 2 * 512 * 9, "DFT", (32, 512, 1), onesided=1),
    ]


def _weights(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _one(rate: str, units: int, op_type: str, shape: Shape, *constants: Any, **attributes: Any) -> HostProbe:
    names = ["" if array is None else f"c{index}" for index, array in enumerate(constants)]
    return _probe(rate, units, shape, [helper.make_node(op_type, ["x", *names], ["y"], **attributes)], constants)


def _small_nodes() -> HostProbe:
    blocks = "".join(_BLOCK.format(i=index, after=index + 1) for index in range(_BLOCKS))
    nodes = onnx.parser.parse_graph(f"chain () => () {{ x0 = Neg(x) {blocks} y = Neg(x{_BLOCKS}) }}").node
    return _probe("node_ns", len(nodes), (1, 16), list(nodes), [_weights(16, 16), [1], [9], [4, 4]])


def _loop() -> list[onnx.NodeProto]:
    body = onnx.parser.parse_graph(
        "body (int64 i, bool go, float[1,16] a) => (bool on, float[1,16] b) { on = Identity(go) b = Neg(a) }"
    )
    return [helper.make_node("Loop", ["c0", "c1", "x"], ["y"], body=body)]


def _probe(rate: str, units: float, shape: Shape, nodes: list[onnx.NodeProto], constants: Any = ()) -> HostProbe:
    stored = [
        numpy_helper.from_array(np.asarray(array), f"c{index}")
        for index, array in enumerate(constants)
        if array is not None
    ]
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, size) for name, size in (("x", shape), ("y", None))
    )
    graph = helper.make_graph(nodes, rate, [x], [y], stored)
    model = helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)])
    return HostProbe(rate, model.SerializeToString(), {"x": shape}, units)
