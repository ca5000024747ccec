"""The model at one set of input shapes, on its way through the stages, and how a quantized one is stored."""

import dataclasses
import json
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from vaikit.deployment.manifest import preprocessing_problem
from vaikit.errors import ModelError
from vaikit.ir.storage import save_model
from vaikit.quantize import calibrated_ranges
from vaikit.records import Accuracy, Note, Rewrite

_HISTORY = "vaikit.history"


@dataclass
class History:
    """What the stages chose and found. It travels with a quantized model, so that a later compile reports the same."""

    approximate: bool = False
    cpu_layers: tuple[str, ...] = ()
    rewrites: tuple[Rewrite, ...] = ()
    notes: tuple[Note, ...] = ()
    accuracy: Accuracy | None = None
    approximation_sqnr_db: dict[str, float] | None = None
    rewrite_sqnr_db: float | None = None
    """The worst output of the rewritten float model against the imported one, where all rewrites are exact."""
    preprocessing: dict[str, Any] | None = None


@dataclass
class Variant:
    model: ir.Model
    imported: ir.Model | None
    """The float model as it was read, which no stage changes. An already compiled source may have none."""
    history: History = field(default_factory=History)
    rewritten: ir.Model | None = None
    """The partitioned model as it was just before quantization."""
    is_finished: bool = False
    """The model came partitioned and quantized."""


def save_quantized(variant: Variant, path: Path) -> None:
    variant.model.metadata_props[_HISTORY] = json.dumps(dataclasses.asdict(variant.history))
    save_model(variant.model, path)


def has_history(model: ir.Model) -> bool:
    return _HISTORY in model.metadata_props


def history_of(model: ir.Model, path: Path) -> History:
    try:
        history: History = _restored(History, json.loads(model.metadata_props[_HISTORY]))
        _restored(dict[str, tuple[float, float]], {name: [*ends] for name, ends in calibrated_ranges(model).items()})
        if history.preprocessing is not None and (problem := preprocessing_problem(history.preprocessing)):
            raise ValueError(problem)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError, OverflowError) as error:
        raise ModelError(f"{path} is damaged ({error}). Make it again from the original model.") from error
    return history


def _restored(kind: Any, stored: Any) -> Any:
    """JSON as the annotated type `kind`. Fields that a later version added are passed over."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if stored is None else _restored(arguments[0], stored)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        given = _restored(dict[str, Any], stored)
        hints = typing.get_type_hints(kind)
        return kind(**{name: _restored(hint, given[name]) for name, hint in hints.items() if name in given})
    if origin is dict and isinstance(stored, dict):
        return {key: _restored(arguments[1], value) for key, value in stored.items()}
    if origin is tuple and isinstance(stored, list) and (... in arguments or len(arguments) == len(stored)):
        return tuple(_restored(arguments[0], item) for item in stored)
    if kind is float and type(stored) is int:
        return stored
    if kind is Any or type(stored) is kind or (origin is typing.Literal and stored in arguments):
        return stored
    raise TypeError(f"{stored!r:.40} is out of place")
