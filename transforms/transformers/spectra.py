"""A speech model's STFT can take as long as all else that is left on the CPU."""

import numpy as np
import onnx_ir as ir

from vaikit.constraints.fallbacks import Fallback, is_reserved, set_fallback
from vaikit.ir.matching import computed_operands, is_op, operand
from vaikit.ir.nodes import constant_of, known_shape, static_shape
from vaikit.transforms.transformers.editing import Editor, maker

# A product grows with the square of the length, and up to here it is still several times the faster.
_LONGEST = 1024


def stft_as_product(editor: Editor, node: ir.Node) -> bool:
    """Replaces the STFT of a real signal by a convolution in float, if its length is no power of two.

    For such a length onnxruntime takes Bluestein's algorithm, which is ten times slower at Whisper's 400.
    """
    if not is_op(node, "STFT") or is_reserved(node) or computed_operands(node) != [operand(node)]:
        return False
    step, window, stated = (*(constant_of(value) for value in node.inputs[1:]), None, None)[:3]
    shape, signal = static_shape(node.outputs[0]), operand(node)
    if shape is None or step is None or not static_shape(signal) or known_shape(signal)[2:] != (1,):
        return False
    window = np.ones(0 if stated is None else stated.item()) if window is None else window
    if (length := len(window)) & (length - 1) == 0 or length > _LONGEST or signal.dtype != ir.DataType.FLOAT:
        return False
    angles = -2 * np.pi / length * np.outer(np.arange(shape[2]), np.arange(length))
    kernels = (np.stack([np.cos(angles), np.sin(angles)], 1) * window).reshape(-1, 1, length)
    editor.before(node)
    spectra = editor.op("Conv", editor.reshape(signal, (shape[0], 1, -1)), kernels, strides=[step.item()])
    set_fallback(maker(spectra), Fallback.COMPLEX)
    editor.replace(node.outputs[0], editor.reshape(editor.transpose(spectra, (0, 2, 1)), shape))
    return True
