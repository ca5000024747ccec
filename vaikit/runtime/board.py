"""Drives the board's DPU cores through VART, AMD's runtime."""

from __future__ import annotations

import functools
import math
import warnings
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from .errors import DeploymentError
from .manifest import Arrays
from .messages import DeploymentWarning
from .pools import RunnerPool, RunnerPools
from .system import contiguous_bytes, fingerprints_in, import_vart, query_board, vart_switch

_PAGE_BYTES = 4096


class Vart:
    """This executor runs subgraphs on the board's DPU cores. It assumes `cores` where the board cannot be asked."""

    def __init__(self, xmodel: Path, cores: int) -> None:
        xir, vart = import_vart()
        graph = xir.Graph.deserialize(str(xmodel))
        children = graph.get_root_subgraph().toposort_child_subgraph()
        subgraphs = [child for child in children if child.has_attr("device") and child.get_attr("device") == "DPU"]
        board = fingerprints_in(query_board())
        for subgraph in subgraphs:
            _check_fingerprint(xmodel, subgraph.get_attr("dpu_fingerprint"), board)
            _check_debug_mode(xmodel, subgraph)
        self.cores = len(board) or cores
        self._threads = ThreadPoolExecutor(self.cores)
        pools = {
            each.get_name(): RunnerPool(functools.partial(_Session, vart, each), *_memory(each)) for each in subgraphs
        }
        self._pools = RunnerPools(pools, self.cores, contiguous_bytes())
        # A runner reads its graph when it is destroyed, so the graph is held until the runners are gone.
        weakref.finalize(self, lambda pools, _: pools.release(), self._pools, graph)

    def tensors(self, subgraph: str) -> dict[str, tuple[int, int]]:
        if subgraph not in self._pools:
            return {}
        with self._pools.borrow(subgraph) as session:
            return session.tensors

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        count = len(next(iter(inputs.values())))
        is_spread = count > 1 and self.cores > 1
        with self._pools.borrow(subgraph, every_core=is_spread) as session:
            outputs = {name: np.empty((count, *dims[1:]), np.int8) for name, dims in session.outputs.items()}
            # VART goes by the order of its own tensors, ignores strides, and wants even inputs writable.
            sources = [np.require(inputs[name], np.int8, ["C", "W"]) for name in session.inputs]
        del session  # A runner that the pool releases must not live on here.

        def call(index: int) -> None:
            with self._pools.borrow(subgraph) as session:
                job = session.runner.execute_async(
                    *([array[index : index + 1] for array in side] for side in (sources, outputs.values()))
                )
                if status := session.runner.wait(job) or job[1]:
                    raise DeploymentError(f"VART ended {subgraph} with status {status}. See `dmesg` on the board.")

        list((self._threads.map if is_spread else map)(call, range(count)))
        return outputs


class _Session:
    """A session is one of VART's runners, with a description of its tensors."""

    def __init__(self, vart: Any, subgraph: Any) -> None:
        self.runner = vart.Runner.create_runner(subgraph, "run")
        inputs, outputs = self.runner.get_input_tensors(), self.runner.get_output_tensors()
        self.inputs, self.outputs = [each.name for each in inputs], {each.name: each.dims for each in outputs}
        self.tensors = {each.name: (math.prod(each.dims), each.get_attr("fix_point")) for each in (*inputs, *outputs)}


def _memory(subgraph: Any) -> tuple[int, int]:
    """Returns the bytes of contiguous memory that a subgraph's runners share, and those that each one takes."""
    if not subgraph.has_attr("reg_id_to_size"):
        return 0, 0
    sizes, kinds = subgraph.get_attr("reg_id_to_size"), subgraph.get_attr("reg_id_to_context_type")
    shared = sum(sizes[name] + _PAGE_BYTES for name in kinds if kinds[name] == "CONST")
    own = sum(sizes[name] + _PAGE_BYTES for name in kinds if kinds[name] != "CONST")
    return shared + len(subgraph.get_attr("mc_code")) + _PAGE_BYTES, own


def _check_debug_mode(xmodel: Path, subgraph: Any) -> None:
    """In debug mode VART runs only the code of a subgraph's children, and says nothing if they have none."""
    if vart_switch("XLNX_ENABLE_DEBUG_MODE", False) and not any(
        child.has_attr("mc_code") for child in subgraph.toposort_child_subgraph()
    ):
        raise DeploymentError(
            f"With XLNX_ENABLE_DEBUG_MODE=1, VART would run none of the code in {xmodel.name}. Unset that variable, or "
            "compile again."
        )


def _check_fingerprint(xmodel: Path, built: int, board: Sequence[int]) -> None:
    """Refuses an xmodel for another DPU, for which VART would kill the process at the first call."""
    for fingerprint in board:
        if fingerprint != built and not vart_switch("XLNX_ENABLE_FINGERPRINT_CHECK", True):
            warnings.warn(
                f"{xmodel.name} was built for fingerprint {built:#x}, and runs on {fingerprint:#x} only because "
                "XLNX_ENABLE_FINGERPRINT_CHECK=0. Check it with --selftest.",
                DeploymentWarning,
                stacklevel=1,
            )
        elif fingerprint != built:
            raise DeploymentError(
                f"{xmodel.name} was built for fingerprint {built:#x}, but this board's DPU is {fingerprint:#x}. "
                f"Rebuild it on the host:\n  vaikit compile {xmodel.parent.name} --arch {fingerprint:#x} -o rebuilt\n"
                f"or, from the xmodel alone, and then copy the new xmodel over this one:\n"
                f"  vaikit compile {xmodel.name} --arch {fingerprint:#x} -o rebuilt"
            )
