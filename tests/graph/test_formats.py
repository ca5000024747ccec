import gzip
import io
import pickle
import zipfile

import h5py
import numpy as np
import pytest

from tests.graph.building import parse, random
from tests.shared_data import SHARED, needs_shared
from vaikit.errors import ModelError
from vaikit.frontends import Format, detect_format, read_model
from vaikit.ir import limits

ONNX = parse("g (float[1,80] x) => (float[] y) { y = MatMul(x, w) }", w=random(80, 40)).SerializeToString()
GRAPH_DEF = b"\n\x10\n\x01x\x12\x0bPlaceholder"
SAVED_MODEL = b"\x08\x01\x12\x14\x12\x12" + GRAPH_DEF


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def zipped(*names):
    def write(buffer):
        with zipfile.ZipFile(buffer, "w") as archive:
            for name in names:
                archive.writestr(name, "{}")

    return written(write)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (ONNX, Format.ONNX),
        (GRAPH_DEF, Format.GRAPH_DEF),
        (b'\xef\xbb\xbf# frozen\r\nnode {\r\n  name: "x"\r\n}', Format.GRAPH_DEF),
        (SAVED_MODEL, Format.SAVED_MODEL),
        (written(lambda buffer: h5py.File(buffer, "w").close()), Format.KERAS),
        (zipped("config.json", "model.weights.h5"), Format.KERAS),
    ],
    ids=lambda each: each if isinstance(each, Format) else "",
)
def test_content_decides_and_not_the_name(tmp_path, content, expected):
    (tmp_path / "my model.H5").write_bytes(content)
    assert detect_format(tmp_path / "my model.H5") is expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (ONNX[:2000], "cut short"),
        (zipped("config.json")[:-30], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b'{"class_name": "Sequential"}', "no weights"),
        (pickle.dumps({"weight": 1}), "torch.onnx.export"),
        (zipped("archive/data.pkl"), "torch.onnx.export"),
        (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
        (gzip.compress(ONNX), "Unpack"),
        (written(lambda buffer: np.savez(buffer, x=random(2))), "--calib"),
        (bytes(range(255, 0, -1)), "not a model"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_other_files_are_explained(tmp_path, content, cause):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=cause):
        read_model(tmp_path / "model.onnx")


def test_folders_and_missing_paths(tmp_path):
    with pytest.raises(ModelError, match="does not exist"):
        detect_format(tmp_path / "missing.h5")
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "saved_model.pb").write_bytes(SAVED_MODEL)
    assert detect_format(tmp_path / "1") is Format.SAVED_MODEL
    with pytest.raises(ModelError, match="Give a model inside it: 1"):
        detect_format(tmp_path)


def test_a_file_beyond_the_limit_is_not_read(tmp_path):
    with (tmp_path / "huge.onnx").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(ModelError, match="up to 2 GiB"):
        detect_format(tmp_path / "huge.onnx")


def test_an_object_that_is_no_model():
    with pytest.raises(ModelError, match="Cannot read a dict"):
        read_model({})


@needs_shared
def test_every_reference_model():
    by_suffix = dict.fromkeys((".h5", ".hdf5", ".keras"), Format.KERAS)
    by_suffix |= {".onnx": Format.ONNX, ".pb": Format.GRAPH_DEF, ".xmodel": Format.XMODEL, "": Format.SAVED_MODEL}
    paths = [path for folder in ("models/cases", "models/public", "vendor") for path in (SHARED / folder).iterdir()]
    expected = {path: by_suffix[path.suffix] for path in paths if path.suffix in by_suffix}
    assert {path: detect_format(path) for path in expected} == expected
