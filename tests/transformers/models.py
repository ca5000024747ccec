"""These tiny transformers have the outliers that training leaves: a few huge channels, and one huge token."""

import numpy as np
import onnx
import onnx_ir as ir

from vaikit.arch import resolve_target
from vaikit.frontends import ReadOptions, read_model
from vaikit.ir.builder import GraphBuilder
from vaikit.ir.sessions import plain_session
from vaikit.transforms.simplify import simplify
from vaikit.transforms.transformers.preparation import Preparation

WIDTH, HEADS, TOKENS = 64, 2, 24
HEAD = WIDTH // HEADS
TARGET = resolve_target("KV260")
SPELLINGS = {
    "pre_norm": {},
    "post_norm_gemm": {"post_norm": True, "gemm": True, "mask": "add"},
    "rms_fused": {"rms": True, "fused": True, "mask": "where"},
    "einsum": {"einsum": True},
}


def tokens(count, seed, length=TOKENS):
    x = np.random.default_rng(seed).normal(size=(count, length, WIDTH)).astype(np.float32)
    x[:, 0, 5] += 40
    return x


def sqnr(exact, found):
    return 10 * np.log10(np.square(exact).sum() / np.square(found - exact).sum())


def in_float(path, x):
    session = plain_session(onnx.load(path))
    return np.concatenate([session.run(None, {"x": each[None]})[0] for each in x])


def prepared(path, attention=False):
    """Returns the model with its constants at their defaults, and the names of the rules that fired."""
    model, _ = read_model(path, ReadOptions())
    simplify(model)
    return model, [each.rule for each in Preparation(model, TARGET, attention=attention, on_cpu={}).finish()]


class Transformer(GraphBuilder):
    def __init__(self, *, post_norm=False, rms=False, fused=False, gemm=False, mask=None, einsum=False, length=TOKENS):
        super().__init__(["x", "y"])
        self.random = np.random.default_rng(1)
        self.post_norm, self.rms, self.fused, self.gemm = post_norm, rms, fused, gemm
        self.mask, self.einsum, self.length = mask, einsum, length

    def dense(self, name, x, outputs, rows=1.0, columns=1.0):
        self.layer, inputs = name, x.shape[-1]
        weights = self.random.normal(size=(inputs, outputs)) / inputs**0.5 * np.reshape(rows, (-1, 1)) * columns
        bias = self.random.normal(size=outputs) / 4
        if not self.gemm:
            return self.op("Add", bias, self.op("MatMul", x, weights))
        product = self.op("Gemm", self.reshape(x, (-1, inputs)), weights.T * 2, bias, transB=1, alpha=0.5)
        return self.reshape(product, (1, -1, outputs))

    def norm(self, name, x, gain=1.0):
        self.layer, gain = name, self.random.uniform(0.5, 1.5, WIDTH) * gain
        if not self.rms:
            return self.op("LayerNormalization", x, gain, self.random.normal(size=WIDTH) / 4)
        root = self.op("Sqrt", self.op("Add", self.op("ReduceMean", self.op("Pow", x, 2.0), axes=[-1]), 1e-6))
        return self.op("Mul", gain, self.op("Mul", x, self.op("Reciprocal", root)))

    def attention(self, name, x, rows):
        if self.fused:
            parts = self.multi_op("Split", 3, self.dense(f"{name}_qkv", x, 3 * WIDTH, rows), axis=2)
        else:
            parts = [self.dense(f"{name}_{role}", x, WIDTH, rows) for role in "qkv"]
        self.layer = f"{name}_attention"
        q, k, v = (self.reshape(part, (1, -1, HEADS, HEAD)) for part in parts)
        if self.einsum:
            scores = self.op("Einsum", k, self.op("Mul", q, HEAD**-0.5), equation="bkhd,bqhd->bhqk")
        else:
            scores = self.op("MatMul", self.transpose(q, (0, 2, 1, 3)), self.transpose(k, (0, 2, 3, 1)))
            scores = self.op("Div", scores, HEAD**0.5)
        earlier = np.tri(self.length, dtype=bool)
        if self.mask == "where":
            scores = self.op("Where", earlier, scores, np.finfo(np.float32).min)
        elif self.mask == "add":
            earlier[3] = False  # This row is masked throughout, which PyTorch's exporters turn into zeros.
            scores = self.op("Add", scores, np.where(earlier, 0, -np.inf))
        weights = self.op("Softmax", scores)
        if self.mask == "add":
            weights = self.op("Where", self.op("IsNaN", weights), 0.0, weights)
        if self.einsum:
            mixed = self.op("Einsum", weights, v, equation="bhqk,bkhd->bqhd")
        else:
            mixed = self.transpose(self.op("MatMul", weights, self.transpose(v, (0, 2, 1, 3))), (0, 2, 1, 3))
        return self.dense(f"{name}_out", self.reshape(mixed, (1, -1, WIDTH)), WIDTH)

    def feed_forward(self, name, x, rows):
        loud = np.where(np.arange(2 * WIDTH) % 50 == 7, 60, 1)
        x = self.dense(f"{name}_up", x, 2 * WIDTH, rows, loud)
        self.layer = f"{name}_gelu"
        return self.dense(f"{name}_down", self.gelu(x), WIDTH, 1 / loud)

    def gelu(self, x):
        return self.op("Mul", self.op("Mul", 0.5, x), self.op("Sum", 1.0, self.op("Erf", self.op("Div", x, 2**0.5))))

    def tokenize(self):
        """Returns the model's input, and the tokens that are made of it."""
        given = ir.val("x", ir.DataType.FLOAT, (1, self.length, WIDTH))
        return given, given

    def save(self, path, blocks=2):
        given, x = self.tokenize()
        loud = np.where(np.arange(WIDTH) % 30 == 3, 50, 1)
        for block in range(blocks):
            for name, part in ((f"a{block}", self.attention), (f"f{block}", self.feed_forward)):
                normal = self.norm(f"{name}_norm", x, loud)
                change = part(name, normal, 1 / loud)
                x = self.op("Add", change, self.op("Mul", normal, 1 / loud) if self.post_norm else x)
        y = self.norm("last_norm", x)
        y.name = "y"
        ir.save(self.finish("transformer", [given], [y]), path)
        return path
