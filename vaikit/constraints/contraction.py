"""MatMul, Gemm and Einsum are read alike as a product of two tensors whose axes carry letters."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from vaikit.ir.analysis.einsum import matmul_equation, spelled_out


@dataclass(frozen=True)
class Contraction:
    operands: tuple[str, str]
    output: str
    groups: int = 1
    """It is this many separate products: the size of the axes that both operands and the output have."""


def contraction_of(node: ir.Node) -> Contraction | None:
    """Returns None for an Einsum that is not a plain product of two operands, and where a rank is unknown."""
    operands = node.inputs if node.op_type == "Einsum" else node.inputs[:2]
    shapes = [value.shape for value in operands if value is not None and value.shape is not None]
    if not len(shapes) == len(operands) == 2:
        return None
    if node.op_type == "Gemm":
        left = "km" if node.attributes.get_int("transA", 0) else "mk"
        return Contraction((left, "nk" if node.attributes.get_int("transB", 0) else "kn"), "mn")
    ranks = [len(shape) for shape in shapes]
    equation = matmul_equation(*ranks) if node.op_type == "MatMul" else node.attributes.get_string("equation", "")
    if equation.count(",") != 1:
        return None
    (left, right), output = spelled_out(equation, ranks)
    has_diagonal = any(len(set(term)) != len(term) for term in (left, right))
    if has_diagonal or [len(left), len(right)] != ranks or (set(left) ^ set(right)) - set(output):
        return None
    shared = [(shapes[0][left.index(c)], shapes[1][right.index(c)]) for c in set(left) & set(right) & set(output)]
    return Contraction((left, right), output, math.prod(a for a, b in shared if isinstance(a, int) and a == b))
