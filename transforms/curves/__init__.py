"""Any pointwise function that the DPU lacks becomes one Pointwise operator, for which the quantizer fits a circuit."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.standard import can_rewrite
from vaikit.ir import formulas, ops
from vaikit.ir.matching import operand
from vaikit.ir.nodes import static_shape
from vaikit.transforms.building.nhwc import ElementwiseMapping
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.patterns.pointwise import POINTWISE, PointwiseChain, chains_ending_at

_KINDS = (
    *POINTWISE,
    *("Sum", "Mean", "PRelu", "Sqrt", "Elu", "Selu", "Celu", "Softsign", "ThresholdedRelu", "Shrink", "Sign"),
    *("Sin", "Cos", "Atan", "Sinh", "Cosh", "Asinh", "Equal", "Not", "And", "Or", "Cast"),
)
# exp overflows float32 not far beyond this.
_REACH = 64
_PROBE = np.linspace(-_REACH, _REACH, 2**13, dtype=np.float32)
_STEEPEST = 16


@dataclass(frozen=True)
class PointwiseFunction:
    chain: PointwiseChain
    formula: str

    @cached_property
    def _samples(self) -> np.ndarray:
        return formulas.evaluate(self.formula, _PROBE)

    @property
    def is_gated(self) -> bool:
        """The function is x times a gate that opens from 0 to 1, so it is a smoothed ReLU."""
        gate = self._samples / _PROBE
        return bool(abs(gate[0]) < 0.05 and abs(gate[-1] - 1) < 0.002 and gate.min() > -0.01 and gate.max() < 1.01)

    @property
    def is_tame(self) -> bool:
        """The function has no pole and grows no faster than a line, unlike exp, log, roots and reciprocals."""
        if not np.isfinite(self._samples).all():
            return False
        sizes, distances = np.abs(self._samples), np.abs(_PROBE)
        near, far = (sizes[(low <= distances) & (distances <= 4 * low)].max() for low in (0.5, _REACH / 4))
        return bool(far <= 2 * _REACH * near and sizes[distances < 0.5].max() <= _STEEPEST * near)


def _is_real(node: ir.Node) -> bool:
    """A formula holds only float32 numbers and the results of comparing them. An exponent's type does not matter."""
    typed = node.inputs[:1] if node.op_type == "Pow" else node.inputs
    return all(
        value.dtype == ir.DataType.FLOAT or (value.dtype == ir.DataType.BOOL and value.const_value is None)
        for value in filter(None, (*typed, *node.outputs))
    )


def find_functions(graph: ir.Graph, target: Target) -> list[PointwiseFunction]:
    """Finds the longest pointwise chains that hold something which the DPU lacks, however they are spelled."""
    found: list[PointwiseFunction] = []
    taken: set[ir.Node] = set()

    def ending_at(node: ir.Node) -> Iterator[PointwiseFunction]:
        for chain in reversed(list(chains_ending_at(node, _KINDS))):
            is_free = static_shape(chain.root) and taken.isdisjoint(chain.nodes) and all(map(_is_real, chain.nodes))
            if is_free and not all(can_rewrite(part, target) for part in chain.nodes):
                yield PointwiseFunction(chain, formulas.formula_of(chain.root, chain.nodes))

    # Smoothed ReLUs have the cheapest circuits, so they are picked out first. Scales around them fold into neighbours.
    for only_gated in (True, False):
        for node in reversed(graph):
            if function := next((each for each in ending_at(node) if each.is_gated or not only_gated), None):
                found.append(function)
                taken.update(function.chain.nodes)
    return found


@rule(*_KINDS)
def fit_curve(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A smooth activation or other pointwise function becomes a circuit of ramps, fitted to the layer's data."""
    if node not in edit.tables.curves:
        return None
    op, first, index = edit.tables.curves[node]
    edit.adds_rounding = True
    mapping = ElementwiseMapping.of(edit, operand(first, index))
    return mapping.leave(edit, edit.dpu(op, mapping.enter(edit, operand(first, index))))


def planned(function: PointwiseFunction) -> tuple[ops.Pointwise, ir.Node, int]:
    """Returns the entry for `SideTables.curves`. Lowering may replace the root, but not the first node's link to it."""
    first = function.chain.nodes[0]
    return ops.Pointwise(function.formula, function.is_gated), first, first.inputs.index(function.chain.root)
