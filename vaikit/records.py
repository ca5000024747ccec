"""The facts that stages leave for reports. They are plain data: the terminal, JSON and HTML are all made from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Device = Literal["DPU", "CPU"]

# Told (what is being done, steps done, steps in all) during long work.
Progress = Callable[[str, int, int], None]


def no_progress(task: str, done: int, total: int) -> None:
    """The Progress of a caller who shows none."""


@dataclass(frozen=True)
class Note:
    """Something the user should know, such as a dropped assertion or synthetic calibration."""

    text: str
    level: Literal["info", "warning"] = "info"


@dataclass(frozen=True)
class Reason:
    """Why a node is on the CPU."""

    cause: str
    """A short title, shared by all nodes with this cause."""
    rule: str
    found: str
    remedy: str

    def __str__(self) -> str:
        return " ".join(part for part in (self.rule, self.found, self.remedy) if part)


@dataclass(frozen=True)
class Rewrite:
    """One firing of a rule."""

    rule: str
    description: str
    layers: tuple[str, ...]
    exact: bool = True
    """False for an approximation."""
    adds_rounding: bool = False
    """Exact in float, but it makes a new int8 tensor, as a split sum does."""


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int | None, ...] | None
    dtype: str
    position: int | None = None


@dataclass(frozen=True)
class PlacedNode:
    name: str
    op: str
    layers: tuple[str, ...]
    macs: int
    inputs: tuple[TensorInfo, ...]
    """Computed inputs only, with the values that a loop's body captures."""
    outputs: tuple[TensorInfo, ...]
    constants: tuple[TensorInfo, ...] = ()
    reasons: tuple[Reason, ...] = ()
    body: tuple["PlacedNode", ...] = ()
    """The nodes inside a loop or a conditional."""


@dataclass(frozen=True)
class PlacedSubgraph:
    name: str
    device: Device
    nodes: tuple[PlacedNode, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    calls: int = 1
    """How often a DPU subgraph is called in one run: the size of its tensors' axis 0."""


@dataclass(frozen=True)
class LayerError:
    """What quantization does to one DPU node's output."""

    node: str
    layers: tuple[str, ...]
    position: int
    sqnr_db: float
    """Against the float model, with the error of earlier layers."""
    own_sqnr_db: float
    """From this node's weights and output rounding alone."""
    clipped_share: float
    remedy: str = ""


@dataclass(frozen=True)
class Accuracy:
    """The quantized model measured against the float one."""

    samples: int
    synthetic: bool
    output_sqnr_db: dict[str, float]
    layers: tuple[LayerError, ...] = ()
