"""A convolution can be given more than eight bits of its input, its weights or its result, by doing more work.

Each form here is exact in float, and leaves the DPU with ordinary int8 convolutions.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.fallbacks import hands_on, is_mere_view
from vaikit.constraints.hardware import fits_conv_engine, window_of
from vaikit.ir import ops
from vaikit.ir.matching import is_op, operand, readers_beyond, source_behind
from vaikit.ir.metadata import is_on_dpu, real_constant
from vaikit.ir.nodes import dpu_node, dpu_op, remove_dead_nodes
from vaikit.ir.steps import widen_weights
from vaikit.transforms.transformers.editing import LARGEST, Editor, giving, taking

INPUT_BITS = 3
# Beside a bias of more steps than this, int8 could not hold the copies' offsets, which are quarters of a step.
_LARGEST_KEPT_BIAS = 31


@dataclass(frozen=True)
class Widths:
    wide_input: bool = False
    wide_weights: bool = False
    copies: int = 1
    """The result is made this many times, rounded at different thresholds, and averaged. It is a power of two."""

    @property
    def depth(self) -> int:
        """The convolution reads this many times its own input channels."""
        return 2 ** (self.wide_input + self.wide_weights)


@dataclass(frozen=True)
class Widening:
    """These convolutions read one value. A wide input or result is made for the positions that they have."""

    nodes: Sequence[ir.Node]
    widths: Widths
    input_position: int
    output_positions: Sequence[int]


def _only_reorders(node: ir.Node) -> bool:
    return is_op(node, ops.Reshape, ops.SwapRowsAndColumns) and is_on_dpu(node)


def _only_moves(node: ir.Node) -> bool:
    return _only_reorders(node) or is_mere_view(node)


def input_of(node: ir.Node) -> ir.Value:
    """Returns the value whose rounding a convolution reads."""
    return source_behind(operand(node), _only_reorders)


def sole_entry(nodes: Sequence[ir.Node], moved: Collection[ir.Node] = ()) -> ir.Value | None:
    """Returns the value from the CPU that these convolutions read, if nothing else on the DPU reads it."""
    entry = input_of(nodes[0])
    on_dpu = set(filter(is_on_dpu, (entry.producer(), *readers_beyond(entry, _only_reorders))))
    return entry if on_dpu.difference(moved) == {*nodes} else None


def can_widen(nodes: Sequence[ir.Node], widths: Widths, target: Target, moved: Collection[ir.Node] = ()) -> bool:
    """The nodes in `moved` count as the CPU's."""
    if not all(is_op(node, ops.Conv) for node in nodes):
        return False
    if widths.wide_input and sole_entry(nodes, moved) is None:
        return False
    for node in nodes:
        window, op = window_of(node), dpu_op(node)
        taps, channels = math.prod(window.taps), widths.depth * window.image[3]
        if not fits_conv_engine(taps, channels, target.channel_parallel, target):
            return False
        readers = (each for each in readers_beyond(node.outputs[0], _only_moves) if each not in moved)
        stays = any(is_on_dpu(each) or hands_on(each) for each in readers)
        if widths.copies > 1 and (stays or op is None or op.fused_activation != "none"):
            return False
    return True


def lost_bits(node: ir.Node, position: int) -> int:
    """A wide result adds the most of a huge bias on the CPU, so its sums may need this much more range."""
    steps = float(np.abs(real_constant(operand(node, 2))).max()) * 2.0**position
    return 0 if steps <= 2 * _LARGEST_KEPT_BIAS else math.ceil(math.log2(1 + steps / LARGEST))


def widen(model: ir.Model, widenings: Sequence[Widening]) -> None:
    """Rewrites a partitioned float model, which must then be partitioned again."""
    editor = Editor(model)
    for each in widenings:
        editor.before(each.nodes[0])
        image = operand(each.nodes[0])
        image = _high_and_low(editor, image, each.input_position) if each.widths.wide_input else image
        for node, position in zip(each.nodes, each.output_positions, strict=True):
            editor.before(node)
            _rebuild(editor, node, image, each, position)
    remove_dead_nodes(model.graph)


def _high_and_low(editor: Editor, x: ir.Value, position: int) -> ir.Value:
    """The DPU reads the input's whole steps, and beside them what that rounding lost, magnified."""
    steps = editor.op("Mul", x, 2.0**position) if position else x
    high = editor.op("Round", steps)
    return giving(editor.op("Concat", high, editor.op("Mul", editor.op("Sub", steps, high), 2.0**INPUT_BITS), axis=3))


def _rebuild(editor: Editor, node: ir.Node, image: ir.Value, widening: Widening, position: int) -> None:
    op, widths = dpu_op(node), widening.widths
    assert op is not None
    weights, bias = (real_constant(operand(node, index)) for index in (1, 2))
    if widths.wide_input:
        weights = np.concatenate([weights, weights / 2**INPUT_BITS], 3) * 2.0**-widening.input_position
    biases, later_bias = bias[None], None
    if widths.copies > 1:
        position -= lost_bits(node, position)
        # The copies round at thresholds that are evenly spread over one step, so their mean has steps that much finer.
        step, offsets = 2.0**-position, np.arange(widths.copies)[:, None] / widths.copies
        if bias.any():
            kept = np.clip(np.rint(bias / step), -_LARGEST_KEPT_BIAS, _LARGEST_KEPT_BIAS) + offsets
            later_bias = bias - kept.mean(0) * step
        else:
            kept = bias + offsets - offsets.mean()
        # Each copy is its share of the result, and a tensor of its own, so that the CPU only adds them.
        weights, biases = weights / widths.copies, kept * step / widths.copies
    twins = [
        editor.add(dpu_node(op, [image, editor.constant(weights, "weights"), editor.constant(each, "bias")]))
        for each in biases
    ]
    twins[0].name, result = node.name, twins[0].outputs[0]
    for twin in twins if widths.wide_weights else ():
        widen_weights(twin)
    if widths.copies > 1:
        result = editor.op("Sum", *(twin.outputs[0] for twin in twins))
        taking(result, position + int(math.log2(widths.copies)))
        result = result if later_bias is None else editor.op("Add", result, later_bias)
    editor.replace(node.outputs[0], result)
