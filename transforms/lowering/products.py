"""This rule lowers Dense layers, and every other product with constant weights."""

import math

import numpy as np
import onnx_ir as ir

from vaikit.constraints.contraction import contraction_of
from vaikit.ir import ops
from vaikit.ir.matching import operand, parameter
from vaikit.ir.nodes import known_shape
from vaikit.transforms.building.layout import Layout, Run
from vaikit.transforms.building.nhwc import calls_for
from vaikit.transforms.building.views import materialize, on_dpu, rearrange, reshaped, transpose, view_of
from vaikit.transforms.building.weights import block_diagonal
from vaikit.transforms.driver import Edit, rule
from vaikit.transforms.lowering.arithmetic import scale_and_shift


@rule("MatMul", "Gemm", "Einsum")
def weight_product(node: ir.Node, edit: Edit) -> ir.Value | None:
    """A product with constant weights, of any rank and on either side, becomes a 1x1 Conv.

    Its rows become pixels. The order of a flatten or a transpose before it goes into the weights.
    """
    contraction = contraction_of(node)
    if contraction is None:
        return None
    side = int(parameter(node, 0) is not None)
    data, weights = operand(node, side), np.asarray(parameter(node, 1 - side))
    data_sizes = dict(zip(contraction.operands[side], known_shape(data), strict=True))
    weight_sizes = dict(zip(contraction.operands[1 - side], weights.shape, strict=True))

    # An axis of size 1 only broadcasts, so it counts as absent.
    in_data = [letter for letter, size in data_sizes.items() if size > 1]
    in_weights = [letter for letter, size in weight_sizes.items() if size > 1]
    summed = [letter for letter in in_data if letter not in contraction.output]
    grouped = [letter for letter in contraction.output if letter in in_data and letter in in_weights]
    rows = [letter for letter in contraction.output if letter in in_data and letter not in in_weights]
    columns = [letter for letter in contraction.output if letter in in_weights and letter not in in_data]
    sizes = weight_sizes | {letter: data_sizes[letter] for letter in in_data}

    def size_of(letters: list[str]) -> int:
        return math.prod(sizes[letter] for letter in letters)

    # The weights become one matrix, with a row for each output and a block on its diagonal for each group.
    weights = np.einsum(weights, [*range(weights.ndim)], [*map(list(weight_sizes).index, grouped + columns + summed)])
    matrix = np.broadcast_to(weights, [*weights.shape[: weights.ndim - len(summed)], *(sizes[k] for k in summed)])
    matrix = block_diagonal(matrix.reshape(-1, 1, 1, size_of(summed)), size_of(grouped))[:, 0, 0]
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1:
        matrix = matrix * alpha

    squeezed = reshaped(edit, data, [sizes[letter] for letter in in_data])
    arranged = transpose(edit, squeezed, [in_data.index(letter) for letter in rows + grouped + summed])
    product = _multiply_rows(edit, arranged, size_of(rows), matrix)
    letters = rows + grouped + columns
    order = [letters.index(letter) for letter in contraction.output if letter in letters]
    layout = Layout.transposing([sizes[letter] for letter in letters], order)
    result = rearrange(edit, product, layout, known_shape(node.outputs[0]))
    if (bias := parameter(node, 2)) is None:
        return result
    return scale_and_shift(edit, result, np.array(1), bias * node.attributes.get_float("beta", 1.0))


def _multiply_rows(edit: Edit, data: ir.Value, rows: int, matrix: np.ndarray) -> ir.Value:
    """Multiplies the data, read as `rows` vectors, by a matrix with a row for each output."""
    outputs, depth = matrix.shape
    view = view_of(data)
    runs = view.layout.by_axis((rows, depth))
    if runs is not None and all(run.size * run.stride <= depth for run in runs[1]):
        # Each vector lies together in memory, so neither the order of vectors nor that within one needs a move.
        data, row_runs = view.source, [Run(size, stride // depth * outputs) for size, stride in runs[0]]
        if not (within := Layout.of(runs[1])).is_plain:
            matrix = matrix[:, within.inverse().read(np.arange(depth), [depth])]
    else:
        row_runs = [Run(rows, outputs)]
    calls = calls_for(edit, data)
    calls = calls if rows % calls == 0 else 1
    shape = known_shape(data)
    if not (on_dpu(data) and len(shape) == 4 and (shape[0], shape[3]) == (calls, depth)):
        shape = (calls, rows // calls, 1, depth)
    image = edit.dpu(ops.Conv(), reshaped(edit, data, shape), matrix[:, None, None, :], np.zeros(outputs))
    return materialize(edit, image, Layout.of([*row_runs, Run(outputs, 1)]), (rows, outputs))


RULES = (weight_product,)
