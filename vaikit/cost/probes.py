"""Each of the host's rates is measured by one small model, which does little but that kind of work."""

import math
from dataclasses import dataclass

import numpy as np
import onnx
from numpy.typing import ArrayLike

from vaikit.ir.nodes import IR_VERSION, OPSET
from vaikit.ir.ops import Shape

_IMAGE = (1, 32, 96, 96)
_VALUES = math.prod(_IMAGE)
_BLOCKS, _NODES_IN_A_BLOCK, _ITERATIONS = 20, 10, 200
# One empty session, run again and again, takes this share of a step, which also has the runtime's Python and finds
# the caches filled by other steps.
_SHARE_OF_A_STEP = 1 / 3

# A chain of one operator would keep its code in the cache, and start twice as fast as the nodes of a real model do.
_BLOCK = """
    a{i} = MatMul(x{i}, c0)  b{i} = ReduceMean<axes = [1]>(a{i})  d{i} = Sub(a{i}, b{i})  e{i} = Slice(d{i}, c1, c2, c1)
    f{i} = Concat<axis = 1>(e{i}, e{i})  g{i} = Reshape(f{i}, c3)  h{i} = Transpose(g{i})  k{i} = Mul(h{i}, g{i})
    m{i} = Flatten<axis = 0>(k{i})  x{after} = Softmax(m{i})
"""
_LOOP = """Loop(c0, c1, x) <body =
    body (int64 i, bool go, float[1,16] a) => (bool on, float[1,16] b) { on = Identity(go) b = Neg(a) }>"""


@dataclass(frozen=True)
class HostProbe:
    """The field `rate` of `HostCosts` is the model's time in nanoseconds, divided by `units`."""

    rate: str
    model: bytes
    inputs: dict[str, Shape]
    """The inputs are float32, and any values between 0.5 and 1.5 will do."""
    units: float


def host_probes() -> list[HostProbe]:
    rows, row, same = (512, _VALUES // 512), _weights(_VALUES // 512), "pads = [1, 1, 1, 1]"
    blocks = "".join(_BLOCK.format(i=index, after=index + 1) for index in range(_BLOCKS))
    chain = f"x0 = Neg(x) {blocks} y = Neg(x{_BLOCKS})"
    conv, resize = f"y = Conv<{same}>(x, c0)", 'y = Resize<mode = "linear">(x, , c0)'
    return [
        _probe("step_ns", _SHARE_OF_A_STEP, (1,), "y = Neg(x)"),
        _probe("node_ns", _NODES_IN_A_BLOCK * _BLOCKS + 2, (1, 16), chain, _weights(16, 16), [1], [9], [4, 4]),
        _probe("iteration_ns", _ITERATIONS, (1, 16), f"y = {_LOOP}", _ITERATIONS, True),
        _probe("conv_mac_ns", 64 * 64 * 9 * 32 * 32, (1, 64, 32, 32), conv, _weights(64, 64, 3, 3)),
        _probe("matmul_mac_ns", 256**3, (256, 256), "y = MatMul(x, c0)", _weights(256, 256)),
        _probe("depthwise_mac_ns", 9 * _VALUES, _IMAGE, f"y = Conv<group = 32, {same}>(x, c0)", _weights(32, 1, 3, 3)),
        _probe("unfold_ns", 9 * _VALUES, _IMAGE, conv, _weights(2, 32, 3, 3)),
        _probe("weight_ns", 1024 * 1024, (1, 1024), "y = MatMul(x, c0)", _weights(1024, 1024)),
        _probe("stream_ns", 2 * _VALUES, _IMAGE, "y = Mul(x, c0)", np.float32(3)),
        _probe("memory_ns", 2 << 22, (1 << 22,), "y = Mul(x, c0)", np.float32(3)),
        _probe("transpose_ns", _VALUES, _IMAGE, "y = Transpose<perm = [0, 2, 3, 1]>(x)"),
        _probe("shuffle_ns", _VALUES, _IMAGE, "y = Transpose<perm = [0, 3, 2, 1]>(x)"),
        _probe("reduction_ns", _VALUES, rows, "y = ReduceMean<axes = [1]>(x)"),
        _probe("curve_ns", _VALUES, _IMAGE, "y = Sigmoid(x)"),
        _probe("function_ns", _VALUES, _IMAGE, "y = Pow(x, c0)", np.float32(0.7)),
        _probe("softmax_ns", _VALUES, rows, "y = Softmax(x)"),
        _probe("normalization_ns", _VALUES, rows, "y = LayerNormalization(x, c0, c1)", row, row),
        _probe("interpolation_ns", _VALUES, (1, 32, 48, 48), resize, np.array([1, 1, 2, 2], np.float32)),
        _probe("gather_ns", _VALUES // 2, (_VALUES // 2, 2), "y = Gather<axis = 1>(x, c0)", [1]),
        _probe("pool_tap_ns", 9 * _VALUES, _IMAGE, f"y = MaxPool<kernel_shape = [3, 3], {same}>(x)"),
        _probe("fft_mac_ns", 32 * 2 * 512 * 9, (32, 512, 1), "y = DFT<onesided = 1>(x)"),
    ]


def _weights(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _probe(rate: str, units: float, shape: Shape, nodes: str, *constants: ArrayLike) -> HostProbe:
    """The nodes, in ONNX's text form, make `y` from `x` and from the constants `c0`, `c1` and so on."""
    header = f'<ir_version: {IR_VERSION}, opset_import: ["": {OPSET}]>'
    model = onnx.parser.parse_model(f"{header} {rate} (float{list(shape)} x) => (float[] y) {{ {nodes} }}")
    for index, array in enumerate(constants):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), f"c{index}"))
    return HostProbe(rate, model.SerializeToString(), {"x": shape}, units)
