"""The verifier names what a stage has broken, and the tags of older stored models are still read."""

import onnx_ir as ir
import pytest

from tests.graph.building import Net
from tests.lower.building import B4096
from vaikit.constraints.fallbacks import Fallback, fallback_of
from vaikit.ir.metadata import set_subgraph
from vaikit.ir.verifier import verify_graph, verify_partitioned, verify_quantized
from vaikit.partition import partition


@pytest.fixture
def graph():
    net = Net()
    model = net.model(net.conv(net.cpu("Tanh", net.conv(net.input()))))
    partition(model, B4096)
    verify_partitioned(model.graph)
    return model.graph


def test_nodes_out_of_order(graph):
    graph.remove(first := graph[0])
    graph.append(first)
    with pytest.raises(ValueError, match="nothing makes"):
        verify_graph(graph)


def test_a_wrong_shape(graph):
    graph.outputs[0].shape = ir.Shape((1, 2, 3, 4))
    with pytest.raises(ValueError, match="wrong shape"):
        verify_graph(graph)


@pytest.mark.parametrize(("index", "name", "problem"), [(2, "dpu_0", "apart"), (1, "dpu_0", "no DPU operator")])
def test_a_node_in_the_wrong_subgraph(graph, index, name, problem):
    set_subgraph(graph[index], name, "DPU")
    with pytest.raises(ValueError, match=problem):
        verify_partitioned(graph)


def test_float_tensors_on_the_dpu(graph):
    with pytest.raises(ValueError, match="not quantized"):
        verify_quantized(graph)


def test_the_older_tag_of_a_fallback(graph):
    graph[0].metadata_props["vaikit.cpu_choice"] = "operands"
    assert fallback_of(graph[0]) is Fallback.OPERANDS
