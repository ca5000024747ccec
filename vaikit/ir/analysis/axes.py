"""Says for each operator which axes of its inputs it maps over, and where they lie in its output.

An operator maps over an axis if it treats each index of it alone, and all in the same way. Every other axis, and
every axis of an operator that is not listed, may mix its indices.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import onnx_ir as ir

from vaikit.ir.analysis.einsum import matmul_equation, spelled_out
from vaikit.ir.analysis.facts import Dims
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.matching import RECURRENT, optional_operand
from vaikit.ir.nodes import is_read

AxisMap = dict[int, int]
"""Maps an axis of one input to an axis of the output."""


@dataclass(frozen=True)
class SampleAxis:
    """The samples' axis runs over (outer, samples, inner), since a reshape may fold other axes into it."""

    axis: int
    outer: Dims = ()
    inner: Dims = ()


class NotFollowed(Exception):
    """The analysis cannot show that a node keeps samples apart."""


class Dependence(Protocol):
    """These tests say what the analysis has found of a value so far. The proofs about loops rest on them."""

    def is_shared(self, value: ir.Value) -> bool:
        """It depends on no sample, nor on their number."""

    def is_by_sample(self, value: ir.Value) -> bool:
        """Each of its elements depends on one sample."""

    def has_rows(self, value: ir.Value) -> bool:
        """Row i of it belongs to sample i."""

    def is_batch_size(self, value: ir.Value) -> bool:
        """It is the number of samples."""


