"""Some speech models, such as wav2vec 2.0, make their tokens from the waveform itself, by a stack of convolutions.

No logarithm compresses the sound, so a pause is a thousand times quieter than a vowel, and the norm after the stack
magnifies it again. Each frame then needs a scale of its own. A convolution cannot have those, since its windows share
frames. A dense layer over copies of the windows can, and the stride keeps the copies few.
"""

import numpy as np
import onnx_ir as ir

from vaikit.constraints.fallbacks import Fallback, is_reserved, set_fallback
from vaikit.constraints.precision import needing_float
from vaikit.ir.matching import VIEWS, computed_operands, is_op, operand, optional_operand
from vaikit.ir.metadata import real_constant
from vaikit.ir.nodes import known_shape, static_shape
from vaikit.transforms.transformers.editing import Editor
from vaikit.transforms.transformers.matching import LEAST_WIDTH

# These spell the norms and the smooth activations between the convolutions. A ReLU or a pool would make them a CNN's.
_BETWEEN = (
    *VIEWS,
    *("Add", "Sum", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Tanh"),
    *("ReduceMean", "InstanceNormalization", "LayerNormalization"),
)
# The windows hold each frame fewer than this many times.
_COPIES = 3


def unfold_waveform_stacks(editor: Editor, graph: ir.Graph) -> list[ir.Node]:
    """Keeps each stack's first convolution in float, and makes dense layers of the others, which it returns."""
    unfolded: list[ir.Node] = []
    for first in [node for node in graph if _reads_waveform(node) and node not in needing_float(graph)]:
        for node in _stack_after(first):
            if not is_reserved(first):
                set_fallback(first, Fallback.WAVEFORM)
            if not is_reserved(node) and node not in unfolded:
                _unfold(editor, node)
                unfolded.append(node)
    return unfolded


def _kernels(node: ir.Node) -> np.ndarray | None:
    """Returns the weights of a plain 1-D convolution of fixed size, as (output, input, tap)."""
    if not is_op(node, "Conv") or computed_operands(node) != [operand(node)] or not static_shape(node.outputs[0]):
        return None
    weights = real_constant(operand(node, 1))
    return weights if weights.ndim == 3 and node.attributes.get_int("group", 1) == 1 else None


def _reads_waveform(node: ir.Node) -> bool:
    return (weights := _kernels(node)) is not None and weights.shape[1] == 1


def _stride(node: ir.Node) -> int:
    return node.attributes.get_ints("strides", [1])[0]


def _can_unfold(node: ir.Node) -> bool:
    if (weights := _kernels(node)) is None or weights[0].size < LEAST_WIDTH:
        return False
    is_padded = any(node.attributes.get_ints("pads", [])) or "SAME" in node.attributes.get_string("auto_pad", "")
    is_dilated = node.attributes.get_ints("dilations", [1])[0] > 1
    return not (is_padded or is_dilated) and weights.shape[2] < _COPIES * _stride(node)


def _stack_after(first: ir.Node) -> list[ir.Node]:
    features, stack = set(first.outputs), []
    for node in first.graph or ():
        if not features.isdisjoint(node.inputs) and (is_op(node, *_BETWEEN) or _can_unfold(node)):
            features.update(node.outputs)
            stack += [node] if is_op(node, "Conv") else []
    return stack


def _unfold(editor: Editor, node: ir.Node) -> None:
    weights, (batch, outputs, frames) = real_constant(operand(node, 1)), known_shape(node.outputs[0])
    editor.before(node)
    places = _stride(node) * np.arange(frames)[:, None] + np.arange(weights.shape[2])
    windows = editor.op("Gather", editor.move_axis(operand(node), 1, -1), places, axis=1)
    y = editor.released("MatMul", editor.reshape(windows, (batch, frames, -1)), weights.T.reshape(-1, outputs))
    if (bias := optional_operand(node, 2)) is not None:
        y = editor.released("Add", y, bias)
    editor.replace(node.outputs[0], editor.move_axis(y, -1, 1))
