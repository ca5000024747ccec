"""These classes are the schema of manifest.json, which docs/deployment.md explains. Other keys are ignored."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field, to_builtins

from vaikit.runtime.cpu import LOOKUP, NUMPY_OPERATORS
from vaikit.runtime.manifest import nested_steps
from vaikit.runtime.softmax import SOFTMAX_OPERATORS

_MAX_ELEMENTS = 2**31

# No part of a path is empty, "." or "..", so that it stays inside the folder.
File = Annotated[str, Meta(pattern=r"\A(?!(.*/)?\.{0,2}(/|\Z))[^\x00-\x1f\x7f]+\Z")]
Dtype = Annotated[str, Meta(pattern=r"\A(bool|object|u?int(8|16|32|64)|float(16|32|64)|complex(64|128))\Z")]
Number = Annotated[float, Meta(gt=-1e39, lt=1e39)]
Position = Annotated[int, Meta(ge=-128, le=127)]
Size = Annotated[int, Meta(ge=0, le=2**62)]


class ShapedEntry(Struct):
    shape: Annotated[list[Size], Meta(max_length=32)]

    def __post_init__(self) -> None:
        if math.prod(filter(None, self.shape or ())) > _MAX_ELEMENTS:
            raise ValueError("The shape is too large")


class PortEntry(ShapedEntry):
    shape: Annotated[list[Size | None], Meta(max_length=32)] | None  # type: ignore[assignment]
    name: str
    dtype: Dtype
    graph_dtype: Dtype
    batched: bool


class StateEntry(ShapedEntry):
    input: str
    output: str
    dtype: Dtype


class TensorEntry(ShapedEntry):
    name: str
    value: str
    position: Position


class NumpyNodeEntry(Struct):
    op: Literal[LOOKUP, *NUMPY_OPERATORS, *SOFTMAX_OPERATORS]  # type: ignore[valid-type]
    inputs: list[str]
    output: str
    attributes: dict[str, Any]


class StepEntry(Struct, tag_field="kind"):
    name: str
    inputs: list[str]
    outputs: list[str]


class DpuEntry(StepEntry, tag="dpu"):
    subgraph: str
    cycles: Size
    tensors_in: list[TensorEntry]
    tensors_out: list[TensorEntry]

    def __post_init__(self) -> None:
        values = [[tensor.value for tensor in side] for side in (self.tensors_in, self.tensors_out)]
        if values != [self.inputs, self.outputs]:
            raise ValueError("The step's tensors are not its inputs and outputs")


class CpuEntry(StepEntry, tag="cpu"):
    file: File
    numpy: list[NumpyNodeEntry] | None
    int8_inputs: dict[str, Position] = field(default_factory=dict)
    int8_outputs: dict[str, Position] = field(default_factory=dict)
    fast_gelu: bool = False


class PythonEntry(StepEntry, tag="python"):
    file: File
    function: str
    arguments: list[str]
    constants: File | None
    dtypes: list[Dtype]


class BodyEntry(Struct):
    inputs: list[str]
    outputs: list[str]
    steps: "list[AnyStep]"


class ControlEntry(StepEntry):
    operands: list[str | None]
    results: list[str]
    bodies: list[BodyEntry]
    constants: File | None


class StackedEntry(ShapedEntry):
    dtype: Dtype


class LoopEntry(ControlEntry, tag="loop"):
    counter_shape: Annotated[list[Literal[1]], Meta(max_length=1)]
    stacked: list[StackedEntry]


class BranchEntry(ControlEntry, tag="branch"):
    """The first body runs if the operand is true, and otherwise the second."""


AnyStep = DpuEntry | CpuEntry | PythonEntry | LoopEntry | BranchEntry


class VariantEntry(Struct):
    inputs: list[PortEntry]
    outputs: list[PortEntry]
    states: list[StateEntry]
    steps: list[AnyStep]
    float_graph: File | None
    rewritten_graph: File | None
    quantized_graph: File

    def __post_init__(self) -> None:
        known = {port.name for port in self.inputs} | {state.input for state in self.states}
        for step in self.steps:
            _require_known(step.inputs, known)
            known.update(step.outputs)
        _require_known([port.name for port in self.outputs] + [state.output for state in self.states], known)


class PreprocessingEntry(Struct):
    scale: Number
    mean: list[Number]
    std: list[Annotated[float, Meta(gt=0, lt=1e39)]]
    order: Literal["rgb", "bgr"]
    resize: Literal["stretch", "crop", "letterbox"]
    crop_share: Annotated[float, Meta(gt=0, le=1)]
    top_left: bool = False


class PartEntry(Struct):
    output: str
    width: Annotated[int, Meta(ge=1)]
    transposed: bool
    start: Size
    stop: Size


class TaskEntry(Struct):
    kind: Literal["classify", "detect", "segment"]
    boxes: PartEntry | None
    scores: PartEntry | None
    objectness: PartEntry | None
    classes: PartEntry | None
    box_format: Literal["cxcywh", "xyxy", "yxyx"]
    strides: list[Annotated[int, Meta(ge=1)]] | None
    normalized: bool
    logits: bool
    repeats: bool = False


class ShortcutsEntry(Struct):
    file: File
    entry: dict[str, Any] | None
    decoder: list[dict[str, Any]] | None


class TargetEntry(Struct):
    name: str
    fingerprint: str
    cores: Annotated[int, Meta(ge=1, le=64)]
    clock_mhz: Annotated[int, Meta(ge=1, le=10_000)]


class AnyManifest(Struct):
    """Every format has these keys, by which vaikit knows its own files."""

    producer: Literal["vaikit"]
    files: dict[str, str]


class Manifest(Struct):
    name: str
    target: TargetEntry
    xmodel: File | None
    preprocessing: PreprocessingEntry | None
    pad: bool
    independent_samples: bool
    ranges: dict[str, tuple[Number, Number]]
    variants: Annotated[list[VariantEntry], Meta(min_length=1)]
    files: dict[File, str]
    sample_rate: Annotated[int, Meta(ge=1)] | None = None
    task: TaskEntry | None = None
    shortcuts: ShortcutsEntry | None = None

    def __post_init__(self) -> None:
        inputs = {tuple(port.name for port in variant.inputs) for variant in self.variants}
        if len(inputs) > 1 or set(self.ranges) - set(inputs.pop()):
            raise ValueError("The variants and the ranges name different inputs")
        steps = [step for variant in self.variants for step in nested_steps(to_builtins(variant.steps))]
        if len({step["name"] for step in steps}) < len(steps):
            raise ValueError("Two steps have one name")
        if any(step["kind"] == "dpu" for step in steps) != bool(self.xmodel):
            raise ValueError("DPU steps and an xmodel go together")


def _require_known(names: list[str], known: set[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"Nothing computes {unknown[0]!r}")
