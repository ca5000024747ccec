"""Bad input gets a message, and neither that nor a kill, a full disk or a rival compile harms what was there."""

import errno
import json
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import vaikit
from tests.ship import models
from vaikit.deployment import folder as folders
from vaikit.deployment.verify import verify


@pytest.fixture
def untouched(copy):
    """An earlier deployment, which the test must leave as it was, with nothing hidden beside it."""
    before = models.contents(copy)
    yield copy
    assert models.contents(copy) == before
    assert not list(copy.parent.glob(".*"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "empty"),
        (slice(3000), "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
    ],
)
def test_a_bad_model_is_explained(cli, files, tmp_path, untouched, content, cause):
    if content is not None:
        data = (files / "net.onnx").read_bytes()[content] if isinstance(content, slice) else content
        (tmp_path / "bad.onnx").write_bytes(data)
    assert cause in cli("compile", "bad.onnx", "--arch", "ZCU104", "-o", untouched, status=1).stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--arch", "ZCU105"], "ZCU104"),
        (["--arch", "DPUCZDX8G_ISA0_B4096_MAX_BG2"], "ISA0"),
        (["--arch", "VCK190"], "Versal"),
        (["--arch", "ZCU104", "--calib", "absent.npy"], "absent.npy"),
        (["--arch", "ZCU104", "--shape", "picture=1,3,12,12"], "image"),
        (["--arch", "ZCU104", "-n", "../escape"], "file's name"),
    ],
)
def test_a_bad_flag_is_explained(cli, files, untouched, words, cause):
    assert cause in cli("compile", files / "net.onnx", *words, "-o", untouched, status=1).stderr


def test_paths_may_hold_spaces_and_any_letters(cli, files, tmp_path):
    (tmp_path / "мои модели").mkdir()
    models.classifier(tmp_path / "мои модели/网络 v2.ONNX")
    (tmp_path / "my arch.json").write_bytes(b'\xef\xbb\xbf{\r\n"fingerprint": "0X101000016010407"\r\n}\r\n')
    assert (
        "Next: vaikit verify 'build/网络 v2'" in cli("compile", "мои модели/网络 v2.ONNX", "-a", "my arch.json").stdout
    )
    cli("run", "build/网络 v2", files / "images.npy", "--on", "reference")


