"""External data, damage and limits."""

import numpy as np
import onnx
import pytest

from tests.graph.building import parse, random, read, run
from tests.graph.random_models import random_model
from vaikit.errors import ModelError
from vaikit.frontends import read_model
from vaikit.transforms.simplify import simplify

DENSE = "g (float[1,8] x) => (float[] y) { a = MatMul(x, w) y = Add(a, b) }"


def dense():
    return parse(DENSE, w=random(8, 4), b=random(4))


def save_with_external_data(folder, location="weights.bin"):
    folder.mkdir()
    path = folder / "net.onnx"
    onnx.save(dense(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(proto.SerializeToString())
    return path


def assert_is_dense(path):
    np.testing.assert_array_equal(run(read_model(path)[0], x=random(1, 8))[0], run(dense(), x=random(1, 8))[0])


def test_external_data(tmp_path):
    assert_is_dense(save_with_external_data(tmp_path / "модель 1"))


def test_a_download_cache_of_links(tmp_path):
    path = save_with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for index, name in enumerate((path.name, "weights.bin")):
        (tmp_path / "snapshot" / name).symlink_to(path.with_name(name).rename(path.with_name(str(index))))
    assert_is_dense(tmp_path / "snapshot" / path.name)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    outside = tmp_path / "outside.bin"
    location = {"relative": "../outside.bin", "absolute": str(outside), "link": "weights.bin"}[way]
    path = save_with_external_data(tmp_path / "model", location)
    path.with_name("weights.bin").rename(outside)
    path.with_name("weights.bin").symlink_to(outside)
    with pytest.raises(ModelError, match="outside its folder"):
        read_model(path)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "Copy that file"), (b"abc", "cut short"), (b"version https://git-lfs\n", "lfs pull")]
)
def test_external_data_that_is_not_there(tmp_path, content, cause):
    path = save_with_external_data(tmp_path / "model")
    path.with_name("weights.bin").unlink()
    if content:
        path.with_name("weights.bin").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        read_model(path)


def test_nodes_out_of_order(tmp_path):
    proto = dense()
    proto.graph.node.reverse()
    onnx.save(proto, tmp_path / "net.onnx")
    assert_is_dense(tmp_path / "net.onnx")


@pytest.mark.parametrize("body", ["a = Relu(y) y = Relu(a)", "y = Add(x, missing)", "y = Concat(x, x)", "y = Relu()"])
def test_a_graph_that_makes_no_sense(tmp_path, body):
    with pytest.raises(ModelError, match=r"damaged|malformed"):
        read(parse(f"g (float[2] x) => (float[] y) {{ {body} }}"), tmp_path)


def test_a_file_that_ends_after_its_graph(tmp_path):
    proto = dense()
    del proto.opset_import[:]
    with pytest.raises(ModelError, match="cut short"):
        read(proto, tmp_path)


def test_a_weight_beyond_the_limit(tmp_path):
    proto = dense()
    proto.graph.initializer[0].dims[:] = [2**20, 2**20]
    with pytest.raises(ModelError, match="limit"):
        read(proto, tmp_path)


@pytest.mark.parametrize(("last", "cause"), [("Relu(a)", "nodes, which is vaikit's limit"), ("custom.F0(a)", "deep")])
def test_functions_that_multiply_or_recur(tmp_path, last, cause):
    header = '<domain: "custom", opset_import: ["": 17, "custom": 1]>'
    functions = [f"{header} F{n} (a) => (b) {{ t = custom.F{n + 1}(a) b = custom.F{n + 1}(t) }}" for n in range(20)]
    functions.append(f"{header} F20 (a) => (b) {{ b = {last} }}")
    with pytest.raises(ModelError, match=cause):
        read(parse("g (float[2] x) => (float[] y) { y = custom.F0(x) }", functions="\n".join(functions)), tmp_path)


@pytest.mark.parametrize("count", [60, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_damaged_file_is_read_or_refused(tmp_path, count):
    generator, refused = np.random.default_rng(count), 0
    originals = [random_model(seed, 5).SerializeToString() for seed in range(count // 10)]
    for trial in range(count):
        content = np.frombuffer(originals[trial // 10], np.uint8).copy()
        content[generator.integers(min(len(content), 800), size=2)] = generator.integers([20, 256])
        (tmp_path / "net.onnx").write_bytes(content.tobytes())
        try:
            simplify(read_model(tmp_path / "net.onnx")[0])
        except ModelError:
            refused += 1
    assert 0 < refused < count
