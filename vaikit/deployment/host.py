"""This module opens a deployment on a host, by handing the runtime one of vaikit's executors."""

import json
from pathlib import Path

import onnx_ir as ir

from vaikit import runtime, xmodel
from vaikit.deployment.contents import describe_interface
from vaikit.deployment.executors import ReferenceDpu, SimulatedDpu
from vaikit.deployment.manifest import read_manifest
from vaikit.errors import DeploymentError
from vaikit.ir.storage import load_model
from vaikit.reference import FloatExecutor
from vaikit.runtime import Arrays, Json

EXECUTORS = ("sim", "reference", "float", "board")


def load_graph(folder: Path, variant: Json, kind: str) -> ir.Model:
    """Loads a variant's "float", "rewritten" or "quantized" graph, from host/."""
    name = variant[f"{kind}_graph"]
    if name is None:
        raise DeploymentError(
            f"{folder} has no {kind} graph, because it was compiled from an xmodel or an already quantized file. "
            "Compile from the float model."
        )
    if not (folder / name).is_file():
        raise DeploymentError(f"{folder / name} is missing. Use the folder as it was compiled, with host/ in it.")
    return load_model(folder / name)


class _FloatRunner(runtime.Runner):
    """Runs the model as it was imported, with the runner's handling of batches, types and states."""

    def __init__(self, folder: Path, manifest: Json) -> None:
        super().__init__(folder, {**manifest, "ranges": {}}, None)
        self._executors: dict[str, FloatExecutor] = {}

    def prepare(self) -> None:
        for variant in self.manifest["variants"]:
            self._executor(variant)

    def _execute(self, variant: Json, feeds: Arrays) -> Arrays:
        return self._executor(variant).run(feeds)

    def _executor(self, variant: Json) -> FloatExecutor:
        if variant["float_graph"] not in self._executors:
            model = load_graph(self.folder, variant, "float")
            if any(variant[key] != value for key, value in json.loads(json.dumps(describe_interface(model))).items()):
                raise DeploymentError(f"The float graph in {self.folder} does not match its manifest. Compile again.")
            self._executors[variant["float_graph"]] = FloatExecutor(model)
        return self._executors[variant["float_graph"]]


def open_runner(folder: Path, on: str) -> runtime.Runner:
    if on not in EXECUTORS:
        raise DeploymentError(f"Cannot run on {on!r}. Choose one of: {', '.join(EXECUTORS)}.")
    manifest = read_manifest(folder)
    if on == "float":
        return _FloatRunner(folder, manifest)
    if on == "board":
        return runtime.load(folder)
    executor = SimulatedDpu if on == "sim" else ReferenceDpu
    return runtime.open_deployment(folder, manifest, lambda path: executor(xmodel.read_xmodel(path)))
