"""A variant is the model at one set of input shapes, on its way through the stages."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import onnx_ir as ir

from vaikit.arch.host_costs import HostCosts
from vaikit.compiler.passes import Request
from vaikit.deployment.manifest import preprocessing_problem
from vaikit.deployment.schema import TaskEntry
from vaikit.errors import ModelError
from vaikit.ir.storage import save_model
from vaikit.quantize import calibrated_ranges
from vaikit.records import Accuracy, Note, Rewrite

_HISTORY = "vaikit.history"


@dataclass(frozen=True)
class CpuTimes:
    """These times need the model as it was written, which a quantized file no longer holds."""

    rates: HostCosts
    alone_ms: float
    """The whole model takes this long on a CPU with those rates."""
    node_ms: dict[str, float]
    """The DPU's nodes of these names would take this long there."""


@dataclass
class History:
    """What the stages chose and found is stored with a quantized model, so that a later compile reports the same."""

    approximate: bool = False
    cpu_layers: tuple[str, ...] = ()
    placement: str = "dpu"
    rewrites: tuple[Rewrite, ...] = ()
    notes: tuple[Note, ...] = ()
    accuracy: Accuracy | None = None
    approximation_sqnr_db: dict[str, float] | None = None
    rewrite_sqnr_db: float | None = None
    """Where all rewrites are exact, this compares the rewritten float model's worst output with the imported one."""
    preprocessing: dict[str, Any] | None = None
    sample_rate: int | None = None
    task: dict[str, Any] | None = None
    cpu_times: CpuTimes | None = None


@dataclass
class Variant:
    model: ir.Model
    imported: ir.Model | None
    """This is the float model as it was read, which no stage changes. An already compiled source may have none."""
    history: History = field(default_factory=History)
    rewritten: ir.Model | None = None
    """This is the partitioned model as it was just before quantization."""
    suffix: str = ""
    """The suffix tells this variant's subgraphs and files from those of other shapes."""
    is_finished: bool = False
    """The model came partitioned and quantized."""
    request: Request | None = None
    """The model was placed by this compile, with these flags."""
    placed_ms: float = 0
    """That placement was estimated at this time, by rough cycles and before quantization widened any layer."""
    xmodel_names: dict[tuple[str, str], str] = field(default_factory=dict)
    """An earlier deployment gave these names to (subgraph, value), and a new xmodel must keep them to fit into it."""


def save_quantized(variant: Variant, path: Path) -> None:
    variant.model.metadata_props[_HISTORY] = json.dumps(dataclasses.asdict(variant.history))
    save_model(variant.model, path)


def has_history(model: ir.Model) -> bool:
    return _HISTORY in model.metadata_props


def history_of(model: ir.Model, path: Path) -> History:
    try:  # msgspec's own decoder would refuse the infinite SQNR of an exact output.
        history = msgspec.convert(json.loads(model.metadata_props[_HISTORY]), History)
        msgspec.convert(calibrated_ranges(model), dict[str, tuple[float, float]])
        if history.preprocessing is not None and (problem := preprocessing_problem(history.preprocessing)):
            raise ValueError(problem)
        msgspec.convert(history.task, TaskEntry | None)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError, OverflowError) as error:
        raise ModelError(f"{path} is damaged ({error}). Make it again from the original model.") from error
    return history
