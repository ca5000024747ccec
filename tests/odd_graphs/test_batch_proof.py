"""The proof of independence is sound on graphs that move the batch anywhere, and work along any axis."""

import contextlib

import numpy as np
import pytest

from tests.graph.building import read, run
from tests.odd_graphs.onnx_graphs import GraphMaker, InvalidNode
from vaikit.ir.interface import interface_of

BATCH = 4


class Shuffler(GraphMaker):
    def size(self, x, axis):
        return self.op("Gather", self.op("Shape", x), [axis])

    def step(self, x):
        shape = self.arrays[x].shape
        rank = len(shape)
        axis, other = self.between(0, rank - 1), self.pick(self.images)
        order = self.random.permutation(rank).tolist()
        sizes = [
            self.pick([self.size(x, each), self.size(x, each), [shape[each] if shape[each] % BATCH else -1]])
            for each in order
        ]
        merged = [self.size(x, each) if each != axis else [-1] for each in range(rank) if each != axis + 1]
        steps = [
            lambda: self.op("Transpose", x, perm=order),
            lambda: self.op("Transpose", x, perm=order),
            lambda: self.op("Reshape", x, self.op("Concat", *self.pick([sizes, merged, merged]), axis=0)),
            lambda: self.op("Reshape", x, self.op("Shape", other)),
            lambda: self.op("Flatten", x, axis=axis),
            lambda: self.op("Unsqueeze", x, [axis]),
            lambda: self.op("Softmax", x, axis=self.axis(axis, rank)),
            lambda: self.op("CumSum", x, self.axis(axis, rank)),
            lambda: self.op("ReduceSum", x, [self.axis(axis, rank)], keepdims=self.between(0, 1)),
            lambda: self.op(self.pick(["Add", "Mul", "MatMul"]), x, other),
            lambda: self.op("MatMul", *[x, self.random.standard_normal((3, 3))][:: self.pick([1, -1])]),
            lambda: self.op("Concat", x, other, axis=axis),
            lambda: self.op("Gather", x, self.pick([0, [1, 0]]), axis=axis),
            lambda: self.op("Slice", x, [self.between(0, 1)], self.pick([[99], self.size(other, 0)]), [axis]),
            lambda: self.op("Tile", x, [1 + (each == axis) for each in range(rank)]),
            lambda: self.op("Expand", x, self.op("Shape", other)),
            lambda: self.op("Div", x, self.op("Cast", self.size(x, axis), to=1)),
        ]
        return self.pick(steps)()

    def make(self):
        self.arrays["x"], self.images = self.random.standard_normal((BATCH, 3, 2, 3)).astype(np.float32), ["x"]
        while len(self.images) < 5:
            with contextlib.suppress(InvalidNode):
                if self.arrays[y := self.step(self.images[-1])].ndim:
                    self.images.append(y)
        # A transpose or a reshape at the end brings the samples back to the front, or something that looks like them.
        y, shape = self.images[-1], self.arrays[self.images[-1]].shape
        first = shape.index(BATCH) if BATCH in shape else 0
        y = self.op("Transpose", y, perm=[first, *(axis for axis in range(len(shape)) if axis != first)])
        with contextlib.suppress(InvalidNode):
            y = self.op("Reshape", y, self.op("Concat", self.size("x", 0), [-1], axis=0))
        return self.model(self.nodes, {"x": ("N", self.pick([3, "T"]), 2, 3)}, [y]), self.arrays[y]


def verdict_and_truth(seed, folder):
    maker = Shuffler(seed)
    proto, whole = maker.make()
    try:
        pieces = np.concatenate([run(proto, x=sample[None])[0] for sample in maker.arrays["x"]])
    except Exception:  # The graph takes only the batch that it was made with.
        return False, False
    agrees = pieces.shape == whole.shape and np.allclose(pieces, whole, atol=1e-4)
    return interface_of(read(proto, folder)).independent_samples, agrees


@pytest.mark.parametrize("first", [0, 20])
def test_what_is_proved_independent_runs_in_pieces(first, tmp_path):
    found = [verdict_and_truth(seed, tmp_path) for seed in range(first, first + 20)]
    assert (True, False) not in found and {(True, True), (False, False)} <= set(found)
