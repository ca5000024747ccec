"""What the user asks of a compile."""

import math
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vaikit.deployment.manifest import preprocessing_problem
from vaikit.errors import DataError, ModelError, VaikitError
from vaikit.evaluate import TASKS
from vaikit.frontends.options import ReadOptions
from vaikit.ir.ops import Shape
from vaikit.quantize import EFFORTS
from vaikit.runtime import PREPROCESSING

_CHOICES = {
    "backend": ("native", "vitis"),
    "placement": ("fastest", "dpu", "cpu"),
    "attention": ("cpu", "dpu"),
    "task": tuple(TASKS),
    "effort": tuple(EFFORTS),
}
_MOST_VARIANTS = 64
_LONGEST_NAME_BYTES = 200
_UNFIT_FOR_A_NAME = re.compile(r'[/\\:*?"<>|]|^[.\s-]+|\s+$')


@dataclass(frozen=True)
class Options:
    """The fields are the command line's flags, which docs/cli.md explains."""

    name: str | None = None
    shapes: Mapping[str, Sequence[Shape]] = field(default_factory=dict)
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    trust: bool = False
    bind: Mapping[str, str] = field(default_factory=dict)
    custom_layers: Path | None = None
    approximate: bool = False
    placement: str = "fastest"
    attention: str = "cpu"
    exact_activations: bool = False
    cpu: tuple[str, ...] = ()
    min_dpu_share: float | None = None
    max_dpu_subgraphs: int | None = None
    dump: Path | None = None

    calib: Any = None
    example: Any = None
    """This starts as `calib` does, and may be read without using that up."""
    calib_limit: int | None = None
    preprocess: dict[str, Any] | None = None
    sample_rate: int | None = None
    task: str | None = None
    effort: str = "default"
    min_sqnr: float | None = None

    allow_cpu_only: bool = False
    pad: bool = False
    time_cpu: bool = False
    backend: str = "native"
    vitis_image: str | None = None
    vitis_timeout: float = 3600

    def __post_init__(self) -> None:
        for option, choices in _CHOICES.items():
            if (given := getattr(self, option)) not in choices and given != getattr(Options, option):
                raise VaikitError(f"The {option} {given!r} is unknown. Choose one of: {', '.join(choices)}.")
        if self.sample_rate is not None and not (isinstance(self.sample_rate, int) and self.sample_rate > 0):
            raise VaikitError(f"The sample rate must be a whole number of hertz, not {self.sample_rate!r}.")
        if self.min_sqnr is not None and not (isinstance(self.min_sqnr, numbers.Real) and 0 < self.min_sqnr <= 100):
            raise VaikitError(f"The least SQNR must be a number of dB above 0 and up to 100, not {self.min_sqnr!r}.")
        if self.attention == "dpu" and self.backend != "native":
            raise VaikitError("AMD's compiler cannot put attention on this DPU. Leave out --backend or --attention.")
        if self.min_dpu_share is not None and not 0 <= self.min_dpu_share <= 1:
            raise VaikitError(f"The least DPU share must lie between 0 and 1, not at {self.min_dpu_share}.")
        if self.name is not None and self.name != as_name(self.name):
            raise VaikitError(
                f"The name {self.name!r} cannot be a file's name. Choose a plain one, such as {as_name(self.name)!r}."
            )

    def variants(self) -> list[ReadOptions]:
        """How to read the model for each listed length, shortest first. The lists of several inputs go in step."""
        if "" in self.shapes and len(self.shapes) > 1:
            raise ModelError("Only the shape of a model's single input may go without a name. Write --shape NAME=...")
        counts = {len(shapes) for shapes in self.shapes.values()} - {1}
        if len(counts) > 1 or not 0 < max(counts, default=1) <= _MOST_VARIANTS:
            listed = ", ".join(f"{len(shapes)} for {name!r}" for name, shapes in self.shapes.items())
            raise ModelError(
                f"--shape lists {listed}. Give each input one shape, or as many as the others, at most "
                f"{_MOST_VARIANTS}: they are paired in order."
            )
        paired = dict.fromkeys(
            tuple((name, shapes[index % len(shapes)]) for name, shapes in self.shapes.items())
            for index in range(max(counts, default=1))
        )
        return [
            ReadOptions(
                dict(shapes), self.inputs, self.outputs, self.trust, self.bind, self.custom_layers, self.example
            )
            for shapes in sorted(paired, key=lambda shapes: sum(math.prod(shape) for _, shape in shapes))
        ]


def listed_shapes(shape: Any) -> dict[str, list[Shape]]:
    """From one shape or a list of them, alone or by input name. The key "" stands for the only input."""
    listed = {}
    for name, given in (shape if isinstance(shape, Mapping) else {} if shape is None else {"": shape}).items():
        shapes = [given] if _is_shape(given) else given
        if not isinstance(shapes, list | tuple) or not all(map(_is_shape, shapes)):
            raise ModelError(
                f"{given!r} is no shape. Give whole numbers, the batch included, such as (1, 224, 224, 3)."
            )
        listed[name] = [tuple(map(int, each)) for each in shapes]
    return listed


def _is_shape(given: Any) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(size, numbers.Integral) for size in given)


def image_preprocessing(preset: str | None, changes: Mapping[str, Any]) -> dict[str, Any] | None:
    """A preset with some of its settings changed; None if neither is given."""
    if preset is None and not changes:
        return None
    if preset is not None and preset not in PREPROCESSING:
        raise DataError(f"The preprocessing {preset!r} is unknown. Choose one of: {', '.join(PREPROCESSING)}.")
    settings = dict(PREPROCESSING[preset or "raw"])
    for key, value in changes.items():
        if key not in settings:
            raise DataError(f"The preprocessing has no setting {key!r}. It has: {', '.join(settings)}.")
        value = value.tolist() if hasattr(value, "tolist") else value
        if key in ("mean", "std"):
            value = list(value) if isinstance(value, list | tuple) else [value]
        settings[key] = value
    if "crop_share" in changes:
        if changes.get("resize") == "letterbox":
            raise DataError("A picture is either cropped or letterboxed. Leave out --crop or --letterbox.")
        settings["resize"] = "crop"
    if problem := preprocessing_problem(settings):
        raise DataError(f"The preprocessing cannot be used: {problem}.")
    return settings


def named_or_given_preprocessing(
    preprocess: str | Mapping[str, Any] | None, letterbox: bool = False
) -> dict[str, Any] | None:
    """The `preprocess` argument of the Python API: a preset's name, or settings."""
    preset, changes = (preprocess, {}) if isinstance(preprocess, str) else (None, preprocess or {})
    return image_preprocessing(preset, {**changes, "resize": "letterbox"} if letterbox else changes)


def default_name(source: Any) -> str:
    """After the model's file or folder, or the name of a live model."""
    if not isinstance(source, str | os.PathLike):
        return as_name(str(getattr(source, "name", type(source).__name__)))
    path = Path(os.path.abspath(source))
    path = path.parent if path.name in ("saved_model.pb", "saved_model.pbtxt") else path
    return as_name(path.name if os.path.isdir(path) else path.stem)


def as_name(text: str) -> str:
    name = _UNFIT_FOR_A_NAME.sub("_", "".join(char if char.isprintable() else "_" for char in text))
    return name.encode()[:_LONGEST_NAME_BYTES].decode(errors="ignore") or "model"
