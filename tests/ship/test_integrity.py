"""A damaged file never gives other numbers silently, and an xmodel that vaikit rebuilt may be copied in."""

import json
import shutil
import warnings

import numpy as np
import pytest

import vaikit
from tests.ship import models
from vaikit import xmodel
from vaikit.errors import DeploymentError, ModelError

pytestmark = pytest.mark.filterwarnings("error")


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    data[data.index(xmodel.dpu_subgraphs(xmodel.read_xmodel(path))[0].regions[0].data) + 100] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("on", ["sim", "reference"])
def test_a_flipped_bit_is_refused(copy, on):
    flip_a_weight(copy / "net.xmodel")
    with pytest.raises(DeploymentError, match="damaged"):
        vaikit.load(copy, on)


def test_a_flipped_bit_is_refused_on_the_board(board, classifier):
    flip_a_weight(board.install(classifier) / "net.xmodel")
    assert "net.xmodel is damaged" in board.run("deployed/run.py", status=1)


def test_a_rebuild_does_not_launder_a_flipped_bit(copy, tmp_path):
    flip_a_weight(copy / "net.xmodel")
    with pytest.raises(ModelError, match="checksum"):
        vaikit.compile(copy / "net.xmodel", "Ultra96", output=tmp_path / "rebuilt")


def test_a_rebuilt_xmodel_is_taken_until_it_is_damaged(classifier, copy, tmp_path):
    rebuilt = vaikit.compile(copy / "net.xmodel", "Ultra96", output=tmp_path / "rebuilt").folder
    shutil.copy(rebuilt / "net.xmodel", copy)
    found, expected = (vaikit.load(folder).run(models.images(2))["classes"] for folder in (copy, classifier))
    np.testing.assert_array_equal(found, expected)
    flip_a_weight(copy / "net.xmodel")
    with pytest.raises(DeploymentError, match="damaged"):
        vaikit.load(copy)


def test_a_sound_xmodel_of_other_weights_gives_a_warning(copy):
    graph = xmodel.read_xmodel(copy / "net.xmodel")
    weights = xmodel.dpu_subgraphs(graph)[0].regions[0].data
    (copy / "net.xmodel").write_bytes(xmodel.sealed(xmodel.write_xmodel(graph).replace(weights, weights[::-1])))
    with pytest.warns(UserWarning, match="another network"):
        vaikit.load(copy)


def test_format_1_only_warns_of_an_xmodel_without_a_checksum(copy):
    (copy / "manifest.json").write_text(json.dumps(json.loads((copy / "manifest.json").read_text()) | {"format": 1}))
    (copy / "net.xmodel").write_bytes(xmodel.write_xmodel(xmodel.read_xmodel(copy / "net.xmodel")))
    with pytest.warns(UserWarning, match="net.xmodel"):
        assert vaikit.load(copy).run(models.images(1))["classes"].shape == (1, 5)


def test_the_command_shows_the_warning(cli, files, copy):
    warnings.simplefilter("default")
    (copy / "cpu_0.onnx").write_bytes(b"")
    assert "Warning: " in (printed := cli("run", copy, files / "images.npy").stderr) and "cpu_0.onnx" in printed


def test_a_changed_cpu_subgraph_gives_a_warning(mixed, tmp_path):
    folder = shutil.copytree(mixed, tmp_path / "copy")
    steps = json.loads((folder / "manifest.json").read_text())["variants"][0]["steps"]
    path = folder / next(step["file"] for step in steps if step["kind"] == "cpu" and not step["numpy"])
    path.write_bytes(path.read_bytes().replace(b"vaikit", b"vaikiT"))
    with pytest.warns(UserWarning, match=f"{path.name} has changed"):
        vaikit.load(folder)
