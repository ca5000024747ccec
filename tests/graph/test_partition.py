import numpy as np
import onnx_ir as ir
import pytest

from tests.graph.building import Net, parse, random, run
from vaikit.arch import resolve_target
from vaikit.cost.macs import macs_of
from vaikit.errors import ModelError
from vaikit.ir import ops
from vaikit.ir.metadata import set_layers, set_position
from vaikit.ir.subgraphs import cpu_model, subgraphs
from vaikit.partition import check_cpu_layers, describe, partition
from vaikit.transforms.simplify import simplify

TARGET = resolve_target("ZCU104")


def placed(model, **options):
    partition(model, TARGET, **options)
    return {part.name: [node.name for node in part.nodes] for part in subgraphs(model)}


def causes(model, **options):
    parts = describe(model, TARGET, **options)
    return {node.name: node.reasons[0].cause for part in parts if part.device == "CPU" for node in part.nodes}


def test_independent_work_shares_one_call():
    net = Net()
    x = net.input()
    scores = net.cpu("MatMul", net.conv(x, "q"), net.cpu("Transpose", net.conv(x, "k"), perm=[0, 1, 3, 2], name="t"))
    mixed = net.cpu("MatMul", scores, net.conv(x, "v"))
    groups = placed(net.model(net.conv(mixed, "out")))
    assert list(groups) == ["dpu_0", "cpu_0", "dpu_1"]
    assert groups["dpu_0"] == ["q", "k", "v"]


def test_a_shortcut_runs_where_it_is_needed():
    net = Net()
    x = net.input()
    shortcut = net.conv(x, "shortcut")
    main = net.conv(net.cpu("Tanh", net.conv(x, "first")), "second")
    groups = placed(net.model(net.dpu(ops.Add(), main, shortcut, name="add")))
    assert (groups["dpu_0"], groups["dpu_1"]) == (["first"], ["shortcut", "second", "add"])


def test_different_numbers_of_calls_do_not_share_a_subgraph():
    net = Net()
    model = net.model(net.conv(net.input("frames", (8, 4, 4, 4))), net.conv(net.input("one")))
    partition(model, TARGET)
    assert [(part.device, part.calls) for part in subgraphs(model)] == [("DPU", 1), ("DPU", 8)]


def test_work_that_does_not_repay_a_call_stays_on_the_cpu():
    net = Net()
    x = net.cpu("Tanh", net.conv(net.input()))
    x = net.cpu("Tanh", net.dpu(ops.Upsample((2, 2)), x, name="up"))
    model = net.model(net.dpu(ops.HardSigmoid(), x, name="gate"))
    assert list(placed(model)) == ["dpu_0", "cpu_0"]
    assert (causes(model)["up"], causes(model)["gate"]) == ("Only moves data", "Too little work for the DPU")


def test_swish_crosses_once_each_way():
    net = Net()
    x = net.conv(net.input())
    model = net.model(net.conv(net.dpu(ops.Mul(), x, net.cpu("Sigmoid", x))))
    partition(model, TARGET)
    assert [len(part.inputs) for part in subgraphs(model)] == [1, 1, 1]


@pytest.mark.parametrize("case", ["heads", "pinned", "one layer", "convolved"])
def test_only_a_final_concat_of_free_heads_leaves_the_dpu(case):
    net = Net()
    x = net.input()
    joined = net.dpu(ops.Concat(), net.conv(x), net.conv(x), name="join")
    last = net.conv(joined) if case == "convolved" else net.dpu(ops.Reshape((64, 8)), joined)
    if case == "pinned":
        set_position(joined, 3)
    if case == "one layer":
        for node in net.graph:
            set_layers(node, ["grouped"])
    model = net.model(last)
    partition(model, TARGET)
    assert causes(model).get("join") == ("Keeps separate scales" if case == "heads" else None)


def test_cpu_layers():
    net = Net()
    model = net.model(net.conv(net.conv(net.input(), "stem"), "head"))
    assert placed(model, cpu_layers=["head"]) == {"dpu_0": ["stem"], "cpu_0": ["head"]}
    assert causes(model, cpu_layers=["head"]) == {"head": "Kept in float"}
    with pytest.raises(ModelError, match="Did you mean 'head'"):
        check_cpu_layers(model, ["haed"])