class Operands:
    """Presents the ranks and the constant settings of a node's inputs."""

    def __init__(self, node: ir.Node, facts: ShapeAnalysis) -> None:
        self.node, self.facts = node, facts

    def has(self, index: int) -> bool:
        return optional_operand(self.node, index) is not None

    def rank(self, index: int = 0) -> int:
        value = self.node.inputs[index]
        dims = self.facts[value].dims
        if value is None or dims is not None:
            return len(dims or ())
        if value.shape is None:
            raise NotFollowed
        return len(value.shape)

    def elements(self, index: int) -> list:
        elements = self.facts[self.node.inputs[index]].elements if self.has(index) else []
        if elements is None:
            raise NotFollowed
        return elements

    def axes(self, index: int) -> list[int]:
        """Gives the axes that a node names, in its attribute or else in that input."""
        axes = self.get("axes") or self.elements(index)
        if not all(isinstance(axis, int) for axis in axes):
            raise NotFollowed
        return list(axes)

    def get(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def all_but(self, mixed: Iterable[int], *, dropped: bool = False) -> AxisMap:
        """Maps the first input's other axes. They close ranks if the mixed ones are `dropped` from the output."""
        rank = self.rank()
        mixed = {axis % rank for axis in mixed}
        kept = [axis for axis in range(rank) if axis not in mixed]
        return {axis: place if dropped else axis for place, axis in enumerate(kept)}


def _shifted(axes: Iterable[int], shift: int) -> AxisMap:
    return {axis: axis + shift for axis in axes}


def _broadcast(x: Operands) -> list[AxisMap]:
    ranks = [x.rank(index) for index in range(len(x.node.inputs))]
    return [_shifted(range(rank), max(ranks) - rank) for rank in ranks]


def _along(default: int, inputs: int = 1) -> Callable[[Operands], list[AxisMap]]:
    return lambda x: [x.all_but([x.get("axis", default)])] * inputs


def _reduction(x: Operands) -> list[AxisMap]:
    axes = [x.get("axis", 0)] if x.node.op_type in ("ArgMax", "ArgMin") else x.axes(1)
    if not axes and not x.get("noop_with_empty_axes"):
        return []
    return [x.all_but(axes, dropped=not x.get("keepdims", 1))]


def _unsqueeze(x: Operands) -> list[AxisMap]:
    rank = x.rank() + len(x.axes(1))
    return [dict(enumerate(sorted(set(range(rank)) - {axis % rank for axis in x.axes(1)})))]


def _gemm(x: Operands) -> list[AxisMap]:
    bias = x.rank(2) if x.has(2) else 0
    return [{x.get("transA", 0): 0}, {1 - x.get("transB", 0): 1}, _shifted(range(bias), 2 - bias)]


def _contraction(x: Operands) -> list[AxisMap]:
    equation = x.get("equation") or matmul_equation(x.rank(0), x.rank(1))
    terms, result = spelled_out(equation, [x.rank(index) for index in range(equation.count(",") + 1)])
    return [
        {axis: result.index(letter) for axis, letter in enumerate(term) if letter in result and term.count(letter) == 1}
        for term in terms
    ]


def _gather(x: Operands) -> list[AxisMap]:
    axis, indices = x.get("axis", 0) % x.rank(), x.rank(1)
    return [_shifted(range(axis), 0) | _shifted(range(axis + 1, x.rank()), indices - 1), _shifted(range(indices), axis)]


def _indexed_axes(x: Operands) -> int:
    """Gives the number of leading axes that GatherND or ScatterND picks from."""
    count = (x.facts[x.node.inputs[1]].dims or [None])[-1]
    if not isinstance(count, int):
        raise NotFollowed
    return count + x.get("batch_dims", 0)


def _gather_nd(x: Operands) -> list[AxisMap]:
    indexed, leading = _indexed_axes(x), x.rank(1) - 1
    data = _shifted(range(x.get("batch_dims", 0)), 0) | _shifted(range(indexed, x.rank()), leading - indexed)
    return [data, _shifted(range(leading), 0)]


def _scatter_nd(x: Operands) -> list[AxisMap]:
    indexed, leading = _indexed_axes(x), x.rank(1) - 1
    return [x.all_but(range(indexed)), {}, _shifted(range(leading, x.rank(2)), indexed - leading)]


def _one_hot(x: Operands) -> list[AxisMap]:
    new = x.get("axis", -1) % (x.rank() + 1)
    return [{axis: axis + (axis >= new) for axis in range(x.rank())}]


def _pad(x: Operands) -> list[AxisMap]:
    return [x.all_but(place for place, pad in enumerate(x.elements(1)) if pad != 0)]


def _layer_normalization(x: Operands) -> list[AxisMap]:
    return [x.all_but(range(x.get("axis", -1) % x.rank(), x.rank())), *_broadcast(x)[1:]]


def _quantization(x: Operands) -> list[AxisMap]:
    return [x.all_but([] if x.facts[x.node.inputs[1]].size == 1 else [x.get("axis", 1)])]


def _recurrence(x: Operands) -> list[AxisMap]:
    """Maps to the last state's axes. The sequence of all states has an axis of time before them."""
    batch = 1 - x.get("layout", 0)
    return [{batch: batch}, {}, {}, {}, {0: batch}, {batch: batch}, {batch: batch}]


def _max_pool(x: Operands) -> list[AxisMap]:
    """The indices of the maxima, if they are used, count from the start of the batch."""
    return [] if any(map(is_read, x.node.outputs[1:])) else [{0: 0}]


def _python(x: Operands) -> list[AxisMap]:
    """Only vaikit's own function is known: `gather_tree`, which works along the first and the last axis."""
    if x.get("built_in") != "gather_tree":
        return []
    return [x.all_but([0, -1]), x.all_but([0, -1]), _shifted(range(x.rank() - 2), 1)]


def _names(text: str, rule: Callable[[Operands], list[AxisMap]]) -> dict[str, Callable[[Operands], list[AxisMap]]]:
    return dict.fromkeys(text.split(), rule)


# Each rule gives a map for each of the node's first inputs. Further inputs must be the same for all samples.
AXIS_MAPS: dict[str, Callable[[Operands], list[AxisMap]]] = {
    **_names(
        """Abs Acos Acosh Add And Asin Asinh Atan Atanh Bernoulli BitShift Cast Ceil Celu Clip Cos Cosh Div Dropout Elu
        Equal Erf Exp Floor Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Less LessOrEqual
        Log Max Mean Min Mod Mul Neg Not Or Pow PRelu RandomNormalLike RandomUniformLike Reciprocal Relu Round Selu
        Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Tan Tanh ThresholdedRelu Where Xor
        SequenceConstruct SequenceInsert vaikit.FixPoint com.microsoft.QLinearAdd com.microsoft.QLinearMul
        com.microsoft.QLinearLeakyRelu com.microsoft.QLinearSigmoid""",
        _broadcast,
    ),
    **_names(
        """AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
        InstanceNormalization LpPool LRN Multinomial QLinearConv SpaceToDepth STFT com.microsoft.QLinearAveragePool
        com.microsoft.QLinearGlobalAveragePool ai.onnx.ml.LinearClassifier ai.onnx.ml.LinearRegressor
        ai.onnx.ml.SVMClassifier ai.onnx.ml.SVMRegressor ai.onnx.ml.TreeEnsembleClassifier
        ai.onnx.ml.TreeEnsembleRegressor""",
        lambda x: [{0: 0}],
    ),
    **_names(
        """ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare""",
        _reduction,
    ),
    **_names("Hardmax LogSoftmax LpNormalization Softmax TopK com.microsoft.QLinearSoftmax", _along(-1)),
    **_names("com.microsoft.MatMulNBits ai.onnx.ml.Normalizer ai.onnx.ml.Scaler QLinearMatMul", _along(-1)),
    **_names("Einsum MatMul MatMulInteger", _contraction),
    **_names("DequantizeLinear QuantizeLinear", _quantization),
    **dict.fromkeys(RECURRENT, _recurrence),
    "BatchNormalization": lambda x: [] if x.get("training_mode") else [x.all_but([1])],
    "CastLike": lambda x: [x.all_but([])],
    "Concat": lambda x: [x.all_but([x.get("axis")])] * len(x.node.inputs),
    "ConcatFromSequence": lambda x: _one_hot(x) if x.get("new_axis") else _along(0)(x),
    "CumSum": lambda x: [x.all_but(x.axes(1))],
    "DFT": lambda x: [x.all_but([x.get("axis", 1), -1])],
    "Det": lambda x: [x.all_but([-2, -1])],
    "Gather": _gather,
    "GatherElements": _along(0, inputs=2),
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GridSample": lambda x: [{0: 0}, {0: 0}],
    "LayerNormalization": _layer_normalization,
    "MaxPool": _max_pool,
    "MeanVarianceNormalization": lambda x: [x.all_but(x.get("axes", (0, 2, 3)))],
    "OneHot": _one_hot,
    "Pad": _pad,
    "ReverseSequence": lambda x: [x.all_but([x.get("time_axis", 0)]), {0: x.get("batch_axis", 1)}],
    "ScatterElements": _along(0, inputs=3),
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda x: [x.all_but([])],
    "Split": _along(0),
    # With no axes named, it would also squeeze a batch of one.
    "Squeeze": lambda x: [x.all_but(x.axes(1), dropped=True)] if x.axes(1) else [],
    "Transpose": lambda x: [{axis: place for place, axis in enumerate(x.get("perm", range(x.rank())[::-1]))}],
    "Trilu": lambda x: [x.all_but([-2, -1])],
    "Unsqueeze": _unsqueeze,
    "com.microsoft.Attention": lambda x: [{0: 0}, {}, {}, {0: 0}],
    "vaikit.Python": _python,
    "com.microsoft.QGemm": lambda x: _gemm(x)[:1],
    "com.microsoft.SkipLayerNormalization": lambda x: [x.all_but([-1]), _broadcast(x)[1]],
}
