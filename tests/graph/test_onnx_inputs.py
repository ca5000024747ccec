"""Shapes, batches and cuts."""

import numpy as np
import pytest

from tests.graph.building import op_types, parse, random, read, run
from vaikit.errors import ModelError
from vaikit.ir.interface import Port, interface_of


def shapes(model):
    return [port.shape for port in interface_of(model).inputs]


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("N,3", (1, 3)),
        ("?,T,3", (1, None, 3)),
        ("-1,3", (1, 3)),
        ("T,batch_size,3", (None, 1, 3)),
        ("sequence,3", (None, 3)),
        ("N", (None,)),
        ("4,3", (4, 3)),
    ],
)
def test_only_an_unknown_batch_becomes_1(tmp_path, declared, expected):
    assert shapes(read(parse(f"g (float[{declared}] x) => (float[] y) {{ y = Relu(x) }}"), tmp_path)) == [expected]


def test_a_given_size_holds_wherever_its_name_appears(tmp_path):
    proto = parse("g (float[N,T] ids, float[N,T] mask, float[N,U] other) => (float[] y) { y = Sum(ids, mask, other) }")
    assert shapes(read(proto, tmp_path, shapes={"ids": (2, 7)})) == [(2, 7), (2, 7), (2, None)]


def test_stale_sizes_are_not_believed(tmp_path):
    proto = parse("g (float[N,T] x) => (float[1,5] y) <float[1,5] a> { a = Relu(x) y = Tanh(a) }")
    assert interface_of(read(proto, tmp_path)).outputs == (Port("y", "float32", (1, None), batched=True),)
    assert interface_of(read(proto, tmp_path, shapes={"": (3, 9)})).outputs[0].shape == (3, 9)


def test_a_shape_that_the_model_cannot_take(tmp_path):
    proto = parse("g (float[N,T] x) => (float[] y) { [dense] y = MatMul(x, w) }", w=random(4, 2))
    with pytest.raises(ModelError, match=r"'dense' .* shape \[1,5\] and \[4,2\].* Check --shape"):
        read(proto, tmp_path, shapes={"x": (1, 5)})


CHAIN = """g (uint8[N,6] raw, float[N,2] extra) => (float[] y) {
    [scale] x = Cast<to=1>(raw) [dense] h = MatMul(x, w) [head] y = Add(h, extra)
}"""


def test_a_model_is_cut_at_tensors_or_nodes(tmp_path):
    model = read(parse(CHAIN, w=random(6, 2)), tmp_path, inputs=("x",), outputs=("dense",))
    interface = interface_of(model)
    assert op_types(model.graph) == ["MatMul"]
    assert interface.inputs == (Port("x", "float32", (1, 6), batched=True),)
    assert interface.outputs == (Port("h", "float32", (1, 2), batched=True),)
    assert (
        shapes(read(parse(CHAIN, w=random(6, 2)), tmp_path, inputs=("h",), shapes={"h": (3, 2), "extra": (3, 2)}))
        == [(3, 2)] * 2
    )
    with pytest.raises(ModelError, match="Did you mean 'dense'"):
        read(parse(CHAIN, w=random(6, 2)), tmp_path, outputs=("dence",))


def test_weights_listed_as_inputs_are_constants_and_any_value_can_be_an_output(tmp_path):
    model = read(parse("g (float[2] x, float[2] w) => (float[] x, float[] w) {}", w=np.float32([1, 2])), tmp_path)
    assert [port.name for port in interface_of(model).inputs] == ["x"]
    assert [each.tolist() for each in run(model, x=np.float32([3, 4]))] == [[3, 4], [1, 2]]


def test_ports_that_are_no_tensors_of_numbers(tmp_path):
    with pytest.raises(ModelError, match=r"string.* --inputs"):
        read(parse("g (string[N,2] x) => (string[] y) { y = Identity(x) }"), tmp_path)
    with pytest.raises(ModelError, match="--outputs"):
        read(parse("g (float[2] x) => (seq(float[]) y) { y = SequenceConstruct(x, x) }"), tmp_path)
