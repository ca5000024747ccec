"""The main job from a wheel, a git URL and the Docker image, outside the checkout. These fetch packages."""

import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.ship import models

ROOT = Path(__file__).parents[2]
LOCK = ROOT / "requirements.lock"


def run(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, timeout=1800, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def uv(*words):
    return run(sys.executable, "-m", "uv", *words)


def installed(folder, *requirements):
    uv("venv", "--python", sys.executable, folder / "venv")
    uv("pip", "install", "--python", folder / "venv", *requirements)
    return folder / "venv/bin/vaikit"


def do_the_main_job(folder, *vaikit):
    models.classifier(folder / "net.onnx")
    shutil.copy(ROOT / "arch/KV260/arch.json", folder)
    assert "1 DPU subgraph" in run(*vaikit, "compile", "net.onnx", "--arch", "arch.json", cwd=folder)
    assert "passed   Simulator equals reference" in run(*vaikit, "verify", "build/net", cwd=folder)
    assert "<script" in (folder / "build/net/report.html").read_text()


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, folder)
    return folder


def test_the_lock_file_meets_every_bound():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = [Requirement(line) for line in LOCK.read_text().splitlines()]
    locked = {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in pins}
    for text in (
        *project["dependencies"],
        *(text for each in project["optional-dependencies"].values() for text in each),
    ):
        wanted = Requirement(text)
        # Which build of PyTorch is right depends on the machine, so the Makefile pins it.
        assert wanted.name in ("vaikit", "torch") or locked[canonicalize_name(wanted.name)] in wanted.specifier, text


@pytest.mark.slow
def test_a_wheel_made_from_the_sdist_is_whole_and_runs_on_the_lowest_bounds(clone, tmp_path):
    uv("build", "--out-dir", tmp_path, clone)
    (wheel,) = tmp_path.glob("*.whl")
    tracked = run("git", "ls-files", "vaikit", "arch", "transforms", cwd=clone).splitlines()
    wanted = {f"vaikit/{name.removeprefix('vaikit/')}" for name in tracked if (clone / name).is_file()}
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == wanted
    bounds = tomllib.loads((clone / "pyproject.toml").read_text())["project"]["dependencies"]
    do_the_main_job(tmp_path, installed(tmp_path, "--resolution", "lowest-direct", wheel, *bounds))


@pytest.mark.slow
def test_a_git_url_installs(clone, tmp_path):
    vaikit = installed(tmp_path, "--constraint", LOCK, f"git+file://{clone}")
    do_the_main_job(tmp_path, vaikit)
    (tmp_path / "graph.pbtxt").write_text('node { name: "x" op: "Placeholder" }')
    refusal = subprocess.run(
        [vaikit, "inspect", tmp_path / "graph.pbtxt", "-a", "KV260"], capture_output=True, text=True
    )
    assert refusal.returncode == 1 and "[tensorflow]" in refusal.stderr


@pytest.mark.slow
@pytest.mark.skipif("VAIKIT_TEST_BASE" not in os.environ, reason="VAIKIT_TEST_BASE names no Debian image for Buildah")
def test_the_image_compiles_as_the_calling_user(clone, tmp_path):
    settings = "CONTAINERS=buildah", "IMAGE=vaikit-test", "EXTRAS=", f"BASE={os.environ['VAIKIT_TEST_BASE']}"
    run("make", "docker", *settings, cwd=clone)
    print(run("buildah", "images", "vaikit-test"))
    container = run("buildah", "from", "vaikit-test").strip()
    try:
        assert run("buildah", "run", container, "id", "-u").strip() == "1000"
        assert run("buildah", "inspect", "-f", "{{.OCIv1.Config.Entrypoint}}", container).strip() == "[vaikit]"
        tmp_path.chmod(0o777)
        do_the_main_job(
            tmp_path, "buildah", "run", "--user", "4321:4321", "-v", f"{tmp_path}:/work", container, "vaikit"
        )
        assert (tmp_path / "build/net/net.xmodel").stat().st_uid == 4321
    finally:
        run("buildah", "rm", container)
        run("buildah", "rmi", "vaikit-test")
