"""A deployment opened on a host: the board's runner, handed one of vaikit's executors."""

import contextlib
import json
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from vaikit import runner, xmodel
from vaikit.deployment.contents import PARTITION
from vaikit.deployment.executors import ReferenceDpu, SimulatedDpu, check_belongs
from vaikit.deployment.manifest import read_manifest
from vaikit.errors import DataError, DeploymentError, VaikitError
from vaikit.ir.storage import load_model
from vaikit.reference import FloatExecutor
from vaikit.runner import Arrays, Json

EXECUTORS = ("sim", "reference", "float", "board")


@contextlib.contextmanager
def as_vaikit_errors() -> Iterator[None]:
    """The runner has errors of its own, since it imports nothing of vaikit."""
    try:
        yield
    except runner.InputError as error:
        raise DataError(str(error)) from error
    except runner.RunError as error:
        if isinstance(error.__cause__, VaikitError):
            raise error.__cause__ from None
        raise DeploymentError(str(error)) from error


def load_graph(folder: Path, variant: Json, kind: str) -> ir.Model:
    """A variant's "float" or "quantized" graph, from host/."""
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
    manifest = read_manifest(folder)
    if on == "float":
        return _FloatRunner(folder, manifest)
    if on == "board":
        return runner.load(folder)
    executor = SimulatedDpu if on == "sim" else ReferenceDpu
    return runner.Runner(folder, manifest, executor(load_xmodel(folder, manifest)) if manifest["xmodel"] else None)


class Deployment:
    """A deployment folder, ready to run. `vaikit.compile` and `vaikit.load` return one."""

    def __init__(self, folder: str | os.PathLike[str], on: str = "sim") -> None:
        if on not in EXECUTORS:
            raise DeploymentError(f"Cannot run on {on!r}. Choose one of {', '.join(EXECUTORS)}.")
        self.folder = Path(folder).absolute()
        self._on = on
        read_manifest(self.folder)

    def __repr__(self) -> str:
        return f"<vaikit.Deployment {str(self.folder)!r} on {self._on}>"

    @cached_property
    def _runner(self) -> runner.Runner:
        return open_runner(self.folder, self._on)

    @property
    def report(self) -> dict[str, Any]:
        """The contents of partition.json."""
        try:
            return json.loads((self.folder / PARTITION).read_bytes())
        except (OSError, ValueError) as error:
            raise DeploymentError(f"Cannot read {self.folder / PARTITION}: {error}. Compile again.") from error

    def run(self, inputs: Any, *, pad: bool = False) -> Arrays:
        """Run a batch of any size: arrays by input name, in a list, or just the one. Outputs are in the model's order.

        With `pad`, an input shorter than a compiled length gets zeros at its end.
        """
        with as_vaikit_errors():
            return self._runner.run(inputs, pad=pad)

    def reset(self) -> None:
        """Forget the state that recurrent layers carry from one call to the next."""
        if "_runner" in vars(self):
            self._runner.reset()
