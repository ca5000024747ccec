"""Rebuilding a compiled xmodel."""

import dataclasses

import numpy as np
import pytest

import vaikit
from tests.vitis.files import outline, saved
from tests.vitis.graphs import EVERY_OPERATOR, TARGET, assert_same_bytes, constant, random_inputs
from vaikit import codegen, sim, vitis, xmodel
from vaikit.arch import resolve_target
from vaikit.errors import MachineCodeError, ModelError
from vaikit.ir import ops
from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor
from vaikit.reference import execute
from vaikit.xmodel import infer_attributes
from vaikit.xmodel.assemble import assemble

B512, NO_LEAKY_RELU = "0x101000016010200", "0x101000007010407"
GRAPH = EVERY_OPERATOR[0]
IMAGE = random_inputs(GRAPH)["image"] / 16


def compiled(*graphs):
    return assemble("net", [(graph, codegen.generate(graph, TARGET)) for graph in graphs], TARGET)[0]


def with_cpu_operator(op_type, **attributes):
    file = compiled(GRAPH)
    last = file.ops[-1]
    output = dataclasses.replace(last.output, name="y")
    file.ops.append(
        xmodel.Op("tail", op_type, output, {"input": [last.name]}, attributes=infer_attributes(**attributes))
    )
    file.root.children[-1].op_names.append("tail")
    return file


def rebuilt(file, folder, arch=B512, **options):
    deployment = vaikit.compile(saved(file, folder), arch, output=folder / "rebuilt", **options)
    return deployment, xmodel.read_xmodel(deployment.folder / "net.xmodel")


def test_the_file_keeps_its_outline_and_its_bytes_on_another_dpu(tmp_path):
    original = xmodel.read_xmodel(xmodel.write_xmodel(compiled(*EVERY_OPERATOR[:8])))
    _, new = rebuilt(original, tmp_path)
    assert outline(new) == outline(original)
    assert {program.target.fingerprint_hex for program in xmodel.dpu_subgraphs(new)} == {B512}
    inputs = {name: values for graph in vitis.dpu_graphs(original) for name, values in random_inputs(graph).items()}
    np.testing.assert_equal(sim.simulate(new, inputs), sim.simulate(original, inputs))


def result():
    return execute(GRAPH, random_inputs(GRAPH))["result"] / 16


def test_cpu_operators_run_and_have_a_reason(tmp_path):
    deployment, _ = rebuilt(with_cpu_operator("leaky-relu", alpha=0.5), tmp_path)
    np.testing.assert_array_equal(deployment.run(IMAGE)["y"], result())
    assert "keeps its subgraphs" in str(deployment.report["subgraphs"][-1])


@pytest.mark.parametrize("op_type", ["Mine", "softmax"], ids=["custom", "unreadable"])
def test_a_cpu_operator_that_cannot_run_does_not_stop_the_rebuild(op_type, tmp_path):
    with pytest.warns(UserWarning, match=f"--bind {op_type}="):
        deployment, new = rebuilt(with_cpu_operator(op_type, axis="damaged"), tmp_path)
    assert new.ops_by_name()["tail"].type == op_type
    with pytest.raises(vaikit.VaikitError, match=f"--bind {op_type}="):
        deployment.run(IMAGE)


def test_a_custom_operator_can_be_bound(tmp_path):
    (tmp_path / "ops.py").write_text("def negate(x):\n    return -x\n")
    deployment, _ = rebuilt(with_cpu_operator("Mine"), tmp_path, bind={"Mine": f"{tmp_path / 'ops.py'}:negate"})
    np.testing.assert_array_equal(deployment.run(IMAGE)["y"], -result())


def test_a_graph_that_disagrees_with_its_code_is_refused(tmp_path):
    file = compiled(GRAPH)
    file.ops_by_name()["conv"].attributes |= infer_attributes(nonlinear="NONE")
    with pytest.raises(ModelError, match="does not compute what its graph says"):
        rebuilt(file, tmp_path)
    assert not (tmp_path / "rebuilt").exists()


def test_a_file_for_another_instruction_set_is_refused_by_name(tmp_path):
    file = compiled(GRAPH)
    fingerprint = xmodel.Attribute(xmodel.AttrType.UINT64, 0x1000020F6014407)
    file.root.children[1].attributes |= infer_attributes(dpu_name="DPUCZDX8G_ISA0_B4096", dpu_fingerprint=fingerprint)
    with pytest.raises(ModelError, match="ISA0_B4096"):
        rebuilt(file, tmp_path)


def convolution(op, image, weights):
    channels = weights[3] if isinstance(op, ops.DepthwiseConv) else weights[0]
    inputs = (Tensor("image", image, 4), constant(weights, 12, "weights"), constant((channels,), 6, "bias"))
    output = Tensor("result", op.output_shape([tensor.shape for tensor in inputs]), 3)
    return DpuGraph("dpu", inputs[:1], (output,), (Step("layer", op, inputs, output, ("layer",)),))


@pytest.mark.parametrize(
    ("graph", "rule"),
    [
        (convolution(ops.Conv(), (1, 1, 1, 4096), (3, 1, 1, 4096)), "refold_channels"),
        (convolution(ops.Conv(pads=(0, 1, 0, 0)), (1, 2, 3, 2560), (3, 1, 2, 2560)), "refold_channels"),
        (convolution(ops.DepthwiseConv(activation="leaky_relu"), (1, 4, 4, 9), (1, 3, 3, 9)), "diagonal_convolution"),
    ],
)
def test_a_layer_is_fitted_to_a_smaller_dpu_with_the_same_bytes(graph, rule):
    target = resolve_target(B512)
    fitted, rewrites = vitis.retarget(graph, target)
    assert [each.rule for each in rewrites] == [rule]
    assert_same_bytes(graph, fitted)
    file, _ = assemble("net", [(fitted, codegen.generate(fitted, target))], target)
    np.testing.assert_equal(sim.simulate(file, random_inputs(graph)), execute(graph, random_inputs(graph)))


@pytest.mark.parametrize(
    ("graph", "arch", "cause"),
    [
        (convolution(ops.Conv(), (1, 7, 7, 512), (2, 7, 7, 512)), B512, r"code for '\w+'.*too large for a B512"),
        (convolution(ops.Conv(activation="leaky_relu"), (1, 4, 4, 4), (2, 1, 1, 4)), NO_LEAKY_RELU, "leaky ReLU"),
    ],
)
def test_a_layer_that_cannot_keep_its_bytes_is_refused(graph, arch, cause, tmp_path):
    with pytest.raises((ModelError, MachineCodeError), match=f"{cause}.*float model"):
        rebuilt(compiled(graph), tmp_path, arch)
