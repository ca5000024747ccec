"""These families of operators stay on the CPU, whatever their shapes."""

import re
from dataclasses import dataclass, replace
from functools import partial

import onnx_ir as ir

from vaikit.constraints.checks import shape_text
from vaikit.ir.matching import RECURRENT, VIEWS, is_op, operand, readers_beyond
from vaikit.ir.nodes import FIX_POINT, PYTHON
from vaikit.records import Reason

_FUNCTION = "vaikit.function"
_KEPT_EXACT = "vaikit.kept_exact"
_TO_AN_END = "Move it before the first or after the last weight layer, where it adds no crossing."
_AT_AN_END = "Nothing is needed: it does not lie between DPU layers, so it adds no crossing."
# The article goes by sound. "OneHot" and "Unique" start with a consonant, and "LSTM" and "LpPool" are spelled out.
_VOWEL_SOUND = re.compile(r"(?!One|Uni)[AEIOUX]|[FHLMNRS][A-Z]|Lp")


@dataclass(frozen=True)
class Family:
    ops: tuple[str, ...]
    cause: str
    rule: str
    remedy: str
    is_benign: bool = False
    splits_only: bool = False
    """The remedy only helps where the node lies between DPU layers."""

    def reason(self, found: str) -> Reason:
        return Reason(self.cause, self.rule, found, self.remedy, self.is_benign)


_benign = partial(Family, is_benign=True)
_splitting = partial(Family, splits_only=True)

_TO_A_CIRCUIT = {
    "--exact-activations": "Drop --exact-activations to let a circuit fitted to the data stand in for it.",
    "--approximate": "The quantized source computes it exactly. Pass --approximate to let a circuit stand in for it.",
}

EXACT_ACTIVATION = _benign(
    ("Sigmoid", "Tanh", "Erf", "Softplus", "Softsign", "Elu", "Selu", "Celu", "ThresholdedRelu", "Shrink"),
    "Exact activation",
    "A curve becomes a circuit on the DPU only where it lies between the DPU's layers.",
    "Nothing is needed: it stays exact, since a circuit would join no DPU layers. It moves if its neighbours do.",
)
FINAL_ACTIVATION = _benign(
    ("Softmax", "LogSoftmax", "Sigmoid", "Tanh"),
    "Final activation",
    "A softmax, sigmoid or tanh that only feeds outputs is computed exactly, on the CPU.",
    "Nothing is needed: it adds no crossing.",
)
LAYOUT = _benign(
    VIEWS,
    "Layout change",
    "The DPU keeps channels last and counts its calls on axis 0; data is rearranged for it at a subgraph's edge.",
    "Nothing is needed. Channels-last inputs and outputs, with the batch on axis 0, avoid the copy.",
)
OTHER = _splitting(
    (), "No DPU operator", "The DPU runs convolutions, pools and element-wise sums and products.", _TO_AN_END
)

FAMILIES = (
    EXACT_ACTIVATION,
    _splitting(
        ("Softmax", "LogSoftmax", "Hardmax"),
        "Softmax",
        "The DPU has no exponential and no division.",
        "Retrain with a hard-sigmoid gate or a convolution in its place, unless it is part of attention.",
    ),
    FINAL_ACTIVATION,
    _splitting(
        ("DFT", "STFT"),
        "Fourier transform",
        "The DPU has no FFT, and int8 could not hold a spectrum's range.",
        "Between weight layers, use a learned Conv1D instead.",
    ),
    _benign(
        ("Loop", "Scan", "If"),
        "Control flow",
        "A DPU program has no loops or branches, so the CPU steps through them.",
        "Nothing is needed: work that is the same in every iteration is done once, and its body is placed by itself.",
    ),
    Family(
        RECURRENT,
        "Recurrent layer",
        "A recurrence needs sigmoid, tanh and a loop over time, and the DPU has none of them.",
        "Retrain with causal, dilated Conv1D layers, which do similar work on the DPU.",
    ),
    Family(
        ("LayerNormalization", "InstanceNormalization", "LpNormalization", "MeanVarianceNormalization", "LRN"),
        "Normalization by run-time statistics",
        "The DPU has no square root and no division.",
        "Retrain with BatchNorm, which folds into a convolution.",
    ),
    _splitting(
        ("Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos", "Tan", "Atan", "ReduceL2", "ReduceLogSumExp"),
        "Float function",
        "The DPU only adds, multiplies and compares int8 values.",
        _TO_AN_END,
    ),
    _splitting(
        ("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "NonZero", "OneHot", "GatherND", "GatherElements"),
        "Search or look-up",
        "The DPU reads and writes fixed addresses, never ones that depend on the data.",
        _TO_AN_END,
    ),
    _benign(
        ("Shape", "Size", "Range", "ConstantOfShape", "Cast", "Where", "Equal", "Less", "Greater", "And", "Or", "Not"),
        "Shape, mask or integer arithmetic",
        "The DPU computes only on quantized float tensors.",
        "Nothing is needed. Arithmetic on sizes disappears once --shape fixes them.",
    ),
    LAYOUT,
    Family(
        (PYTHON,),
        "Python function",
        "A bound function runs in Python.",
        "Write it with standard layers to let them be placed.",
    ),
    _benign(
        (FIX_POINT,),
        "Rounding between CPU operators",
        "The source model rounds this tensor to int8, and no DPU operator beside it does so.",
        "Nothing is needed.",
    ),
    OTHER,
)


def mark_function(node: ir.Node, name: str) -> None:
    """Notes that a node is part of an activation that stays exact."""
    node.metadata_props[_FUNCTION] = name


def mark_kept_exact(node: ir.Node, flag: str) -> None:
    """Notes that a node would be part of a circuit, but for a flag that is given or missing."""
    node.metadata_props[_KEPT_EXACT] = flag


def feeds_only_outputs(value: ir.Value) -> bool:
    return not readers_beyond(value, lambda node: is_op(node, *VIEWS, "Concat", "Slice", "Split", FIX_POINT))


def activation_reason(node: ir.Node) -> Reason | None:
    """Returns the reason of a final activation, or of any part of an activation that stays exact."""
    if is_op(node, *FINAL_ACTIVATION.ops) and feeds_only_outputs(node.outputs[0]):
        return FINAL_ACTIVATION.reason(f"This is a {node.op_type}.")
    function, flag = (node.metadata_props.get(key) for key in (_FUNCTION, _KEPT_EXACT))
    if function is None and flag is None:
        return None
    reason = EXACT_ACTIVATION.reason(f"This node computes {function or 'a pointwise function'}.")
    return reason if flag is None else replace(reason, remedy=_TO_A_CIRCUIT[flag], flag=flag, is_benign=False)


def family_reason(node: ir.Node, at_an_end: bool) -> Reason:
    """Returns the reason of a node that breaks no constraint."""
    family = next((family for family in FAMILIES if node.op_type in family.ops), OTHER)
    if family.splits_only and at_an_end:
        family = replace(family, remedy=_AT_AN_END, is_benign=True)
    if family is LAYOUT:
        return family.reason(f"This node turns {shape_text(operand(node))} into {shape_text(node.outputs[0])}.")
    return family.reason(f"This node is {'an' if _VOWEL_SOUND.match(node.op_type) else 'a'} {node.op_type}.")
