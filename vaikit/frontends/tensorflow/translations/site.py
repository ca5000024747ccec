"""What a translation is given: one operator of the builder's graph, and the means to add ONNX nodes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from vaikit.frontends.tensorflow.values import UnsupportedError
from vaikit.ir.nodes import constant_of

INT64 = ir.DataType.INT64
# Beyond the end of any axis.
FAR = np.iinfo(np.int64).max

# onnxruntime has few kernels for these.
_NARROW = {tf.bool: tf.int32, tf.int8: tf.int32, tf.uint8: tf.int32, tf.int16: tf.int32, tf.uint16: tf.int32}
_NARROW |= {tf.uint32: tf.int64, tf.uint64: tf.int64}


def onnx_type(dtype: Any) -> ir.DataType:
    dtype = tf.as_dtype(dtype)
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise UnsupportedError(f"it works on {dtype.name} values, and vaikit computes only with numbers")
    return ir.DataType.from_numpy(np.dtype(dtype.as_numpy_dtype))


class Site:
    def __init__(self, operation: Any, inputs: list[ir.Value], constant: Callable[[np.ndarray], ir.Value]) -> None:
        self.operation, self.inputs = operation, inputs
        self.constant = constant
        self.nodes: list[ir.Node] = []

    def attribute(self, name: str, default: Any = None) -> Any:
        if name not in self.operation.node_def.attr:
            return default
        value = self.operation.get_attr(name)
        return value.decode() if isinstance(value, bytes) else value

    def dtype(self, index: int = 0) -> Any:
        return self.operation.inputs[index].dtype

    def dims(self, index: int = 0) -> list[Any]:
        shape = self.operation.inputs[index].shape
        if shape.rank is None:
            raise UnsupportedError("the rank of its input is unknown; fix the model's input shapes with --shape")
        return shape.as_list()

    def known(self, index: int) -> np.ndarray | None:
        return constant_of(self.inputs[index])

    def setting(self, index: int) -> Any:
        """An input that must be constant, as an int or a list."""
        array = tf.get_static_value(self.operation.inputs[index])
        if array is None:
            name = self.operation.op_def.input_arg[min(index, len(self.operation.op_def.input_arg) - 1)].name
            raise UnsupportedError(f"its {name} is computed at run time; make that constant, or give --shape")
        return np.asarray(array).tolist()

    def ops(self, count: int, op_type: str, *inputs: Any, **attributes: Any) -> list[ir.Value]:
        """An input may be an array, or a list of ints."""
        values = [
            self.constant(np.asarray(value, np.int64 if isinstance(value, list | int) else None))
            if isinstance(value, np.ndarray | np.generic | list | int)
            else value
            for value in inputs
        ]
        self.nodes.append(ir.node(op_type, values, attributes, num_outputs=count))
        return list(self.nodes[-1].outputs)

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.ops(1, op_type, *inputs, **attributes)[0]

    def cast(self, value: ir.Value, dtype: Any) -> ir.Value:
        return self.op("Cast", value, to=int(onnx_type(dtype)))

    def int64(self, index: int) -> ir.Value:
        if (array := self.known(index)) is not None:
            return self.constant(array.astype(np.int64))
        return self.inputs[index] if self.dtype(index) == tf.int64 else self.cast(self.inputs[index], tf.int64)

    def from_int64(self, value: ir.Value, output: int = 0) -> ir.Value:
        dtype = self.operation.outputs[output].dtype
        return value if dtype == tf.int64 else self.cast(value, dtype)

    def wide(self, index: int = 0) -> ir.Value:
        """An input, in a type that onnxruntime computes in."""
        wider = _NARROW.get(self.dtype(index))
        return self.inputs[index] if wider is None else self.cast(self.inputs[index], wider)

    def wide_scalar(self, number: float) -> np.ndarray:
        return np.array(number, _NARROW.get(self.dtype(), self.dtype()).as_numpy_dtype)

    def narrow(self, value: ir.Value) -> ir.Value:
        """The result of computing on `wide` inputs, in the type of the first output."""
        dtype = self.operation.outputs[0].dtype
        return self.cast(value, dtype) if dtype in _NARROW else value

    def transposed(self, value: ir.Value, order: list[int]) -> ir.Value:
        if order == sorted(order):
            return value
        if (array := constant_of(value)) is not None:
            return self.constant(np.ascontiguousarray(array.transpose(order)))
        return self.op("Transpose", value, perm=order)


# Gives one value, or a list with one for each output.
Translation = Callable[[Site], Any]
TRANSLATIONS: dict[str, Translation] = {}


def translates(*ops: str) -> Callable[[Translation], Translation]:
    def register(translation: Translation) -> Translation:
        TRANSLATIONS.update(dict.fromkeys(ops, translation))
        return translation

    return register
