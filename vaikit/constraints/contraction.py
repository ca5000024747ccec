"""MatMul, Gemm and Einsum are read alike as a product of two tensors whose axes carry letters."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from vaikit.ir.analysis.einsum import spelled_out


@dataclass(frozen=True)
class Contraction:
    operands: tuple[str, str]
    output: str
    groups: int = 1
    """It is this many separate products: the size of the axes that both operands and the output have."""


def contraction_of(node: ir.Node) -> Contraction | None:
    """Returns None for an Einsum that is not a plain product of two operands, and where a rank is unknown."""
    if len(node.inputs) < 2 or (node.op_type == "Einsum" and len(node.inputs) != 2):
        return None
    shapes = [value.shape for value in node.inputs[:2] if value is not None and value.shape is not None]
    if len(shapes) < 2:
        return None
    ranks = [len(shape) for shape in shapes]
    if node.op_type == "Gemm":
        left = "km" if node.attributes.get_int("transA", 0) else "mk"
        return Contraction((left, "nk" if node.attributes.get_int("transB", 0) else "kn"), "mn")
    if node.op_type == "MatMul":
        left, right = ("...mk" if ranks[0] > 1 else "k"), ("...kn" if ranks[1] > 1 else "k")
        return _parse(f"{left},{right}->...{'m' * (ranks[0] > 1)}{'n' * (ranks[1] > 1)}", shapes)
    return _parse(node.attributes.get_string("equation", ""), shapes)


def _parse(equation: str, shapes: list[ir.Shape]) -> Contraction | None:
    ranks = [len(shape) for shape in shapes]
    if equation.count(",") != 1:
        return None
    (left, right), output = spelled_out(equation, ranks)
    has_diagonal = any(len(set(term)) != len(term) for term in (left, right))
    if has_diagonal or [len(left), len(right)] != ranks or (set(left) ^ set(right)) - set(output):
        return None
    shared = [(shapes[0][left.index(c)], shapes[1][right.index(c)]) for c in set(left) & set(right) & set(output)]
    return Contraction((left, right), output, math.prod(a for a, b in shared if isinstance(a, int) and a == b))
