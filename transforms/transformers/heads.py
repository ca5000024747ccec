"""A rotation of each head's values passes through attention, so it folds into the weights on both sides for free."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.evaluate import move_as_stated
from vaikit.ir.matching import VIEWS, computed_operands, is_op, operand, source_behind
from vaikit.ir.nodes import known_shape, static_shape
from vaikit.transforms.transformers.attention import operands_of
from vaikit.transforms.transformers.editing import Editor
from vaikit.transforms.transformers.matching import Attention, Projection
from vaikit.transforms.transformers.rotations import RUN_TIME_BLOCK, hadamard, rotated

Use = tuple[ir.Node | None, int]
"""A use is a reader and the index of its input. A graph's output has no reader."""


def fold_head_rotation(editor: Editor, attention: Attention, by_node: Mapping[ir.Node, Projection]) -> ir.Value | None:
    """Rotates the values in their projection and back in the one after. Returns the latter's input, if it could."""
    if (found := operands_of(attention)) is None:
        return None
    values, order = found[2:]
    size = values.sizes[2] & -values.sizes[2]  # This is the largest power of two that divides a head.
    start = source_behind(values.value, _moves)
    before = next((each for each in by_node.values() if each.result is start and not each.is_convolution), None)
    if before is None or size < RUN_TIME_BLOCK:
        return None

    # Each value is given the number of its channel, and the numbers go wherever the values go.
    uses = _spread(start, np.broadcast_to(np.arange(known_shape(start)[-1]), known_shape(start)))
    numbers = uses.pop((attention.weighing, 1)).transpose(values.order)
    shape = known_shape(attention.weighing.outputs[0])
    passed = np.broadcast_to(numbers[..., :1, :].transpose(order), shape)
    onward = _spread(attention.weighing.outputs[0], passed)
    (reader, side), arriving = next(iter(onward.items()), ((None, 0), passed))
    after = by_node.get(reader) if reader is not None and side == 0 and len(onward) == 1 else None
    if after is None or after.is_convolution or (numbers != numbers[..., :1, :]).any():
        return None
    inputs = arriving.reshape(-1, arriving.shape[-1])
    blocks = np.unique(numbers.reshape(-1, size), axis=0).ravel()
    is_shared = any(np.isin(others, blocks).any() for others in uses.values())
    if is_shared or (inputs != inputs[0]).any() or not np.array_equal(np.sort(inputs[0]), np.sort(blocks)):
        return None
    if len(np.unique(blocks)) < len(blocks):
        return None

    weights, bias = _plain(before)
    weights[:, blocks], bias[blocks] = (rotated(each[..., blocks], hadamard(size)) for each in (weights, bias))
    _rebuild(editor, before, weights, bias)
    weights, bias = _plain(after)
    rows = np.argsort(inputs[0])[np.searchsorted(np.sort(inputs[0]), blocks)]
    weights[rows] = rotated(weights[rows], hadamard(size), 0)
    _rebuild(editor, after, weights, bias)
    return after.source


def _moves(node: ir.Node) -> bool:
    is_static = all(static_shape(value) for value in (node.inputs[0], *node.outputs)) if node.inputs else False
    return is_op(node, *VIEWS, "Split", "Slice", "Gather") and is_static and computed_operands(node) == [operand(node)]


def _spread(value: ir.Value, numbers: np.ndarray) -> dict[Use, np.ndarray]:
    """Follows an array of the value's shape through all that only moves it, to the uses that do more."""
    uses: dict[Use, np.ndarray] = {(None, id(value)): numbers} if value.is_graph_output() else {}
    for node, index in value.uses():
        moved = move_as_stated(node, numbers) if _moves(node) else None
        if moved is None:
            uses[node, index] = numbers
        for output, array in zip(node.outputs, moved or (), strict=False):
            uses |= _spread(output, array)
    return uses


def _plain(projection: Projection) -> tuple[np.ndarray, np.ndarray]:
    return projection.weights * projection.gain, projection.own_bias * projection.gain + projection.offset


def _rebuild(editor: Editor, projection: Projection, weights: np.ndarray, bias: np.ndarray) -> None:
    editor.before(projection.node, projection.nodes)
    product = editor.released("MatMul", projection.source, weights)
    editor.replace(projection.result, editor.released("Add", product, bias))
