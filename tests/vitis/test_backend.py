"""`--backend vitis`, with stand-ins for AMD's compiler and for Docker."""

import os
import shlex
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import vaikit
from tests.graph.building import parse, random
from tests.shared_data import SHARED, needs_shared
from tests.vitis.files import gan_as_compiled, saved
from tests.vitis.graphs import EVERY_OPERATOR, TARGET, placeholder_code
from vaikit.arch import resolve_target
from vaikit.compiler.vitis_backend import compile_with_vitis
from vaikit.errors import MachineCodeError
from vaikit.xmodel.assemble import assemble

CHECKOUT = Path(__file__).parents[2]
STAND_IN = (
    f'PYTHONPATH={shlex.quote(str(CHECKOUT))} exec {shlex.quote(sys.executable)} -m tests.vitis.stand_in_compiler "$@"'
)
GRAPH = EVERY_OPERATOR[0]
DATA = {"a": random(8, 4, 6, 6), "b": random(8, 4, 6, 6, seed=1)}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes shell scripts into a folder that, with a few of the system's programs, is all of PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("bash", "cp", "sleep"):
        (folder / name).symlink_to(f"/bin/{name}")
    monkeypatch.setenv("PATH", str(folder))

    def write(name, script):
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)

    return write


def copying(path):
    return f'cp {shlex.quote(str(path))} "$6/$8.xmodel"'


def compiled_file(folder, graph=GRAPH, target=TARGET):
    return saved(assemble("net", [(graph, placeholder_code(graph))], target)[0], folder)


def compile_graph(image=None, timeout=60):
    return compile_with_vitis("net", [GRAPH], TARGET, image=image, timeout=timeout)


@pytest.fixture
def two_branches(tmp_path):
    text = """net (float[1,4,6,6] a, float[1,4,6,6] b) => (float[1,4,3,3] y, float[1,4,6,6] z) {
        [left] convolved = Conv(a, w)
        [right] z = Conv(b, v)
        [pool] y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(convolved)
    }"""
    onnx.save(parse(text, w=random(4, 4, 1, 1), v=random(4, 4, 1, 1, seed=1)), tmp_path / "net.onnx")

    def build(backend):
        return vaikit.compile(tmp_path / "net.onnx", "ZCU104", calib=DATA, backend=backend, output=tmp_path / backend)

    return build


def devices_of(deployment, layer):
    parts = deployment.report["subgraphs"]
    return {part["device"] for part in parts for node in part["nodes"] if layer in node["layers"]}


def test_the_folder_is_the_same_though_the_graph_is_cut_in_two(install, two_branches):
    install("vai_c_xir", STAND_IN)
    native, amds = two_branches("native"), two_branches("vitis")
    assert {path.name for path in amds.folder.iterdir()} == {path.name for path in native.folder.iterdir()}
    assert [part["device"] for part in amds.report["subgraphs"]].count("DPU") == 2
    assert "2 DPU subgraphs where vaikit's own makes 1" in str(amds.report["notes"])
    # Only vaikit's own backend is given finer weight positions, so the bytes are equal for one quantized graph only.
    rebuilt = vaikit.compile(amds.folder, "ZCU104", output=amds.folder.with_name("rebuilt"))
    np.testing.assert_equal(amds.run(DATA), rebuilt.run(DATA))
    np.testing.assert_allclose(amds.run(DATA)["z"], native.run(DATA)["z"], atol=2**-4)


def test_a_layer_that_amds_compiler_refuses_runs_on_the_cpu_with_its_reason(install, two_branches, monkeypatch):
    install("vai_c_xir", STAND_IN)
    monkeypatch.setenv("REFUSED_TYPE", "maxpool2d")
    with pytest.warns(UserWarning, match="'pool'.*Too wide"):
        amds = two_branches("vitis")
    native = two_branches("native")
    assert "DPU" in devices_of(native, "pool") - devices_of(amds, "pool")
    np.testing.assert_allclose(amds.run(DATA)["y"], native.run(DATA)["y"], atol=0.3)


@needs_shared
def test_a_real_result_of_amds_compiler_is_delivered(install, tmp_path):
    """That compiler left the first reshape of this model on the CPU, and named every tensor in its own way."""
    install("vai_c_xir", copying(SHARED / "vendor/gan_b1600.xmodel"))
    source, noise = gan_as_compiled(tmp_path), random(2, 128)
    native, amds = (
        vaikit.compile(source, "Ultra96:pynq", backend=backend, output=tmp_path / backend)
        for backend in ("native", "vitis")
    )
    np.testing.assert_equal(amds.run(noise), native.run(noise))
    np.testing.assert_equal(vaikit.load(amds.folder, on="reference").run(noise), native.run(noise))


def test_the_compiler_runs_in_the_named_image(install, tmp_path):
    install("vai_c_xir", copying(compiled_file(tmp_path)))
    install(
        "docker", f'echo "$@" > {tmp_path}/arguments; while [ "$1" != amd/vitis:3.0 ]; do shift; done; shift; bash "$@"'
    )
    assert compile_graph("amd/vitis:3.0").graphs[0].steps == GRAPH.steps
    assert f"--network none --user {os.getuid()}:{os.getgid()}" in (tmp_path / "arguments").read_text()


def test_a_container_that_takes_too_long_is_removed(install, tmp_path):
    install("docker", f'echo "$1 $2 $3 $4" >> {tmp_path}/calls; [ "$1" = rm ] || sleep 60')
    with pytest.raises(MachineCodeError, match="did not finish"):
        compile_graph("image", timeout=0.5)
    started, removed = (line.split() for line in (tmp_path / "calls").read_text().splitlines())
    assert removed == ["rm", "--force", started[3]]


def test_a_time_out_stops_the_compilers_children(install, tmp_path):
    install("vai_c_xir", f"(sleep 1; : > {tmp_path}/survived) & wait")
    with pytest.raises(MachineCodeError, match=r"did not finish in 0\.2 seconds.*--vitis-timeout"):
        compile_graph(timeout=0.2)
    time.sleep(1.2)
    assert not (tmp_path / "survived").exists()


@pytest.mark.parametrize(
    ("image", "message"),
    [(None, "vai_c_xir is not on PATH"), ("image", "docker is not on PATH"), ("-v", "not the name of a Docker image")],
)
def test_a_missing_tool_is_named(install, image, message):
    with pytest.raises(MachineCodeError, match=message):
        compile_graph(image)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo '[UNILOG][FATAL][X] Bad shape'; echo '@ 0x7f trace'; exit 1", "status 1. It said:\n.*Bad shape\nMend"),
        ("kill -SEGV $$", r"crashed \(Segmentation fault\)"),
        (r"printf 'Done \377'", "wrote no xmodel. It said:\n  Done"),
        ('echo rubbish > "$6/$8.xmodel"', "cannot be read"),
        ('cp "$2" "$6/$8.xmodel"', "no DPU subgraph"),
    ],
)
def test_a_failure_is_explained(install, script, message):
    install("vai_c_xir", script)
    with pytest.raises(MachineCodeError, match=message):
        compile_graph()


def test_a_file_for_another_fingerprint_is_refused(install, tmp_path):
    install("vai_c_xir", copying(compiled_file(tmp_path, target=resolve_target("0x101000016010407"))))
    with pytest.raises(MachineCodeError, match="0x101000016010407, not for 0x101000056010407"):
        compile_graph()


def test_a_file_with_other_tensors_is_refused(install, tmp_path):
    install("vai_c_xir", copying(compiled_file(tmp_path, EVERY_OPERATOR[2])))
    with pytest.raises(MachineCodeError, match="cannot trace"):
        compile_graph()
