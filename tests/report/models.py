"""Model files whose reports fill every part of the page."""

import numpy as np
import onnx_ir as ir

from tests.ship.models import weights, write

_BLOCK = """
    ["{p}/attention_norm"] {v}n = LayerNormalization({x}, gain, shift)
    ["{p}/query"] {v}q = MatMul({v}n, {v}wq)
    ["{p}/key"] {v}k = MatMul({v}n, {v}wk)
    ["{p}/value"] {v}v = MatMul({v}n, {v}wv)
    ["{p}/query_heads"] {v}q1 = Reshape({v}q, heads)
    ["{p}/key_heads"] {v}k1 = Reshape({v}k, heads)
    ["{p}/value_heads"] {v}v1 = Reshape({v}v, heads)
    ["{p}/query_order"] {v}q2 = Transpose<perm=[0,2,1,3]>({v}q1)
    ["{p}/key_order"] {v}k2 = Transpose<perm=[0,2,3,1]>({v}k1)
    ["{p}/value_order"] {v}v2 = Transpose<perm=[0,2,1,3]>({v}v1)
    ["{p}/scores"] {v}s = MatMul({v}q2, {v}k2)
    ["{p}/softmax"] {v}w = Softmax({v}s)
    ["{p}/context"] {v}c = MatMul({v}w, {v}v2)
    ["{p}/context_order"] {v}c1 = Transpose<perm=[0,2,1,3]>({v}c)
    ["{p}/join_heads"] {v}c2 = Reshape({v}c1, joined)
    ["{p}/projection"] {v}o = MatMul({v}c2, {v}wo)
    ["{p}/attention_add"] {v}r = Add({x}, {v}o)
    ["{p}/feed_norm"] {v}m = LayerNormalization({v}r, gain, shift)
    ["{p}/expand"] {v}e = MatMul({v}m, {v}we)
    ["{p}/gate"] {v}g = Sigmoid({v}e)
    ["{p}/swish"] {v}a = Mul({v}e, {v}g)
    ["{p}/contract"] {v}f = MatMul({v}a, {v}wf)
    ["{p}/feed_add"] {v}y = Add({v}r, {v}f)
"""


def transformer(path, blocks, length=64, width=128, heads=4):
    """An encoder that crosses between the DPU and the CPU eight times in each block."""
    constants = {
        "gain": np.ones(width, np.float32),
        "shift": np.zeros(width, np.float32),
        "heads": np.array([1, length, heads, width // heads]),
        "joined": np.array([1, length, width]),
    }
    shapes = dict.fromkeys("qkvo", (width, width)) | {"e": (width, 4 * width), "f": (4 * width, width)}
    body, last = "", "tokens"
    for block in range(blocks):
        body += _BLOCK.format(p=f"block{block}", v=f"b{block}", x=last)
        last = f"b{block}y"
        for role, shape in shapes.items():
            constants[f"b{block}w{role}"] = weights(*shape, seed=len(constants)) / 3
    port = f"float[1,{length},{width}]"
    body += f"[final_norm] encoded = LayerNormalization({last}, gain, shift)"
    return write(path, f"net ({port} tokens) => ({port} encoded) {{ {body} }}", **constants)


def decoder(path):
    """Convolutions around a sigmoid, then a loop, then a tiny DPU subgraph."""
    text = """net (float[1,16,24,24] image) => (float[1,4] scores) {
        [stem] a = Conv<pads=[1,1,1,1]>(image, w1)
        [gate] b = Sigmoid(a)
        [body] c = Conv<pads=[1,1,1,1]>(b, w2)
        [body_relu] d = Relu(c)
        [pool] e = GlobalAveragePool(d)
        [flat] f = Flatten(e)
        [decoder] g = Loop(steps, going, f) <body = step (int64 i, bool more, float[1,16] state)
                => (bool again, float[1,16] next) {
            [recur] h = MatMul(state, w3)
            [squash] next = Tanh(h)
            again = Identity(more)
        }>
        [head] scores = MatMul(g, w4)
    }"""
    convolutions = {f"w{index}": weights(16, 16, 3, 3, seed=index) for index in (1, 2)}
    products = {"w3": weights(16, 16, seed=3), "w4": weights(16, 4, seed=4)}
    return write(path, text, steps=np.array(100), going=np.array(True), **convolutions, **products)


def renamed(path, rename):
    """Gives every node and tensor of a model file another name."""
    model = ir.load(path)
    for graph in model.graphs():
        for named in (*graph.inputs, *graph, *(value for node in graph for value in node.outputs)):
            named.name = rename(named.name or "")
    ir.save(model, path)
    return path
