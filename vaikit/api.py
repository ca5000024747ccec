"""The functions of the top-level `vaikit` module. docs/cli.md explains the arguments, which mirror the flags."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from vaikit import runtime
from vaikit.arch import resolve_target
from vaikit.compiler import gates, jobs
from vaikit.compiler.options import Options, listed_shapes, named_or_given_preprocessing
from vaikit.deployment import verify
from vaikit.deployment.contents import PARTITION
from vaikit.deployment.host import open_runner
from vaikit.deployment.manifest import read_manifest
from vaikit.errors import DeploymentError
from vaikit.frontends.pytorch import with_example
from vaikit.records import Note
from vaikit.report.partition_json import evaluation_json, partition_json

PathLike = str | os.PathLike[str]
Task = Literal["classify", "detect", "segment"]
Executor = Literal["sim", "reference", "float", "board"]


class ModelArguments(TypedDict, total=False):
    """How to read and place a model. Both `compile` and `inspect` take these."""

    name: str | None
    shape: Mapping[str, Sequence[int] | Sequence[Sequence[int]]] | Sequence[int] | Sequence[Sequence[int]] | None
    inputs: Sequence[str]
    outputs: Sequence[str]
    trust: bool
    bind: Mapping[str, str]
    custom_layers: PathLike | None
    approximate: bool
    placement: Literal["fastest", "dpu", "cpu"]
    attention: Literal["cpu", "dpu"]
    exact_activations: bool
    cpu: Sequence[str]
    min_dpu_share: float | None
    max_dpu_subgraphs: int | None
    dump: PathLike | None


class Deployment:
    """A deployment folder, ready to run. `vaikit.compile` and `vaikit.load` return one."""

    def __init__(self, folder: PathLike, on: Executor = "sim") -> None:
        self.folder = Path(folder).absolute()
        self._on = on
        read_manifest(self.folder)

    def __repr__(self) -> str:
        return f"<vaikit.Deployment {str(self.folder)!r} on {self._on}>"

    @cached_property
    def _runner(self) -> runtime.Runner:
        opened = open_runner(self.folder, self._on)
        opened.prepare()  # A later compile may replace the folder.
        return opened

    @property
    def report(self) -> dict[str, Any]:
        """The contents of partition.json."""
        try:
            return json.loads((self.folder / PARTITION).read_bytes())
        except (OSError, ValueError) as error:
            raise DeploymentError(f"Cannot read {self.folder / PARTITION}: {error}. Compile again.") from error

    def run(self, inputs: Any, *, pad: bool = False) -> dict[str, np.ndarray]:
        """Run a batch of any size: arrays by input name, in a list, or just the one. Outputs are in the model's order.

        With `pad`, an input shorter than a compiled length gets zeros at its end.
        """
        return self._runner.run(inputs, pad=pad)

    def predict(self, frame: Any, **options: Any) -> Any:
        """Give the task's result for a frame: uint8 of height x width x RGB, a Pillow image or a picture's path."""
        return self._runner.predict(frame, **options)

    def stream(self, frames: Iterable[Any], **options: Any) -> Iterator[Any]:
        """Yield what `predict` gives for each frame, in order, while the CPU and the DPU work at the same time."""
        return self._runner.stream(frames, **options)

    def reset(self) -> None:
        """Forget the state that recurrent layers carry from one call to the next."""
        if "_runner" in vars(self):
            self._runner.reset()

    def evaluate(
        self,
        data: Any,
        *,
        labels: Any = None,
        limit: int | None = None,
        task: Task | None = None,
        metric: Callable[[dict[str, Any], Any], Any] | None = None,
    ) -> dict[str, Any]:
        """Float beside int8 on `data`, which may take any form that `calib` may, as `vaikit evaluate --json` gives."""
        evaluation = verify.evaluate(self.folder, data, labels=labels, limit=limit, task=task, metric=metric)
        _warn(evaluation.notes)
        return evaluation_json(evaluation)


def compile(
    model: Any,
    arch: PathLike | int,
    *,
    output: PathLike | None = None,
    calib: Any = None,
    calib_limit: int | None = None,
    preprocess: str | Mapping[str, Any] | None = None,
    letterbox: bool = False,
    sample_rate: int | None = None,
    task: Task | None = None,
    effort: Literal["default", "high"] = "default",
    min_sqnr: float | None = None,
    allow_cpu_only: bool = False,
    pad: bool = False,
    time_cpu: bool = False,
    backend: Literal["native", "vitis"] = "native",
    vitis_image: str | None = None,
    vitis_timeout: float = Options.vitis_timeout,
    **arguments: Unpack[ModelArguments],
) -> Deployment:
    """Compile a model's file, or a live Keras or PyTorch model, into a deployment folder, by default build/NAME.

    Raises a VaikitError that names the cause. What the command prints as a warning is a Python warning here.
    """
    calib, example = with_example(calib)
    options = _options(
        arguments,
        calib=calib,
        example=example,
        calib_limit=calib_limit,
        preprocess=named_or_given_preprocessing(preprocess, letterbox),
        sample_rate=sample_rate,
        task=task,
        effort=effort,
        min_sqnr=min_sqnr,
        allow_cpu_only=allow_cpu_only,
        pad=pad,
        time_cpu=time_cpu,
        backend=backend,
        vitis_image=vitis_image,
        vitis_timeout=vitis_timeout,
    )
    folder, report = jobs.compile_model(model, resolve_target(arch), None if output is None else Path(output), options)
    _warn(report.notes)
    return Deployment(folder)


def inspect(model: Any, arch: PathLike | int, **arguments: Unpack[ModelArguments]) -> dict[str, Any]:
    """What would run where, and why, in the form of partition.json. It needs no data and writes no deployment."""
    options = _options(arguments)
    report = jobs.inspect_model(model, resolve_target(arch), options)
    gates.require_placement(report.subgraphs, options)
    return partition_json(report)


def load(folder: PathLike, on: Executor = "sim") -> Deployment:
    """Open a deployment, to run on the simulator, the faster reference executor, the float model or a board's DPU."""
    deployment = Deployment(folder, on)
    deployment._runner  # noqa: B018  (A folder that cannot run fails here, not at its first use.)
    return deployment


def _options(arguments: ModelArguments, **others: Any) -> Options:
    for unknown in arguments.keys() - ModelArguments.__annotations__.keys():
        raise TypeError(f"Unexpected keyword argument {unknown!r}")
    # Where the command line parses a flag's text, these take the forms that a Python caller may give.
    readers: dict[str, Callable[[Any], Any]] = dict.fromkeys(("inputs", "outputs", "cpu"), _names)
    readers |= {"custom_layers": Path, "dump": Path}
    given: dict[str, Any] = {
        key: readers[key](value) if key in readers else value for key, value in arguments.items() if value is not None
    }
    return Options(shapes=listed_shapes(given.pop("shape", None)), **given, **others)


def _names(names: Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _warn(notes: Iterable[Note]) -> None:
    for note in notes:
        if note.level == "warning":
            warnings.warn(note.text, stacklevel=3)
