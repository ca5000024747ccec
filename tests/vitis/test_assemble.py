import hashlib
import json
import re
from dataclasses import replace

import pytest

from tests.vitis.graphs import EVERY_OPERATOR, IMAGE, TARGET, assert_same_bytes, needs_xir, placeholder_code, xir
from vaikit import xmodel
from vaikit.ir import ops
from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor
from vaikit.vitis import dpu_graphs
from vaikit.xmodel.assemble import assemble, companion_files

HOSTILE_NAMES = ["conv", "conv_1", "my/conv", "my conv", "0", "", "</script>\x1b[0m", "層", "图", "../x", "y" * 5000]


def assembled(graphs):
    graph, names = assemble("net", [(graph, placeholder_code(graph)) for graph in graphs], TARGET)
    return xmodel.read_xmodel(xmodel.write_xmodel(graph)), names


def chain_with_outputs(names):
    tensors = [Tensor(name, IMAGE, 4 + index % 2) for index, name in enumerate(names)]
    steps = [Step(names[0], ops.Identity(), (tensors[index],), output) for index, output in enumerate(tensors[1:])]
    return DpuGraph("dpu_0", (tensors[0],), tuple(tensors[1:]), tuple(steps))


def test_the_sample_graphs_use_every_operator():
    assert {type(graph.steps[0].op) for graph in EVERY_OPERATOR} == set(ops.OPS_BY_NAME.values()) - {ops.Pointwise}


@pytest.mark.parametrize("graph", EVERY_OPERATOR, ids=lambda graph: graph.name)
def test_the_file_keeps_the_graph(graph):
    file, names = assembled([graph])
    assert xmodel.runtime_problems(file) == []
    (recovered,) = dpu_graphs(file)
    assert recovered.name == graph.name
    assert_same_bytes(graph, recovered, names[graph.name])


@pytest.mark.parametrize("name", ["conv", "transposed"])
def test_the_file_keeps_each_channels_position(name):
    (graph,) = (graph for graph in EVERY_OPERATOR if graph.name == name)
    (step,) = graph.steps
    image, weights, bias = step.inputs
    inputs = (image, replace(weights, extra_bits=(0, 2, 1, 0, 3)), replace(bias, extra_bits=(1, 0, 0, 2, 0)))
    graph = replace(graph, steps=(replace(step, inputs=inputs),))
    file, names = assembled([graph])
    assert_same_bytes(graph, dpu_graphs(file)[0], names[name])


def test_graphs_with_the_same_tensor_names_stay_apart():
    file, names = assembled(EVERY_OPERATOR)
    assert xmodel.runtime_problems(file) == []
    for graph, recovered in zip(EVERY_OPERATOR, dpu_graphs(file), strict=True):
        assert_same_bytes(graph, recovered, names[graph.name])


def test_hostile_names_become_safe_and_none_lies_inside_another():
    graph = chain_with_outputs(HOSTILE_NAMES)
    file, names = assembled([graph])
    assert xmodel.runtime_problems(file) == []
    for op in file.ops:
        assert re.fullmatch(r"[\w()]{1,200}", op.name, re.ASCII)
    assert_same_bytes(graph, dpu_graphs(file)[0], names["dpu_0"])


def test_plain_names_are_kept():
    assert assembled([chain_with_outputs(["image", "logits"])])[1] == {"dpu_0": {"image": "image", "logits": "logits"}}


@needs_xir
def test_amds_reader_opens_the_file(tmp_path):
    graphs = [*EVERY_OPERATOR, chain_with_outputs(HOSTILE_NAMES)]
    path = tmp_path / "net.xmodel"
    path.write_bytes(xmodel.write_xmodel(assembled(graphs)[0]))
    assert xir("subgraph", path).count("device=DPU") == len(graphs)
    assert 'op_type: "transposed-depthwise-conv2d-fix"' in xir("dump_txt", path)


def test_companion_files_describe_the_xmodel():
    file, _ = assembled(EVERY_OPERATOR[:2])
    texts = companion_files(file, "net.xmodel", b"contents")
    assert json.loads(texts["meta.json"]) == {
        "lib": "libvart-dpu-runner.so",
        "filename": "net.xmodel",
        "kernel": ["conv", "dilated"],
        "target": "DPUCZDX8G_ISA1_B4096",
    }
    assert texts["md5sum.txt"] == hashlib.md5(b"contents").hexdigest() + "\n"
