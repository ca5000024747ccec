"""Runs AMD's compiler, vai_c_xir, from PATH or in a Docker image."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from vaikit import xmodel
from vaikit.arch import Target
from vaikit.errors import MachineCodeError, ModelError

TOOL = "vai_c_xir"
NATIVE_ADVICE = "Or leave out --backend, and vaikit generates the code itself."

_LOG_LINES_SHOWN = 8
_SECONDS_TO_STOP = 30
# AMD's images keep the compiler in a conda environment that is not active, and whose name depends on the framework.
_IN_AMDS_IMAGE = """\
conda=/opt/vitis_ai/conda
if ! command -v "$1" > /dev/null; then
    for found in "$conda"/envs/*/bin/"$1"; do
        [ -x "$found" ] && . "$conda/etc/profile.d/conda.sh" && conda activate "${found%/bin/*}" && break
    done
fi
exec "$@"
"""


def run_compiler(
    quantized: xmodel.Graph, target: Target, *, image: str | None, timeout: float
) -> tuple[xmodel.Graph, str]:
    """Returns the compiled file and the compiler's log."""
    with tempfile.TemporaryDirectory(prefix="vaikit-vitis-", ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        source, arch, results = folder / "quantized.xmodel", folder / "arch.json", folder / "compiled"
        source.write_bytes(xmodel.write_xmodel(quantized))
        arch.write_text(json.dumps({"fingerprint": target.fingerprint_hex}))
        results.mkdir()
        command = [TOOL, "-x", str(source), "-a", str(arch), "-o", str(results), "-n", quantized.name]
        log = _run_in_docker(command, image, folder, timeout) if image else _run_from_path(command, folder, timeout)
        result = results / f"{quantized.name}.xmodel"
        if not result.is_file():
            raise _failure("wrote no xmodel", log)
        try:
            return xmodel.read_xmodel(result.read_bytes()), log
        except ModelError as error:
            raise _failure("wrote an xmodel that cannot be read", log) from error


def _run_from_path(command: Sequence[str], folder: Path, timeout: float) -> str:
    if not (tool := shutil.which(TOOL)):
        raise MachineCodeError(
            f"--backend vitis needs AMD's compiler, and {TOOL} is not on PATH. Activate Vitis AI's conda environment, "
            f"or name its Docker image with --vitis-image. {NATIVE_ADVICE}"
        )
    return _run([os.path.abspath(tool), *command[1:]], folder, timeout, TOOL)


def _run_in_docker(command: Sequence[str], image: str, folder: Path, timeout: float) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w./:@-]*", image, re.ASCII):
        raise MachineCodeError(f"{image!r} is not the name of a Docker image. Give one as `docker images` lists it.")
    if not (found := shutil.which("docker")):
        raise MachineCodeError(
            f"--vitis-image needs Docker, and docker is not on PATH. Install it, or run vaikit where {TOOL} is on "
            f"PATH. {NATIVE_ADVICE}"
        )
    docker, container = os.path.abspath(found), folder.name
    options = ["--rm", "--name", container, "--network", "none", "--user", f"{os.getuid()}:{os.getgid()}"]
    options += ["-e", f"HOME={folder}", "-v", f"{folder}:{folder}", "-w", str(folder), "--entrypoint", "bash"]
    in_image = [docker, "run", *options, image, "-c", _IN_AMDS_IMAGE, "bash", *command]
    try:
        return _run(in_image, folder, timeout, f"{TOOL} in the Docker image {image}")
    except BaseException:
        # A container outlives the client that started it.
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run([docker, "rm", "--force", container], capture_output=True, timeout=_SECONDS_TO_STOP)
        raise


def _run(command: Sequence[str], folder: Path, timeout: float, subject: str) -> str:
    log_file = folder / "compiler.log"
    with log_file.open("wb") as output:
        try:
            process = subprocess.Popen(
                command, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise MachineCodeError(f"Cannot start {command[0]}: {error.strerror}. {NATIVE_ADVICE}") from error
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        raise MachineCodeError(
            f"{subject} did not finish in {timeout:g} seconds. Allow it more with --vitis-timeout. {NATIVE_ADVICE}"
        ) from None
    finally:
        if process.returncode is None:
            # vai_c_xir is a script, and the compiler proper is its child.
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    log = log_file.read_text(encoding="utf-8", errors="replace")
    if status:
        ending = f"exited with status {status}" if status > 0 else f"crashed ({signal.strsignal(-status)})"
        raise _failure(ending, log, subject)
    return log


def _failure(what: str, log: str, subject: str = TOOL) -> MachineCodeError:
    """A fatal error is followed by a stack trace, which says less than the error."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    shown = [line for line in lines if re.search(r"\[(FATAL|ERROR)\]", line)] or lines
    quoted = "".join(f"\n  {line[:400]}" for line in shown[-_LOG_LINES_SHOWN:]) or "\n  (nothing)"
    return MachineCodeError(f"{subject} {what}. It said:{quoted}\nMend what it names. {NATIVE_ADVICE}")
