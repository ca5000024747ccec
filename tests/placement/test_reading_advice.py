"""The remedies for reading a model are pasted into a shell too, on names that also hold commas.

Those of the Keras and TensorFlow readers are applied beside those readers' own tests.
"""

import json
import shlex

import numpy as np
import onnx
import pytest

from tests.keras_frontend.remedies import compiled, pasted, refusal
from tests.lower.building import Net
from tests.placement.deploying import inspected, nodes_on, saved
from tests.placement.test_advice import NAME, through_shell
from tests.placement.test_loops import WIDTH, decoder
from tests.ship.conftest import cli  # noqa: F401
from tests.vitis.files import QuantizedFile

# ruff: noqa: F811

ODD = f"{NAME}, [0,1]"
X = np.array([[-2, -1, 0.5, 3]], np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def function(tmp_path):
    (tmp_path / "mine.py").write_text("def twice(x):\n    return 2 * x\n")
    return f"{tmp_path}/mine.py:twice"


@pytest.fixture
def with_unknown_operator(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17, "mine": 1]> g (float[1,4] x) => (float[1,4] y) <float[1,4] b> {
          a = Neg(x)  b = mine.Twice(a)  y = Relu(b) }"""
    )
    for node, name in zip(model.graph.node, ("before", "", "after"), strict=True):
        node.name = f"{ODD} {name}".strip()
    return saved(tmp_path, model)


def test_an_xmodels_custom_operator_is_bound(tmp_path, function):
    file = QuantizedFile()
    file.fix(file.op(ODD, X.shape, file.fix(file.data(X.shape), 4)), 3, name="y")
    flags = pasted(refusal(path := file.save(tmp_path)), "--bind", filled={"file.py:function": function})
    np.testing.assert_array_equal(compiled(path, flags, tmp_path, X)[0], 2 * X)


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [("--bind", ODD + "={}", (-2 * X).clip(0)), ("--inputs", ODD, X.clip(0)), ("--outputs", ODD + " before", -X)],
    ids=["bind", "inputs", "outputs"],
)
def test_an_unknown_onnx_operator_is_bound_or_cut_off(with_unknown_operator, function, tmp_path, flag, value, expected):
    assert flag in refusal(with_unknown_operator)
    flags = through_shell(shlex.join([flag, value.format(function)]))
    np.testing.assert_array_equal(compiled(with_unknown_operator, flags, tmp_path, X)[0], expected)


def test_a_list_of_names_may_hold_ones_with_commas(with_unknown_operator, function, tmp_path):
    flags = ["--outputs", f"{ODD} before,y,{ODD}", "--bind", f"Twice={function}"]
    np.testing.assert_array_equal(compiled(with_unknown_operator, flags, tmp_path, X), [-X, (-2 * X).clip(0), -2 * X])
    assert "'typo'" in refusal(with_unknown_operator, "--outputs", f"{ODD},typo")


def test_a_keras_model_is_cut_at_a_layer_with_commas(tmp_path):
    keras = pytest.importorskip("keras")
    x = keras.Input((4,))
    y = keras.layers.ReLU()(keras.layers.Rescaling(-1, name=ODD)(x))
    keras.Model(x, y).save(path := tmp_path / "net.keras")
    np.testing.assert_array_equal(compiled(path, ["--outputs", ODD], tmp_path, X)[0], -X)
    np.testing.assert_array_equal(compiled(path, ["--inputs", ODD], tmp_path, X)[0], X.clip(0))


def test_a_layer_in_a_loop_asks_for_the_shape_of_the_models_own_input(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]> g (float[1,n,768] x) => (float[1,n,768] y)
        <int64 two = {2}, bool yes = {1}> {
          y = Loop(two, yes, x) <body = b (int64 i, bool c, float[1,n,768] state) => (bool d, float[1,n,768] next) {
            d = Identity(c)  next = MatMul(state, w) }> }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(Net().array(768, 768), "w"))
    model.graph.input[0].name = model.graph.node[0].input[2] = ODD
    path = saved(tmp_path, model)
    (product,) = (inner for node in nodes_on(inspected(path), "CPU") for inner in node.body if inner.macs)
    compiled(path, pasted(product.reasons[0].remedy, "--shape", filled={",N,": ",8,"}), tmp_path, np.ones((1, 8, 768)))
    assert json.loads((tmp_path / "out/partition.json").read_text())["dpu_mac_share"] == 1


def test_a_growing_size_in_a_loop_asks_for_no_shape(tmp_path):
    model = decoder(1)
    body = model.graph.node[0].attribute[0].g
    body.node.append(onnx.helper.make_node("MatMul", ["kept", "wk"], ["mapped"], name="all steps"))
    body.output[3].name = "mapped"
    nodes = [each for node in nodes_on(inspected(saved(tmp_path, model)), "CPU") for each in (node, *node.body)]
    (reason,) = {node.reasons[0] for node in nodes if node.layers == ("all steps",)}
    assert str(WIDTH) in reason.found
    assert (reason.cause, reason.flag) == ("Unknown dimension", "")


def test_the_command_that_inspect_offers_gives_the_same_placement(cli, tmp_path):
    net = Net()
    x = net.conv(net.input(1, 32, 32, 32), 32, 3, name=ODD)
    for _ in range(2):
        x = net.conv(net.Softmax(x, axis=1), 32, 3)
    flags = (saved(tmp_path, net.model(x)), "-a", "ZCU104", "--cpu", ODD, "--max-dpu-subgraphs", 1)
    np.save("data.npy", net.array(2, 32, 32, 32))
    offered = cli("inspect", *flags).stdout.rpartition("Next: vaikit")[2].replace("DATA", "data.npy")
    cli(*through_shell(offered), "-o", "out")
    assert json.loads((tmp_path / "out/partition.json").read_text())["dpu_subgraphs"] == 1
