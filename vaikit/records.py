"""The facts that stages leave for reports. They are plain data: the terminal, JSON and HTML are all made from them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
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
    is_benign: bool = False
    """The user need not act."""
    flag: str = ""
    """The remedy names this command-line flag."""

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

    @property
    def size(self) -> int | None:
        """How many values it holds, where that is known."""
        if self.shape is None or None in self.shape:
            return None
        return math.prod(size or 0 for size in self.shape)


def main_layer(node_name: str, layers: Sequence[str]) -> str:
    """The name that the user knows a node by. Of a fused pad, convolution and ReLU, that is the convolution's."""
    own = (layer for layer in layers if f"{node_name}/".startswith(f"{layer}/"))
    return max(own, key=len, default=layers[0] if layers else node_name)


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
    steps: tuple["PlacedSubgraph", ...] = ()
    """Where a body holds DPU or Python nodes, these are its subgraphs, which have the same nodes as `body`."""
    device: Device = "CPU"
    ms: float = 0.0
    """This is the node's own time in one run of the model, over all iterations. A loop's leaves out its body's."""
    cpu_ms: float = 0.0
    """It would take this long on the CPU."""
    iterations: int | None = None
    """A loop makes at most this many. Where that is unknown, it is counted once."""


@dataclass(frozen=True)
class PlacedSubgraph:
    name: str
    device: Device
    nodes: tuple[PlacedNode, ...]
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    calls: int = 1
    """How often a DPU subgraph is called in one run: the size of its tensors' axis 0."""


def with_inner_subgraphs(subgraphs: Sequence[PlacedSubgraph]) -> list[PlacedSubgraph]:
    """Returns each subgraph, followed by those inside it if it is a loop."""
    return [each for part in subgraphs for each in (part, *with_inner_subgraphs(part.nodes[0].steps))]


def dpu_macs(node: PlacedNode) -> float:
    """Returns how many of a CPU node's MACs are done by the DPU, inside its body."""
    inside = sum(each.macs for each in node.body)
    on_dpu = sum(each.macs if each.device == "DPU" else dpu_macs(each) for each in node.body)
    return node.macs * on_dpu / inside if on_dpu else 0


@dataclass(frozen=True)
class SubgraphTime:
    """These are a subgraph's estimated times in one run of the model, over all its calls and iterations."""

    own_ms: float
    calls_ms: float
    conversions_ms: float
    on_cpu_ms: float


@dataclass(frozen=True)
class Change:
    """Compiling with these flags is estimated to save this much time in each run."""

    title: str
    text: str
    flags: tuple[str, ...]
    saves_ms: float


@dataclass(frozen=True)
class Estimate:
    """This is the estimated time of one run on the target's board, with nothing overlapped."""

    dpu_ms: float
    calls_ms: float
    conversions_ms: float
    operators_ms: float
    cpu_only_ms: float
    is_rough: bool = False
    """The DPU's part comes from shapes, with no code generated."""
    has_open_sizes: bool = False
    """Some sizes are unknown, and were counted as 1."""
    unbounded_loops: tuple[str, ...] = ()
    """These loops have no known bound, and were counted for one iteration."""
    subgraphs: dict[str, SubgraphTime] = field(default_factory=dict)
    """Those inside loops are here too."""
    changes: tuple[Change, ...] = ()
    predict_ms: float | None = None
    """`predict` takes this long, where its shortcuts skip some of the CPU's work."""

    @property
    def cpu_ms(self) -> float:
        return self.conversions_ms + self.operators_ms

    @property
    def total_ms(self) -> float:
        return self.dpu_ms + self.calls_ms + self.cpu_ms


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
    harm_share: float = 0.0
    """This node's part of the error at the model's outputs."""


@dataclass(frozen=True)
class Metric:
    """A Metric is a measure in a task's own terms, such as mAP."""

    name: str
    float_value: float | None
    """This is None for a measure that compares int8 with float itself."""
    int8_value: float
    samples: int
    is_share: bool = True


@dataclass(frozen=True)
class Accuracy:
    """The quantized model measured against the float one."""

    samples: int
    synthetic: bool
    output_sqnr_db: dict[str, float]
    layers: tuple[LayerError, ...] = ()
    """The most harmful first."""
    input_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The least and the greatest value of each real-valued input."""
    measured_samples: int | None = None
    """The outputs were compared on this many of the samples."""
    part_sqnr_db: dict[str, float] = field(default_factory=dict)
    """An output that joins unlike values, such as boxes and scores, is also measured in slices."""
    output_agreement: dict[str, float] = field(default_factory=dict)
    """Outputs that are chosen or sorted are judged by the share that agrees with float, and not by their SQNR."""
    metrics: tuple[Metric, ...] = ()

    @property
    def telling_sqnr_db(self) -> dict[str, float]:
        """Returns the SQNR of each output for which it means something, and of each part of an output."""
        whole = {name: sqnr for name, sqnr in self.output_sqnr_db.items() if name not in self.output_agreement}
        return whole | self.part_sqnr_db


@dataclass(frozen=True)
class Evaluation:
    """The float and the quantized model side by side on the user's data."""

    accuracy: Accuracy
    top_k: dict[int, Metric] = field(default_factory=dict)
    """For each k, these are the shares of samples whose label is among the k highest scores. Empty without labels."""
    agreement: float | None = None
    """For a classifier, the share of samples on which both models choose the same class."""
    notes: tuple[Note, ...] = ()
    ranked_samples: int = 0
    """The layers were compared on this many of the samples."""