def test_a_folder_of_the_users_is_never_replaced(cli, files, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/manifest.json").write_text('{"files": {}}')
    for output, cause in [("mine", "left alone"), ("mine/manifest.json", "is a file"), (".", "working directory")]:
        assert cause in cli("compile", files / "net.onnx", "-a", "ZCU104", "-o", output, status=1).stderr
    assert models.contents(tmp_path) == {"mine/manifest.json": b'{"files": {}}'}


@pytest.mark.parametrize("can_exchange", [True, False])
def test_compiling_again_keeps_the_users_files_and_edits(cli, files, copy, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(folders, "_exchange", lambda *_: False)
    (copy / "photos").mkdir()
    for name in ("notes.txt", "photos/cat.png", "host/mine.txt", "run.py"):
        (copy / name).write_text(name)
    cli("compile", files / "mixed.onnx", "--arch", "ZCU104", "-o", copy)
    found = models.contents(copy)
    assert [name for name in found if name.endswith(".xmodel")] == ["mixed.xmodel"]
    assert all(found[name] == name.encode() for name in ("notes.txt", "photos/cat.png", "host/mine.txt"))
    assert found["run.py.edited"] == b"run.py"
    cli("verify", copy)


def test_no_command_writes_over_its_own_input(cli, classifier, tmp_path):
    models.classifier(tmp_path / "m.onnx")
    np.savez("in.npz", models.images(1))
    before = models.contents(tmp_path)
    cli("quantize", "m.onnx", "-a", "ZCU104", "-o", "./m.onnx", status=1)
    cli("inspect", "m.onnx", "-a", "ZCU104", "--html", "m.onnx", status=1)
    cli("run", classifier, "in.npz", "-o", "in.npz", status=1)
    cli("run", classifier, ".", "-o", "in.npz", status=1)
    assert models.contents(tmp_path) == before


def test_a_deployment_is_not_replaced_by_a_rebuild_of_its_xmodel(cli, untouched):
    assert "is a part of" in cli("compile", untouched / "net.xmodel", "-a", "KV260", "-o", untouched, status=1).stderr


def test_a_full_disk(cli, files, untouched, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in cli("compile", files / "mixed.onnx", "-a", "ZCU104", "-o", untouched, status=1).stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_while_writing(cli, files, untouched, number):
    program = (
        "import os; from vaikit.compiler import deliver; from vaikit.cli import main; "
        f"deliver.write_manifest = lambda *_: os.kill(os.getpid(), {number:d}); main()"
    )
    words = ["compile", files / "mixed.onnx", "--arch", "ZCU104", "-o", untouched]
    assert subprocess.run([sys.executable, "-c", program, *words]).returncode in (-number, 128 + number)
    if number == signal.SIGKILL:  # The next compile to that folder clears up, even if it fails.
        assert list(untouched.parent.glob(".vaikit-*"))
        cli("compile", "absent.h5", *words[2:], status=1)


def test_two_compiles_at_once_leave_one_whole_folder(classifier, mixed, copy):
    def write(source):
        with folders.staged_folder(copy) as staging:
            for name, data in models.contents(source).items():
                (staging / name).parent.mkdir(exist_ok=True)
                (staging / name).write_bytes(data)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, [classifier, mixed] * 6))
    assert models.contents(copy) in (models.contents(classifier), models.contents(mixed))
    assert os.listdir(copy.parent) == ["copy"]


def test_a_newer_format_is_refused_by_name(cli, files, copy):
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | {"format": 3}))
    assert "format 3" in cli("run", copy, files / "images.npy", status=1).stderr


def _places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from _places(value[key])


def damaged(text, choose):
    junk = [None, True, -1, 0, 3, 2**40, 1e308, "", "../../x", "image", "dpu", "object", [], [0], [None], [2**30], {}]
    document = json.loads(text)
    holder, key = choose.choice(list(_places(document)))
    if choose.random() < 0.2:
        del holder[key]
    else:
        holder[key] = choose.choice(junk)
    return json.dumps(document)


def is_refused(action):
    try:
        action()
    except vaikit.VaikitError:
        return True
    return False


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trials", [100, pytest.param(4000, marks=pytest.mark.slow)])
def test_a_damaged_manifest_is_used_or_refused(copy, trials):
    original, choose = (copy / "manifest.json").read_text(), random.Random(trials)
    actions = [
        lambda: vaikit.load(copy, "reference").run(models.images(2)),
        lambda: vaikit.load(copy, "float").run(models.images(2)),
        lambda: vaikit.load(copy).evaluate(models.images(2)),
        lambda: vaikit.inspect(copy, "KV260"),
        lambda: verify(copy),
    ]
    refused = 0
    for _ in range(trials):
        (copy / "manifest.json").write_text(damaged(original, choose))
        refused += is_refused(choose.choice(actions))
    assert trials / 2 < refused < trials


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trials", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_quantized_file_with_damaged_records_is_used_or_refused(classifier, tmp_path, trials):
    model, choose = onnx.load(classifier / "host/quantized.onnx"), random.Random(trials)
    entries = [entry for entry in model.metadata_props if entry.value.startswith("{")]
    refused = 0
    for _ in range(trials):
        entry = choose.choice(entries)
        original, entry.value = entry.value, damaged(entry.value, choose)
        onnx.save(model, tmp_path / "q.onnx")
        entry.value = original
        refused += is_refused(lambda: vaikit.compile(tmp_path / "q.onnx", "KV260", output=tmp_path / "out"))
    assert 0 < refused < trials
