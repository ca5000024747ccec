"""This module finds out what the board has: AMD's Python modules, its DPU cores, and its contiguous memory."""

from __future__ import annotations

import importlib.util
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from .errors import DeploymentError
from .messages import require

# DPU-PYNQ keeps AMD's modules outside its Python's path, and copies the overlay that it loads to a fixed place.
_PYNQ_MODULES = "/usr/lib/python3/site-packages"
_PYNQ_FIRMWARE = "/usr/lib/dpu.xclbin"


def import_vart() -> tuple[Any, Any]:
    """Returns AMD's modules `xir` and `vart`."""
    if importlib.util.find_spec("pynq_dpu"):
        if _PYNQ_MODULES not in sys.path:
            sys.path.append(_PYNQ_MODULES)
        # /etc/vart.conf may name another design until DpuOverlay.load_model is called, and that can crash the board.
        # VART prefers this variable to it, so no system file has to change.
        if not os.environ.get("XLNX_VART_FIRMWARE"):
            if not os.path.isfile(_PYNQ_FIRMWARE):
                raise DeploymentError(
                    "No DPU overlay has been loaded. Call pynq_dpu.DpuOverlay('dpu.bit') first, or set "
                    "XLNX_VART_FIRMWARE to the .xclbin file of the design that is loaded."
                )
            os.environ["XLNX_VART_FIRMWARE"] = _PYNQ_FIRMWARE
    remedy = "They come with the board's Vitis AI or DPU-PYNQ image. On a host, use `vaikit run` with --on sim."
    return require("xir", "Running on the DPU", remedy), require("vart", "Running on the DPU", remedy)


def vart_switch(name: str, default: bool) -> bool:
    """Reads one of VART's own switches from the environment."""
    number = re.match(r"\s*[-+]?\d+", os.environ.get(name, ""))
    return bool(int(number[0])) if number else default


def query_board() -> str:
    """Returns what `xdputil query` prints, or nothing where the board cannot be asked."""
    command = ["xdputil", "query"]
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def fingerprints_in(query: str) -> list[int]:
    """Returns the fingerprint of each DPU core."""
    fingerprints = (int(digits, 16) for digits in re.findall(r'"fingerprint"\s*:\s*"(?:0[xX])?([0-9a-fA-F]+)"', query))
    return [fingerprint for fingerprint in fingerprints if fingerprint]  # The softmax core has 0.


def contiguous_bytes() -> float:
    """Returns how much contiguous memory (CMA) the DPU's runners may take."""
    if limit := os.environ.get("VAIKIT_CMA_MB"):
        if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", limit.strip()):
            raise DeploymentError(f"VAIKIT_CMA_MB is {limit!r}, but must be a number of megabytes, such as 256.")
        return float(limit) * 2**20
    # CmaFree is no guide, as the kernel lends the area to its page cache. A tenth is left to the display and others.
    meminfo = Path("/proc/meminfo")
    total = re.search(r"CmaTotal:\s*([1-9]\d*) kB", meminfo.read_text() if meminfo.exists() else "")
    return int(total[1]) * 1024 * 0.9 if total else math.inf
