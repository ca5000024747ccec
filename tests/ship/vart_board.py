"""A board on this machine: Python 3.9 where there is one, and AMD's own runtime from Debian, over vaikit's simulator.

To run any deployment on it:  python -m tests.ship.vart_board FOLDER [run.py's arguments]
"""

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import shutil
import socketserver
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

from vaikit import xmodel
from vaikit.arch import resolve_target
from vaikit.sim import Simulator

SOURCES = Path(__file__).with_name("board")
BOARD_PYTHON = Path(__file__).parents[2] / ".venv-board/bin/python"
PYTHON = BOARD_PYTHON if BOARD_PYTHON.exists() else Path(sys.executable)
HAS_VART = all(map(os.path.exists, ("/usr/include/vart", "/usr/include/xir/graph", "/usr/include/pybind11")))


@functools.cache
def built():
    """Returns the folder of the shim and the binding, which are built once for each version of their sources."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.cpp")))
    folder = PYTHON.parents[1] / f"vart-{hashlib.sha256(sources).hexdigest()[:12]}"
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "vart_binding.so").exists():
            subprocess.run(["make", "-s", "-C", SOURCES, f"OUT={folder}", f"PYTHON={PYTHON}"], check=True)
    return folder


class DpuTimeout(Exception):
    """Raised from `Board.execute`, this makes the call time out."""


class Board:
    """`calls` lists the core of every call."""

    def __init__(self, home, arch="ZCU104", cma=2**31):
        self.home, self.target, self.cma = home, resolve_target(arch), cma
        self.calls, self._simulators = [], {}
        self.tools, self.modules = home / "bin", home / "modules"
        self.tools.mkdir()
        self.modules.mkdir()
        self.without("vaikit")

    def without(self, *modules):
        for module in modules:
            (self.modules / f"{module}.py").write_text("raise ImportError('not on this board')")

    def install(self, folder):
        return shutil.copytree(folder, self.home / "deployed", ignore=shutil.ignore_patterns("host"))

    def has_xdputil(self):
        core = {"fingerprint": self.target.fingerprint_hex, "DPU Frequency (MHz)": self.target.clock_mhz}
        kernels = [core] * self.target.cores + [{"fingerprint": "0x0"}]
        (self.tools / "xdputil").write_text(f"#!/bin/sh\necho '{json.dumps({'kernels': kernels})}'\n")
        (self.tools / "xdputil").chmod(0o755)

    def run(self, *words, status=0, **variables):
        """Runs the board's Python, and returns all that it prints."""
        done = self.call(*words, capture_output=True, text=True, timeout=300, variables=variables)
        assert done.returncode == status, done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout + done.stderr

    def call(self, *words, variables, cwd=None, **options):
        with self._device() as device:
            environment = os.environ | {
                "PATH": str(self.tools),
                "PYTHONPATH": f"{self.modules}:{SOURCES}:{built()}",
                "LD_PRELOAD": str(built() / "device.so"),
                "TEST_DPU_HOME": device,
                "TEST_DPU_CORES": str(self.target.cores),
                "TEST_DPU_FINGERPRINT": self.target.fingerprint_hex,
                "TEST_DPU_CMA": str(self.cma),
                **variables,
            }
            return subprocess.run([PYTHON, *map(str, words)], cwd=cwd or self.home, env=environment, **options)

    @contextlib.contextmanager
    def _device(self):
        board = self

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                process, *numbers = map(int, self.rfile.readline().split())
                with contextlib.suppress(DpuTimeout):
                    board._serve(np.memmap(Path(device, str(process)), np.int8), *numbers)
                    self.wfile.write(b"!")

        with tempfile.TemporaryDirectory() as device, socketserver.UnixStreamServer(f"{device}/socket", Handler) as hub:
            threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
            try:
                yield device
            finally:
                hub.shutdown()

    def execute(self, program, regions):
        """Does what the DPU does. A test plants faults by overriding this."""
        results = self._simulator(program).run({str(number): contents for number, contents in regions.items()})
        for name, contents in results.items():
            regions[int(name)][:] = contents

    def _simulator(self, program):
        key = program.code, program.inputs
        if key not in self._simulators:
            self._simulators[key] = Simulator(program)
        return self._simulators[key]

    def _serve(self, memory, core, *spans):
        code, *buffers = (memory[start : start + size] for start, size in zip(spans[::2], spans[1::2], strict=True))
        regions = {number: buffer for number, buffer in enumerate(buffers) if buffer.size}
        # The DPU knows no tensors, so each whole region is both an input and an output.
        kinds = {number: xmodel.DdrRegion(xmodel.RegionKind.INTERFACE, each.size) for number, each in regions.items()}
        whole = tuple(xmodel.DdrTensor(str(number), each.shape, 0, number, 0) for number, each in regions.items())
        self.calls.append(core)
        self.execute(xmodel.DpuProgram("dpu", self.target.fingerprint, code.tobytes(), kinds, whole, whole), regions)


if __name__ == "__main__":
    deployment = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        fingerprint = json.loads((deployment / "manifest.json").read_text())["target"]["fingerprint"]
        machine = Board(Path(scratch), fingerprint)
        result = machine.call(deployment / "run.py", *sys.argv[2:], variables={}, cwd=Path.cwd())
    print(f"VART called the DPU {len(machine.calls)} times.", file=sys.stderr)
    sys.exit(result.returncode)
