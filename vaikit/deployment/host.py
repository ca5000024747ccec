"""A deployment opened on a host: the board's runner, handed one of vaikit's executors."""

from pathlib import Path

import onnx_ir as ir

from vaikit import runner, xmodel
from vaikit.deployment.executors import ReferenceDpu, SimulatedDpu, check_belongs
from vaikit.deployment.manifest import read_manifest
from vaikit.errors import DeploymentError
from vaikit.ir.storage import load_model
from vaikit.reference import FloatExecutor
from vaikit.runner import Arrays, Json

EXECUTORS = ("sim", "reference", "float", "board")


def load_graph(folder: Path, variant: Json, kind: str) -> ir.Model:
    """A variant's "float", "rewritten" or "quantized" graph, from host/."""
    name = variant[f"{kind}_graph"]
    if name is None:
        raise DeploymentError(
            f"{folder} has no {kind} graph, because it was compiled from an xmodel or an already quantized file. "
            "Compile from the float model."
        )
    if not (folder / name).is_file():
        raise DeploymentError(f"{folder / name} is missing. Use the folder as it was compiled, with host/ in it.")
    return load_model(folder / name)


def load_xmodel(folder: Path, manifest: Json) -> xmodel.Graph:
    graph = xmodel.read_xmodel(folder / manifest["xmodel"])
    check_belongs(graph, manifest)
    return graph


class _FloatRunner(runner.Runner):
    """Runs the model as it was imported, with the runner's handling of batches, types and states."""

    def __init__(self, folder: Path, manifest: Json) -> None:
        super().__init__(folder, {**manifest, "ranges": {}}, None)
        self._executors: dict[str, FloatExecutor] = {}

    def _execute(self, variant: Json, feeds: Arrays) -> Arrays:
        if variant["float_graph"] not in self._executors:
            self._executors[variant["float_graph"]] = FloatExecutor(load_graph(self.folder, variant, "float"))
        return self._executors[variant["float_graph"]].run(feeds)


def open_runner(folder: Path, on: str) -> runner.Runner:
    if on not in EXECUTORS:
        raise DeploymentError(f"Cannot run on {on!r}. Choose one of: {', '.join(EXECUTORS)}.")
    manifest = read_manifest(folder)
    if on == "float":
        return _FloatRunner(folder, manifest)
    if on == "board":
        return runner.load(folder)
    executor = SimulatedDpu if on == "sim" else ReferenceDpu
    return runner.Runner(folder, manifest, executor(load_xmodel(folder, manifest)) if manifest["xmodel"] else None)