def test_a_python_node_stands_alone():
    net = Net()
    x = net.cpu("Tanh", net.input(), name="before")
    y = net.add(ir.Node("vaikit", "Python", [x]), "bound")
    model = net.model(net.cpu("Tanh", y, name="after"), net.cpu("Exp", x, name="beside"))
    assert placed(model) == {"cpu_0": ["before", "beside"], "python_0": ["bound"], "cpu_1": ["after"]}


def test_values_captured_by_a_loop_cross_and_its_body_has_reasons():
    net = Net()
    x = net.input()
    captured = net.conv(x, "projection")
    state = ir.val("state", ir.DataType.FLOAT, (1, 8, 8, 4))
    counter, going = ir.val("i", ir.DataType.INT64, ()), ir.val("going", ir.DataType.BOOL, ())
    step = ir.node("Add", [state, captured])
    body = ir.Graph([counter, going, state], [going, step.outputs[0]], nodes=[step], name="body")
    model = net.model(net.cpu("Loop", net.constant(np.array(3)), net.constant(np.array(True)), x, body=body))
    partition(model, TARGET)
    dpu, cpu = describe(model, TARGET)
    assert [tensor.name for tensor in dpu.outputs] == ["projection"]
    assert [tensor.name for tensor in cpu.inputs] == ["x", "projection"]
    assert cpu.nodes[0].body[0].reasons[0].cause == "Inside a loop"


@pytest.mark.parametrize("seed", range(25))
def test_the_subgraphs_of_a_random_graph_run_in_order_to_the_same_result(seed):
    generator = np.random.default_rng(seed)
    net = Net()
    values = [net.input()]
    for _ in range(30):
        a, b = (values[-min(int(back), len(values))] for back in generator.geometric(0.3, 2))
        makers = [
            (net.conv, a),
            (net.cpu, "Tanh", a),
            (net.cpu, "Max", a, b),
            (net.dpu, ops.Add(), a, b),
            (net.dpu, ops.SwapRowsAndColumns(), a),
        ]
        make, *arguments = makers[generator.integers(len(makers))]
        values.append(make(*arguments))
    model = net.model(*(value for value in values if not value.uses()))
    tensors = {"x": random(1, 8, 8, 4)}
    expected = run(model, **tensors)
    partition(model, TARGET)
    for part in subgraphs(model):
        results = run(cpu_model(part), **{value.name: tensors[value.name] for value in part.inputs})
        tensors.update(zip((value.name for value in part.outputs), results, strict=True))
    for value, array in zip(model.graph.outputs, expected, strict=True):
        np.testing.assert_array_equal(tensors[value.name], array)
    for part in describe(model, TARGET):
        assert all(bool(node.reasons) == (part.device == "CPU") for node in part.nodes)


@pytest.mark.parametrize(
    ("inputs", "call", "macs"),
    [
        ("float[2,3,5] a, float[2,5,7] b", "MatMul(a, b)", 210),
        ("float[2,3,5] a, float[2,7,5] b", 'Einsum<equation="...ik,...jk->...ij">(a, b)', 210),
        ("float[5,3] a, float[5,7] b", "Gemm<transA=1>(a, b)", 105),
        ("float[1,4,6,6] a, float[8,2,3,3] b", "Conv<group=2>(a, b)", 8 * 16 * 18),
        ("float[9,1,5] a, float[1,12,5] b, float[1,12,3] c", "LSTM<hidden_size=3>(a, b, c)", 9 * 12 * 8),
        ("float[3,8,1] a", "DFT<onesided=1>(a)", 3 * 2 * 8 * 3),
    ],
)
def test_macs_of_cpu_nodes(inputs, call, macs):
    model = ir.from_proto(parse(f"g ({inputs}) => (float[] y) {{ y = {call} }}"))
    simplify(model)
    assert macs_of(model.graph[0]) == macs