@dataclass(frozen=True)
class TargetInfo:
    name: str
    fingerprint: str
    board: str | None
    cores: int
    clock_mhz: int
    call_ms: float
    """The host spends this long on each call of the DPU, by the target's cost model."""


@dataclass(frozen=True)
class StepCost:
    """What one DPU node costs in one call. Nodes overlap in time, so `cycles` is this node's share of the whole."""

    node: str
    op: str
    layers: tuple[str, ...]
    macs: int
    cycles: int
    busy_cycles: int
    """How long any engine works for it, whatever the others do meanwhile."""
    compute_cycles: int
    """How long the busier of the conv and misc engines works for it."""
    memory_cycles: int
    """How long the busier of the load and save engines works for it."""

    @property
    def bound(self) -> Literal["compute", "memory"]:
        return "compute" if self.compute_cycles >= self.memory_cycles else "memory"


@dataclass(frozen=True)
class Span:
    """A stretch of an engine's time, in cycles. Short neighbours are merged, so it may be `busy` for only a part."""

    start: int
    end: int
    busy: int
    step: int | None
    """The index in ProgramCost.steps of the node that it works for the longest, where that is known."""


@dataclass(frozen=True)
class ProgramCost:
    """The estimated cost of one call of a DPU subgraph."""

    subgraph: str
    calls: int
    cycles: int
    ddr_bytes: int
    instructions: int
    memory_bytes: dict[str, int]
    """Board memory: "code", "constants", "workspace", and "inputs and outputs"."""
    busy_cycles: dict[str, int]
    """For each engine: "load", "save", "conv" and "misc"."""
    timeline: dict[str, tuple[Span, ...]]
    """For each engine."""
    steps: tuple[StepCost, ...] = ()
    """Empty for code from AMD's compiler."""


@dataclass(frozen=True)
class Check:
    """Something that was verified, or that was not."""

    title: str
    passed: bool | None
    """None where the check was not made."""
    detail: str = ""


@dataclass(frozen=True)
class Placement:
    """A partition in brief, such as the one that --approximate would give."""

    dpu_mac_share: float
    dpu_subgraphs: int
    cpu_nodes: int

    @classmethod
    def of(cls, subgraphs: tuple[PlacedSubgraph, ...]) -> "Placement":
        nodes = [(part.device, node) for part in subgraphs for node in part.nodes]
        on_dpu = sum(node.macs if device == "DPU" else dpu_macs(node) for device, node in nodes)
        count = sum(part.device == "DPU" for part in with_inner_subgraphs(subgraphs))
        macs, cpu_nodes = sum(node.macs for _, node in nodes), sum(device == "CPU" for device, _ in nodes)
        return cls(on_dpu / macs if macs else float(bool(count)), count, cpu_nodes)


@dataclass(frozen=True)
class Report:
    """All that is known of one model on one target. With several input lengths, it describes the longest."""

    name: str
    target: TargetInfo
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    subgraphs: tuple[PlacedSubgraph, ...]
    rewrites: tuple[Rewrite, ...] = ()
    notes: tuple[Note, ...] = ()
    accuracy: Accuracy | None = None
    """None from `inspect`, and for a rebuilt xmodel."""
    approximation_sqnr_db: dict[str, float] | None = None
    """For each output, what --approximate alone does to the float model."""
    with_approximate: Placement | None = None
    """What --approximate would give, where it would change anything."""
    programs: tuple[ProgramCost, ...] = ()
    """One for each DPU subgraph, once there is machine code."""
    checks: tuple[Check, ...] = ()
    estimate: Estimate = field(default_factory=lambda: Estimate(0, 0, 0, 0, 0))
    cpu_seconds: dict[str, float] | None = None
    """For each CPU subgraph, measured on the host that compiled; None unless the user asked for it."""

    @property
    def placement(self) -> Placement:
        return Placement.of(self.subgraphs)

    @property
    def crossings(self) -> int:
        """How often one run passes between the DPU and the CPU."""
        return sum(first.device != second.device for first, second in pairwise(self.subgraphs))

    @property
    def dpu_cycles(self) -> int:
        return sum(program.cycles * program.calls for program in self.programs)

    @property
    def dpu_milliseconds(self) -> float:
        return self.dpu_cycles / self.target.clock_mhz / 1000

    @property
    def board_memory_bytes(self) -> int:
        """For one runner of each DPU subgraph."""
        return sum(sum(program.memory_bytes.values()) for program in self.programs)
