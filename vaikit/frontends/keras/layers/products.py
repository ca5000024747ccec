"""Converts MatMul, tensordot and einsum, as operations and as EinsumDense."""

import math
import string

import numpy as np
import onnx_ir as ir

from vaikit.frontends.emitters import UnsupportedError, emit
from vaikit.frontends.emitters.reductions import TRANSPOSE_FLAGS
from vaikit.frontends.emitters.registry import setting
from vaikit.frontends.keras.call import LayerCall, handles
from vaikit.frontends.keras.layers.activations import activate
from vaikit.frontends.keras.layers.core import project
from vaikit.frontends.keras.layers.merging import common_type
from vaikit.frontends.keras.layers.normalization import spanning_weight
from vaikit.frontends.keras.layers.operations import axes_of, lost_operands, operands, operation, tensor
from vaikit.frontends.keras.network import leaves
from vaikit.ir.analysis.einsum import spelled_out
from vaikit.ir.builder import GraphBuilder, dims, rank
from vaikit.ir.nodes import constant_of


def _factors(call: LayerCall, values: list[ir.Value]) -> list[ir.Value]:
    """Keras 3 sums the products of int8 values in int32."""
    is_widened = call.keras3 and values[0].dtype == ir.DataType.INT8
    return [call.graph.cast(x, ir.DataType.INT32) for x in values] if is_widened else values


@operation("ops.Matmul tf.linalg.matmul raw.MatMul raw.BatchMatMul raw.BatchMatMulV2")
def matmul(call: LayerCall) -> ir.Value:
    call.ignore("a_is_sparse", "b_is_sparse", "grad_a", "grad_b", "grad_x", "grad_y")
    flags = {flag: call.keyword(flag) for flag in leaves(TRANSPOSE_FLAGS)}
    return emit(call.graph, "MatMul", *_factors(call, operands(call)), **flags)


@operation("ops.Tensordot ops.Dot tf.tensordot")
def tensordot(call: LayerCall) -> ir.Value:
    graph, (x, y) = call.graph, operands(call)
    axes = [[-1], [max(rank(y) - 2, 0)]] if call.layer.kind == "ops.Dot" else setting(call.argument(2, "axes"), "axes")
    if isinstance(axes, int):
        axes = [list(range(-axes, 0)), list(range(axes))]
    summed_x, summed_y = axes_of(x, axes[0]), axes_of(y, axes[1])
    free_x, free_y = ([a for a in range(rank(v)) if a not in summed] for v, summed in ((x, summed_x), (y, summed_y)))
    x, y = graph.transpose(x, free_x + summed_x), graph.transpose(y, summed_y + free_y)
    if len(summed_x) == len(free_y) == 1:
        return graph.op("MatMul", x, y)
    rows, columns = graph.sizes(x)[: len(free_x)], graph.sizes(y)[len(summed_y) :]
    depth = graph.product(graph.sizes(y)[: len(summed_y)])
    x, y = graph.reshape(x, [*rows, depth]), graph.reshape(y, [depth, graph.product(columns)])
    return graph.reshape(graph.op("MatMul", x, y), [*rows, *columns])


@operation("ops.Einsum tf.einsum")
def einsum(call: LayerCall) -> ir.Value:
    graph = call.graph
    if call.keras3:
        equation, given = call.option("subscripts"), call.all_arguments()
    else:
        equation, *given = call.all_arguments()
    if not given:
        raise lost_operands("tf.einsum without its operands", "tf.matmul")
    values = _factors(call, common_type(call, [tensor(call, item) for item in given]))
    return _contract(graph, values, *_spell_out(equation, values))


@handles("EinsumDense")
def einsum_dense(call: LayerCall) -> ir.Value:
    graph = call.graph
    call.ignore("output_shape")
    values = [call.input, graph.constant(call.weight(), "kernel")]
    terms, result = _spell_out(call.option("equation"), values)
    y = _contract(graph, values, terms, result)
    if bias_axes := call.option("bias_axes", ""):
        y = graph.op("Add", y, spanning_weight(call, y, [result.index(letter) for letter in bias_axes], "bias"))
    return activate(call, y)


def _spell_out(equation: str, values: list[ir.Value]) -> tuple[list[str], str]:
    """Returns the letters of each operand and of the result, with letters in place of "..."."""
    if "->" not in equation:
        raise UnsupportedError("its equation does not name its result")
    spare = "".join(letter for letter in string.ascii_lowercase if letter not in equation)
    return spelled_out(equation, list(map(rank, values)), spare)


def _contract(graph: GraphBuilder, values: list[ir.Value], terms: list[str], result: str) -> ir.Value:
    """A plain product with constant weights becomes a MatMul, which the DPU can run."""
    if len(values) == 2 and all(len(set(term)) == len(term) for term in terms) and set(terms[0]) & set(terms[1]):
        for this, other in ((0, 1), (1, 0)):
            kernel = constant_of(values[other])
            if kernel is not None and kernel.dtype.kind == "f" and set(terms[0]) ^ set(terms[1]) == set(result):
                return _weight_product(graph, values[this], terms[this], kernel, terms[other], result)
    sizes: dict[str, int] = {}
    for term, x in zip(terms, values, strict=True):
        sizes |= {letter: size or -1 for letter, size in zip(term, dims(x), strict=True) if sizes.get(letter, 1) <= 1}
    y = emit(graph, "Einsum", *values, equation=f"{','.join(terms)}->{result}")
    return graph.with_sizes(y, [sizes[letter] for letter in result])


def _weight_product(
    graph: GraphBuilder, x: ir.Value, given: str, kernel: np.ndarray, stored: str, result: str
) -> ir.Value:
    summed = [letter for letter in given if letter in stored]
    kept = [letter for letter in given if letter not in stored]
    added = [letter for letter in stored if letter not in given]
    x = graph.transpose(x, [given.index(letter) for letter in kept + summed])
    kernel = kernel.transpose([stored.index(letter) for letter in summed + added])
    leading, new = graph.sizes(x)[: len(kept)], kernel.shape[len(summed) :]
    kernel = kernel.reshape(-1, math.prod(new))
    y = project(graph, x if len(summed) == 1 else graph.reshape(x, [*leading, len(kernel)]), kernel, None)
    y = y if len(new) == 1 else graph.reshape(y, [*leading, *new])
    return graph.transpose(y, [(kept + added).index(letter) for letter in result])
