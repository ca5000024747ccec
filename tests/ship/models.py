"""Small model files, built without TensorFlow."""

import numpy as np
import onnx
import onnx_ir as ir

from tests.graph.building import parse, random
from vaikit.ir.interface import Interface, Port, State, set_interface
from vaikit.ir.storage import save_model


def write(path, text, **constants):
    onnx.save(parse(text, **constants), path)
    return path


def weights(*shape, seed):
    return random(*shape, seed=seed) / np.float32(np.sqrt(np.prod(shape[1:])))


def images(count, seed=0):
    return np.random.default_rng(seed).uniform(0, 1, (count, 3, 12, 12)).astype(np.float32)


def classifier(path, seed=0):
    """One DPU subgraph and a trailing softmax."""
    text = """net (float[N,3,12,12] image) => (float[N,5] classes) {
        [conv] a = Conv<pads=[1,1,1,1]>(image, w1)
        b = Relu(a)
        c = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b)
        d = Flatten(c)
        [head] e = Gemm<transB=1>(d, w2)
        classes = Softmax(e)
    }"""
    return write(path, text, w1=weights(8, 3, 3, 3, seed=seed), w2=weights(5, 288, seed=seed + 1))


def mixed(path):
    """Two inputs, outputs out of alphabetical order, and the CPU between two DPU subgraphs."""
    text = """net (float[N,6,16] left, float[N,6,16] right) => (float[N,6,4] scores, float[N,6,16] keys) {
        q = MatMul(left, w1)
        keys = MatMul(right, w2)
        t = Transpose<perm=[0,2,1]>(keys)
        [product] p = MatMul(q, t)
        [squash] s = Sigmoid(p)
        scores = MatMul(s, w3)
    }"""
    return write(path, text, w1=weights(16, 16, seed=1) / 2, w2=weights(16, 16, seed=2), w3=weights(6, 4, seed=3))


def mixed_inputs(count, seed=0):
    return {"left": random(count, 6, 16, seed=seed), "right": random(count, 6, 16, seed=seed + 1)}


def gated(path):
    """A sigmoid between two convolutions, which becomes a circuit."""
    text = """net (float[1,3,12,12] image) => (float[1,4,12,12] y) {
        a = Conv(image, w1)
        [gate] b = Sigmoid(a)
        y = Conv(b, w2)
    }"""
    return write(path, text, w1=weights(8, 3, 1, 1, seed=1), w2=weights(4, 8, 1, 1, seed=2))


def sequence(path):
    text = """net (float[N,T,8] frames) => (float[N,T,4] y) {
        a = MatMul(frames, w)
        y = Relu(a)
    }"""
    return write(path, text, w=weights(8, 4, seed=1))


def cpu_only(path):
    return write(path, "net (float[N,4] x) => (float[N,4] y) { [wave] y = Sin(x) }")


def custom(path):
    """It needs --bind for the node `twist`."""
    text = """net (float[1,8] x) => (float[1,4] y) {
        a = MatMul(x, w)
        [twist] y = custom.Twist(a)
    }"""
    return write(path, text, w=weights(8, 4, seed=1))


def custom_in_a_branch(path):
    text = """net (float[1,8] x, bool wanted) => (float[1,4] y) {
        a = MatMul(x, w)
        y = If(wanted) <
            then_branch = yes () => (float[1,4] b) { [twist] b = custom.Twist(a) },
            else_branch = no () => (float[1,4] c) { c = Neg(a) }
        >
    }"""
    return write(path, text, w=weights(8, 4, seed=1))


def _stored(path, text, interface, **constants):
    model = ir.from_proto(parse(text, **constants))
    del model.opset_imports["custom"]
    set_interface(model, interface)
    save_model(model, path)
    return path


def accumulator(path):
    """Gives the running sum of a projection."""
    text = """net (float[1,8] x, float[1,4] before) => (float[1,4] total, float[1,4] after) {
        a = MatMul(x, w)
        total = Sum(a, before)
        after = Identity(total)
    }"""
    ports = (Port("x", "float32", (1, 8), True),), (Port("total", "float32", (1, 4), True),)
    return _stored(path, text, Interface(*ports, (State("before", "after"),)), w=weights(8, 4, seed=1))


def fourier(path):
    text = "net (float[1,4,2] z) => (float[1,4,2] spectrum) { spectrum = DFT<axis=1>(z) }"
    ports = (Port("z", "complex64", (1, 4), True),), (Port("spectrum", "complex64", (1, 4), True),)
    return _stored(path, text, Interface(*ports))


def sqnr_db(exact, found):
    return 10 * np.log10(np.sum(np.square(exact)) / max(np.sum(np.square(found - exact)), 1e-30))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}
