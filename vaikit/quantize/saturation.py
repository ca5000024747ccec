"""Tensors that only feed a softmax or a sigmoid, where an error counts only as far as it gets through."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from vaikit.ir import ops
from vaikit.ir.matching import RESHAPES, only_reader
from vaikit.ir.nodes import dpu_op
from vaikit.quantize.network import channels_of
from vaikit.reference.kernels import compute_float

Reader = Callable[[np.ndarray], np.ndarray]

# The sigmoid is centred, so that its mean does not count as signal.
_CURVES: dict[str, Reader] = {"Sigmoid": lambda rows: np.tanh(rows / 2), "Tanh": np.tanh}


def _tempered_softmax(rows: np.ndarray) -> np.ndarray:
    """This softmax is softer than the real one, so that runners-up, which may win on other data, stay apart."""
    powers = np.exp((rows - rows.max(1, keepdims=True)) / 3)
    return powers / powers.sum(1, keepdims=True)


def saturating_reader(value: ir.Value) -> Reader | None:
    """Returns the saturating function, of rows of channels, that alone reads a value, if there is one."""
    channels, reader = channels_of(value), only_reader(value)
    keeps_rows = True
    while reader is not None and reader.op_type in (*RESHAPES, "Transpose"):
        value = reader.outputs[0]
        keeps_rows &= reader.op_type != "Transpose" and value.shape is not None and value.shape[-1:] == (channels,)
        reader = only_reader(value)
    if reader is None:
        return None
    if isinstance(op := dpu_op(reader), ops.HardSigmoid):
        return lambda rows: compute_float(op, [rows])
    if reader.op_type == "Softmax" and keeps_rows and value.shape is not None:
        return _tempered_softmax if reader.attributes.get_int("axis", -1) in (-1, len(value.shape) - 1) else None
    return _CURVES.get(reader.op_type)


def felt(value: ir.Value, array: np.ndarray) -> np.ndarray:
    """Returns a value's contents as the rest of the model feels them."""
    if isinstance(op := dpu_op(only_reader(value)), ops.Pointwise):
        return compute_float(op, [array])
    reader = saturating_reader(value)
    return reader(array.reshape(-1, channels_of(value))) if reader else array
