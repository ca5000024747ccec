"""Files that AMD's own quantizers and compiler made."""

import csv

import numpy as np
import pytest

import vaikit
from tests.shared_data import SHARED, needs_shared
from tests.vitis.files import gan_as_compiled, outline
from tests.vitis.graphs import needs_xir, xir
from vaikit import sim, vitis, xmodel
from vaikit.compiler.rebuild import recover
from vaikit.ir.interface import interface_of
from vaikit.ir.metadata import is_on_dpu
from vaikit.ir.storage import load_model
from vaikit.reference import FloatExecutor, QuantizedExecutor, execute

pytestmark = [needs_shared, pytest.mark.filterwarnings("ignore:The rebuilt xmodel is complete")]
VENDOR = SHARED / "vendor"
TABLE = (VENDOR / "programs.tsv").read_text().splitlines() if VENDOR.is_dir() else []
PROGRAMS = {row["name"]: row for row in csv.DictReader(TABLE, delimiter="\t")}
SMALL = ("mnist_custom_op", "mnist_pynq", "gan_b1600")

CUSTOM_OPERATORS = """
import numpy as np

def prelu(x, alpha):
    return np.where(x > 0, x, alpha * x)

def scatter(features, coordinates):
    canvas = np.zeros((1, 64, 496, 432), np.float32)
    rows, columns = (abs(coordinates[0, :, 2:]) * [495, 431]).astype(int).T
    canvas[0][:, rows, columns] = features[0, :, :, 0]
    return canvas
"""


def slow_unless_small(name, *others):
    return pytest.param(name, *others, marks=() if name in SMALL else pytest.mark.slow)


def assert_expected_outputs(name, run):
    row, inputs = PROGRAMS[name], {}
    for tensor, shape in (entry.split("=") for entry in row["inputs"].split(";")):
        amplitude, sizes = int(row["amplitude"]), [int(size) for size in shape.split("x")]
        inputs[tensor] = np.random.RandomState(0).randint(-amplitude, amplitude, sizes).astype(np.int8)
    with np.load(VENDOR / row["expected"]) as expected:
        np.testing.assert_equal(run(inputs), dict(expected))


@pytest.mark.parametrize("name", [name for name in PROGRAMS if "yolox" not in name or name.endswith("b4096")])
def test_the_recovered_graph_gives_the_expected_bytes(name):
    graphs = vitis.dpu_graphs(xmodel.read_xmodel(VENDOR / f"{name}.xmodel"))
    assert_expected_outputs(
        name, lambda inputs: dict(pair for each in graphs for pair in execute(each, inputs).items())
    )


@pytest.mark.parametrize(
    ("name", "fingerprint"),
    [slow_unless_small(name, row["fingerprint"]) for name, row in PROGRAMS.items()]
    + [
        slow_unless_small("yolox_nano_b4096", row["fingerprint"])
        for name, row in PROGRAMS.items()
        if "yolox" in name and not name.endswith("b4096")
    ],
)
def test_the_rebuilt_file_gives_the_expected_bytes(name, fingerprint, tmp_path):
    original = xmodel.read_xmodel(VENDOR / f"{name}.xmodel")
    vaikit.compile(VENDOR / f"{name}.xmodel", fingerprint, output=tmp_path / "out")
    new = xmodel.read_xmodel(tmp_path / "out" / f"{name}.xmodel")
    assert outline(new) == outline(original)
    for old, program in zip(xmodel.dpu_subgraphs(original), xmodel.dpu_subgraphs(new), strict=True):
        assert program.target.fingerprint_hex == fingerprint and program.code != old.code
    assert_expected_outputs(name, lambda inputs: sim.simulate(new, inputs))


@needs_xir
def test_amds_reader_opens_a_rebuilt_file(tmp_path):
    vaikit.compile(VENDOR / "mnist_pynq.xmodel", "Ultra96:pynq", output=tmp_path / "out", name="net")
    assert xir("subgraph", tmp_path / "out/net.xmodel").count("fingerprint=0x101000016010404") == 1


