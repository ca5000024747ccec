"""The code generator, the partitioner and the report read one cost model."""

from dataclasses import replace

import onnx
import onnx_ir as ir

from tests.lower.building import B4096, Net
from vaikit import xmodel
from vaikit.compiler.jobs import compile_model
from vaikit.compiler.options import Options
from vaikit.cost.dpu import operator_cycles
from vaikit.ir.metadata import is_on_dpu
from vaikit.ir.storage import load_model


def test_one_constant_changes_the_schedule_the_placements_input_and_the_report(tmp_path):
    net = Net()
    x = net.input(1, 16, 48, 48)
    for _ in range(3):
        x = net.Relu(net.conv(x, 32, 3, pads=[1] * 4))
    onnx.save(ir.to_proto(net.model(x)), tmp_path / "net.onnx")

    def outcome(startup):
        target = replace(B4096, costs=replace(B4096.costs, dpu=replace(B4096.costs.dpu, compute_startup=startup)))
        folder, report = compile_model(tmp_path / "net.onnx", target, tmp_path / str(startup), Options())
        (program,) = xmodel.dpu_subgraphs(xmodel.read_xmodel(folder / "net.xmodel"))
        nodes = filter(is_on_dpu, load_model(folder / "host" / "quantized.onnx").graph)
        return program.code, sum(operator_cycles(node, target) for node in nodes), report.dpu_cycles

    code, rough, reported = outcome(B4096.costs.dpu.compute_startup)
    dear_code, dear_rough, dear_reported = outcome(5000)
    assert dear_code != code
    assert dear_rough > rough
    assert dear_reported > reported
