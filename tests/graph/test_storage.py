"""Models written as standard ONNX, and as vaikit's own file."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.graph.building import Net, random, run
from vaikit.errors import ModelError
from vaikit.frontends import ReadOptions, read_model
from vaikit.frontends.bindings import python_node
from vaikit.ir import ops
from vaikit.ir.export import to_standard_onnx
from vaikit.ir.interface import Interface, Port, interface_of, set_interface
from vaikit.ir.metadata import is_on_dpu, position_of, set_position, set_subgraph
from vaikit.ir.nodes import dpu_op, known_shape
from vaikit.ir.storage import load_model, save_model
from vaikit.reference import FloatExecutor, QuantizedExecutor

SHAPE = (2, 6, 6, 4)
FILTERS, DEPTHWISE = ([(count, 3, 2, 4), (4,)] for count in (4, 1))
# Each operator, with its further inputs: "x" for a computed one, or the shape of a constant.
OPERATORS = [
    (ops.Conv((2, 1), (1, 0, 2, 1), "leaky_relu", (1, 2)), FILTERS),
    (ops.DepthwiseConv(activation="relu6"), DEPTHWISE),
    (ops.ConvTranspose((2, 2), (1, 0, -1, 0), "relu"), FILTERS),
    (ops.DepthwiseConvTranspose((2, 1), (1, 0, 0, 1)), DEPTHWISE),
    (ops.MaxPool((3, 2), (2, 2), (1, 1, 1, 0)), []),
    (ops.AveragePool((3, 3), pads=(1, 1, 1, 1)), []),
    (ops.Add("relu"), [(1, 6, 6, 4)]),
    (ops.Mul(), ["x"]),
    (ops.HardSigmoid(), []),
    (ops.Identity("relu"), []),
    (ops.Concat(2), [(1, 6, 3, 4)]),
    (ops.Slice((1, 0, 1), (6, 5, 3), (2, 1, 1)), []),
    (ops.Pad((2, 0, 1, 3), "symmetric"), []),
    (ops.Tile((2, 1, 3)), []),
    (ops.Upsample((2, 3)), []),
    (ops.DepthToSpace(2), []),
    (ops.SpaceToDepth(2), []),
    (ops.SwapRowsAndColumns(), []),
]


def finished(net, output):
    model = net.model(output)
    ports = [(Port(value.name, "float32", known_shape(value)),) for value in (net.graph.inputs[0], output)]
    set_interface(model, Interface(*ports))
    return model


def one_operator(op, others, quantized):
    net = Net()
    x = net.input(shape=SHAPE)
    arrays = [x if other == "x" else random(*other, seed=1) for other in others]
    if quantized:
        arrays = [each if each is x else (each * 40).astype(np.int8) for each in arrays]
    y = net.dpu(op, x, *arrays, name="y")
    if quantized:
        set_subgraph(y.producer(), "dpu_0", "DPU")
        for value in y.producer().inputs:
            set_position(value, 4 if value is x else 7)
        set_position(y, 5 if isinstance(op, ops.HardSigmoid) else 4)
    return finished(net, y)


@pytest.mark.parametrize(("op", "others"), OPERATORS, ids=[type(op).__name__ for op, _ in OPERATORS])
def test_standard_onnx_computes_what_the_executors_do(op, others):
    x = random(*SHAPE)
    model = one_operator(op, others, quantized=False)
    onnx.checker.check_model(to_standard_onnx(model), full_check=True)
    np.testing.assert_allclose(run(model, x=x)[0], FloatExecutor(model).run({"x": x})["y"], atol=1e-5)
    model = one_operator(op, others, quantized=True)
    np.testing.assert_array_equal(run(model, x=x)[0], QuantizedExecutor(model).run({"x": x})["y"])


def test_a_stored_model_comes_back_whole(tmp_path):
    model = one_operator(*OPERATORS[0], quantized=True)
    save_model(model, tmp_path / "first.onnx")
    loaded, _ = read_model(tmp_path / "first.onnx")
    (node,) = loaded.graph
    assert (dpu_op(node), is_on_dpu(node), interface_of(loaded)) == (OPERATORS[0][0], True, interface_of(model))
    assert [position_of(value) for value in (*node.inputs, *node.outputs)] == [4, 7, 7, 4]
    save_model(loaded, tmp_path / "second.onnx")
    assert (tmp_path / "first.onnx").read_bytes() == (tmp_path / "second.onnx").read_bytes()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda proto: setattr(proto.metadata_props[-1], "value", "2"), "Update vaikit"),
        (lambda proto: proto.graph.node[0].attribute.pop(0), "damaged"),
        (
            lambda proto: setattr(entry := proto.metadata_props[0], "value", entry.value.replace("[2", '["2"')),
            r"damaged .*shape",
        ),
        (lambda proto: proto.graph.initializer.pop(), "damaged"),
        (lambda proto: setattr(proto.graph.initializer[0], "data_location", onnx.TensorProto.EXTERNAL), "damaged"),
    ],
)
def test_a_stored_model_that_cannot_be_used(tmp_path, damage, cause):
    path = tmp_path / "model.onnx"
    save_model(one_operator(*OPERATORS[0], quantized=True), path)
    proto = onnx.load(path)
    damage(proto)
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(ModelError, match=cause):
        load_model(path)


def test_stored_code_needs_trust_or_a_new_binding(tmp_path):
    path, code = tmp_path / "model.onnx", tmp_path / "code.py"
    code.write_text("def same(x):\n    return x\ndef negate(x):\n    return -x\n")
    net = Net()
    save_model(finished(net, net.add(python_node(f"{code}:same", [net.input(shape=(1,))], "own"), "own")), path)

    def result(**options):
        model: ir.Model = read_model(path, ReadOptions(**options))[0]
        return FloatExecutor(model).run({"x": np.float32([3])})["own"].item()

    with pytest.raises(ModelError, match="Python code for 'own'"):
        result()
    assert (result(trust=True), result(bindings={"own": f"{code}:negate"})) == (3, -3)
    (note,) = read_model(path, ReadOptions(trust=True, bindings={"owm": f"{code}:negate"}))[1]
    assert note.level == "warning" and "owm was not used" in note.text and "Did you mean 'own'" in note.text
