"""This counts the multiply-accumulates in one run of a node. An unknown size, or number of iterations, counts as 1."""

import math

import onnx_ir as ir

from vaikit.cost.loops import iterations
from vaikit.ir.analysis.einsum import spelled_out
from vaikit.ir.matching import RECURRENT
from vaikit.ir.nodes import bodies_of, dpu_op, known_shape, sizes_or


def macs_of(node: ir.Node) -> int:
    op = dpu_op(node)
    if op is not None:
        return op.macs([known_shape(value) for value in node.inputs])
    bodies = bodies_of(node)
    if bodies:
        return (iterations(node) or 1) * max(sum(map(macs_of, body)) for body in bodies)
    if node.domain or not node.inputs:
        return 0
    inputs, output = [sizes_of(value) for value in node.inputs], sizes_of(node.outputs[0])
    match node.op_type:
        case "MatMul" | "MatMulInteger":
            return max(math.prod(output) * math.prod(inputs[0][-1:]), *map(math.prod, inputs[:2]))
        case "Gemm":
            return math.prod(inputs[0]) * math.prod(output[-1:])
        case "Conv" | "ConvInteger":
            return max(math.prod(output) * math.prod(inputs[1][1:]), math.prod(inputs[1]))
        case "ConvTranspose":
            return math.prod(inputs[0]) * math.prod(inputs[1][1:])
        case "Einsum":
            return _einsum(node.attributes["equation"].as_string(), inputs)
        case "DFT" if output:
            axis = node.attributes.get_int("axis", 1)
            length = max(inputs[0][axis] if inputs[0] else 1, output[axis])
            return math.prod(output[:-1]) // max(output[axis], 1) * _fft(length)
        case "STFT" if output:
            bins = output[2]
            return output[0] * output[1] * _fft(2 * (bins - 1) if node.attributes.get_int("onesided", 1) else bins)
        case name if name in RECURRENT:
            return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
    return 0


def sizes_of(value: ir.Value | None) -> list[int]:
    return sizes_or(value, 1)


def size_of(value: ir.Value | None) -> int:
    return math.prod(sizes_of(value))


def _fft(length: int) -> int:
    """A radix-2 transform has (n / 2) log2(n) butterflies, of four real products each."""
    return round(2 * length * math.log2(max(length, 1)))


def _einsum(equation: str, shapes: list[list[int]]) -> int:
    if len(shapes) < 2:
        return 0
    sizes: dict[str, int] = {}
    terms, _ = spelled_out(equation, list(map(len, shapes)))
    for term, shape in zip(terms, shapes, strict=True):
        for label, size in zip(term, shape, strict=False):
            sizes[label] = max(size, sizes.get(label, 1))
    return math.prod(sizes.values())
