"""Each remedy that names a flag is applied as it is printed, through a shell, on names with semicolons and spaces."""

import json
import re
import subprocess

import numpy as np
import onnx_ir as ir
import pytest

from tests.lower.building import Net
from tests.placement.deploying import inspected, nodes_on, saved
from tests.ship.conftest import cli  # noqa: F401

# ruff: noqa: F811

NAME = "my layer; touch oops 'a' $HOME"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def through_shell(text):
    """Returns the words that a shell makes of the text."""
    result = subprocess.run(["sh", "-c", f"printf '%s\\0' first {text}"], capture_output=True, text=True, check=True)
    return result.stdout.split("\0")[1:-1]


def advice(text, flag):
    """Returns the flag, with the one word that follows it in the text."""
    return re.search(rf"""{flag} (?:'[^']*'|"'"|[\w=,/:-]|\.(?=\w))+""", text)[0]


@pytest.fixture
def partition(cli):
    return lambda path, flags="": json.loads(
        cli("inspect", path, "-a", "ZCU104", "--json", *through_shell(flags)).stdout
    )


def reasons(partition):
    return " ".join(text for part in partition["subgraphs"] for node in part["nodes"] for text in node["reasons"])


def two_layers(folder, middle=lambda net, x: net.Relu(x), shape=(1, 32, 32, 32)):
    net = Net()
    x = net.input(*shape)
    x.name = NAME + " input"
    x = middle(net, net.conv(x, 32, 3, name=NAME))
    return saved(folder, net.model(net.conv(x, 32, 3, name=NAME + " too")))


def test_keeping_the_most_harmful_layer_in_float(cli, partition, tmp_path):
    path = two_layers(tmp_path)
    np.save("data.npy", Net().array(8, 32, 32, 32))
    cli("compile", path, "-a", "ZCU104", "--calib", "data.npy", "-o", "out")
    layers = json.loads((tmp_path / "out/partition.json").read_text())["accuracy"]["layers"]
    worst = next(layer for layer in layers if "in float with" in layer["remedy"])
    flag = advice(worst["remedy"], "--cpu")
    moved = partition(path, flag)
    on_cpu = [
        layer for part in moved["subgraphs"] if part["device"] == "CPU" for n in part["nodes"] for layer in n["layers"]
    ]
    assert worst["layers"][0] in on_cpu
    assert f"Leave out {flag} " in reasons(moved)
    assert not (tmp_path / "oops").exists()


def test_fixing_a_shape(partition, tmp_path):
    path = two_layers(tmp_path, shape=(1, 32, "rows", "columns"))
    flag = advice(reasons(partition(path)), "--shape")
    assert partition(path, flag.replace("N,M", "32,32"))["dpu_subgraphs"] == 1


@pytest.mark.parametrize(
    "flags", ["--exact-activations", "--max-dpu-subgraphs 1 --exact-activations", "--placement cpu"]
)
def test_leaving_out_a_flag(partition, tmp_path, flags):
    path = two_layers(tmp_path, lambda net, x: net.Tanh(x))
    assert re.search(f"(Drop|Raise|Leave out) {flags.split()[0]}", reasons(partition(path, flags)))
    assert reasons(partition(path)).count("Nothing is needed") == 2  # Only the changes of layout are left.


def test_each_change_saves_what_it_says(partition, tmp_path):
    net = Net()
    path = saved(tmp_path, net.model(net.dense(net.Softmax(net.dense(net.input(1, 1024), 1024)), 2, name=NAME)))
    before = partition(path, "--placement dpu")["estimate"]
    assert before["changes"]
    for change in before["changes"]:
        after = partition(path, " ".join(change["flags"]))["estimate"]
        assert before["total_ms"] - after["total_ms"] == pytest.approx(change["saves_ms"])


def test_binding_a_custom_layer(cli, partition, tmp_path):
    keras = pytest.importorskip("keras")

    class Twice(keras.layers.Layer):
        def call(self, x):
            return 2 * x

    x = keras.Input((4,))
    keras.Model(x, keras.layers.Dense(2)(Twice(name=NAME)(x))).save(tmp_path / "net.keras")
    (tmp_path / "file.py").write_text("import numpy\ndef function(x):\n    return numpy.sort(x)\n")
    refusal = " ".join(cli("inspect", "net.keras", "-a", "ZCU104", status=1).stderr.split())
    nodes = [node for part in partition("net.keras", advice(refusal, "--bind"))["subgraphs"] for node in part["nodes"]]
    assert [node["layers"] for node in nodes if node["op"] == "Python"] == [[NAME]]


@pytest.mark.parametrize("is_between", [False, True])
def test_only_a_node_between_dpu_layers_is_told_to_move(tmp_path, is_between):
    net = Net()
    x = net.conv(net.CumSum(net.input(1, 8, 32, 32), np.array(1)), 32, 3)
    x = net.Cast(net.ArgMax(x, axis=1), to=ir.DataType.FLOAT)
    report = inspected(saved(tmp_path, net.model(net.conv(x, 8, 3) if is_between else x)), placement="dpu")
    found = {node.op: node.reasons[0] for node in nodes_on(report, "CPU")}
    assert found["CumSum"].is_benign
    assert found["ArgMax"].is_benign != is_between
    assert ("Move it" in found["ArgMax"].remedy) == is_between