def dpu_work(model):
    return sum(is_on_dpu(node) and node.op_type not in ("Reshape", "Concat") for node in model.graph)


def both_builds(name, source, bindings, folder):
    """vaikit's deployment of the source, its quantized model, and the model inside AMD's build."""
    (folder / "ops.py").write_text(CUSTOM_OPERATORS)
    bindings = {operator: f"{folder / 'ops.py'}:{function}" for operator, function in bindings.items()}
    file = xmodel.read_xmodel(VENDOR / f"{name}.xmodel")
    target = xmodel.dpu_subgraphs(file)[0].target
    deployment = vaikit.compile(VENDOR / source, target.fingerprint_hex, bind=bindings, output=folder / "out")
    ours, amds = load_model(deployment.folder / "host/quantized.onnx"), recover(file, target, bindings).variant.model
    assert dpu_work(ours) >= dpu_work(amds)
    assert sum(part["device"] == "DPU" for part in deployment.report["subgraphs"]) == len(xmodel.dpu_subgraphs(file))
    return deployment, amds


@pytest.mark.parametrize(
    ("name", "source", "bindings"),
    [
        slow_unless_small("mnist_custom_op", "mnist_custom_op.quantized.h5", {"custom_layer": "prelu"}),
        slow_unless_small("gan_b1600", "gan.quantized.h5", {}),
        slow_unless_small("pointpillars", "pointpillars_int.xmodel", {"PPScatterV2": "scatter"}),
    ],
)
def test_a_quantized_source_gives_the_bytes_of_amds_build(name, source, bindings, tmp_path):
    source = gan_as_compiled(tmp_path) if name == "gan_b1600" else source
    deployment, amds = both_builds(name, source, bindings, tmp_path)
    random = np.random.default_rng(0)
    feeds = {port.name: random.uniform(-1, 1, port.shape).astype(np.float32) for port in interface_of(amds).inputs}
    names = [port["name"] for port in deployment.report["inputs"]]
    results, expected = (
        deployment.run(dict(zip(names, feeds.values(), strict=True))),
        QuantizedExecutor(amds).run(feeds),
    )
    np.testing.assert_equal(list(results.values()), list(expected.values()))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["zero_dce_int.xmodel", "zero_dce_int.onnx"])
def test_zero_dce_gives_amds_bytes_where_its_downsampling_makes_no_difference(source, tmp_path):
    """AMD's build picks one pixel of each 8x8 block, where the source interpolates."""
    deployment, amds = both_builds("zero_dce", source, {}, tmp_path)
    (port,) = interface_of(amds).inputs
    random = np.random.default_rng(0)
    blocks, noise = random.random((1, 64, 64, 3)).repeat(8, 1).repeat(8, 2), random.random(port.shape)
    order = (0, 3, 1, 2) if source.endswith(".onnx") else (0, 1, 2, 3)

    def ours(image):
        return next(iter(deployment.run(image.transpose(order).astype(np.float32)).values()))

    (expected,) = QuantizedExecutor(amds).run({port.name: blocks}).values()
    np.testing.assert_array_equal(ours(blocks), expected.transpose(order))
    if source.endswith(".xmodel"):
        as_written = FloatExecutor(load_model(deployment.folder / "host/float.onnx"))
        (expected,) = as_written.run({as_written.model.graph.inputs[0].name: noise}).values()
        np.testing.assert_array_equal(ours(noise), expected)


@pytest.mark.parametrize(
    ("source", "operator"),
    [("pointpillars_int.xmodel", "PPScatterV2"), ("mnist_custom_op.quantized.h5", "custom_layer")],
)
def test_a_custom_operator_is_reported_by_name(source, operator):
    with pytest.raises(vaikit.VaikitError, match=f"(?s){operator}.*--bind"):
        vaikit.inspect(VENDOR / source, "ZCU104")
