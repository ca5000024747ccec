"""Odd ONNX graphs give what the source gives. `python -m tests.odd_graphs` runs many more."""

import onnx
import pytest

from tests.odd_graphs.checking import check_model
from tests.odd_graphs.onnx_graphs import odd_graph


def check_seed(seed, folder):
    graph = odd_graph(seed)
    onnx.save(graph.model, folder / "odd.onnx")
    arch = ("ZCU104", "DPUCZDX8G_ISA1_B512")[seed % 5 == 4]
    return check_model(
        folder / "odd.onnx",
        graph.feeds,
        graph.expected,
        folder,
        independent=graph.independent,
        arch=arch,
        is_quantized=graph.is_quantized,
        **graph.options,
    )


@pytest.mark.parametrize("seed", [*range(24), 107, 254, 675, 711, 779, 923, 1451])
def test_an_odd_graph_gives_what_its_source_gives(seed, tmp_path):
    assert check_seed(seed, tmp_path) in ("agrees", "batch refused")
