"""Drives the board's DPU cores through VART, AMD's runtime."""

from __future__ import annotations

import math
import queue
import re
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from .errors import DeploymentError
from .manifest import Arrays
from .messages import require


def _query_board() -> list[int]:
    """Returns each DPU core's fingerprint, or nothing where the board cannot be asked."""
    tool = shutil.which("xdputil")
    if tool is None:
        return []
    try:
        answer = subprocess.run([tool, "query"], capture_output=True, text=True, errors="replace", timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    fingerprints = (int(digits, 16) for digits in re.findall(r'"fingerprint"\s*:\s*"(?:0[xX])?([0-9a-fA-F]+)"', answer))
    return [fingerprint for fingerprint in fingerprints if fingerprint]  # The softmax core has 0.


class Vart:
    """This executor runs subgraphs on the board's DPU cores."""

    def __init__(self, xmodel: Path, cores: int) -> None:
        remedy = "They come with the board's Vitis AI or DPU-PYNQ image. On a host, use `vaikit run` with --on sim."
        xir, vart = (require(module, "Running on the DPU", remedy) for module in ("xir", "vart"))
        if not xmodel.is_file():
            raise DeploymentError(f"{xmodel} is missing. Copy the whole deployment folder.")
        self._graph = xir.Graph.deserialize(str(xmodel))  # The subgraphs live only as long as their graph.
        children = self._graph.get_root_subgraph().toposort_child_subgraph()
        subgraphs = [child for child in children if child.has_attr("device") and child.get_attr("device") == "DPU"]
        board = _query_board()
        for subgraph in subgraphs:
            _check_fingerprint(xmodel, subgraph.get_attr("dpu_fingerprint"), board)
        self.cores = len(board) or cores
        self._threads = ThreadPoolExecutor(self.cores)
        self._idle: dict[str, queue.SimpleQueue[Any]] = {}
        self._tensors: dict[str, dict[str, tuple[int, int]]] = {}
        for subgraph in subgraphs:
            # Runners get cores in turn as they are made, so these cover every core.
            idle = self._idle[subgraph.get_name()] = queue.SimpleQueue()
            for _ in range(self.cores):
                idle.put(runner := vart.Runner.create_runner(subgraph, "run"))
            self._tensors[subgraph.get_name()] = {
                each.name: (math.prod(each.dims), each.get_attr("fix_point"))
                for each in (*runner.get_input_tensors(), *runner.get_output_tensors())
            }

    def tensors(self, subgraph: str) -> dict[str, tuple[int, int]]:
        return self._tensors.get(subgraph, {})

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        count = len(next(iter(inputs.values())))
        items = [{name: array[index] for name, array in inputs.items()} for index in range(count)]
        results = list((self._threads.map if count > 1 else map)(lambda item: self._call(subgraph, item), items))
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def _call(self, subgraph: str, item: Arrays) -> Arrays:
        runner = self._idle[subgraph].get()  # A runner is not re-entrant.
        try:
            # VART goes by the order of its own tensors, ignores strides, and wants even inputs writable.
            inputs = [item[each.name].reshape(each.dims).copy() for each in runner.get_input_tensors()]
            outputs = {each.name: np.empty(each.dims, np.int8) for each in runner.get_output_tensors()}
            job = runner.execute_async(inputs, list(outputs.values()))
            status = runner.wait(job) or job[1]
        finally:
            self._idle[subgraph].put(runner)
        if status:
            raise DeploymentError(f"VART ended {subgraph} with status {status}. See `dmesg` on the board.")
        return outputs


def _check_fingerprint(xmodel: Path, built: int, board: Sequence[int]) -> None:
    """Refuses an xmodel for another DPU, for which VART would kill the process at the first call."""
    for fingerprint in board:
        if fingerprint != built:
            raise DeploymentError(
                f"{xmodel.name} was built for fingerprint {built:#x}, but this board's DPU is {fingerprint:#x}. "
                f"Rebuild it on the host:\n  vaikit compile {xmodel.parent.name} --arch {fingerprint:#x} -o rebuilt\n"
                f"or, from the xmodel alone, and then copy the new xmodel over this one:\n"
                f"  vaikit compile {xmodel.name} --arch {fingerprint:#x} -o rebuilt"
            )
