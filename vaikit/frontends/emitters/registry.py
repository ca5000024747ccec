"""This module holds the table of emitters, and the conversions of operands that all of them need."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.ir.builder import FLOAT, INT64, GraphBuilder, Size

# An emitter returns one value, or a list with one for each of the operator's outputs.
Emitter = Callable[..., Any]
EMITTERS: dict[str, Emitter] = {}

# onnxruntime has few kernels for these types, so they are computed in a wider one.
_WIDER: dict[ir.DataType | None, ir.DataType] = {
    **{ir.DataType[name]: ir.DataType.INT32 for name in ("BOOL", "INT8", "UINT8", "INT16", "UINT16")},
    **{ir.DataType[name]: INT64 for name in ("UINT32", "UINT64")},
}


class UnsupportedError(Exception):
    """This use of a layer or an operator has no ONNX form. The message says why, as in "it ..."."""


def emits(*ops: str, **settings: Any) -> Callable[[Emitter], Emitter]:
    """Registers an emitter. One that serves several operators is told by `settings` how these differ from the rest."""

    def register(emitter: Emitter) -> Emitter:
        EMITTERS.update(dict.fromkeys(ops, functools.partial(emitter, **settings)))
        return emitter

    return register


def emit(graph: GraphBuilder, op: str, *inputs: Any, **attributes: Any) -> Any:
    """Adds TensorFlow's operator `op`. Attributes that its emitter does not name, such as types, are left out."""
    if op not in EMITTERS:
        raise UnsupportedError(f"it needs {op}, for which vaikit has no form")
    parameters = inspect.signature(EMITTERS[op]).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
        attributes = {name: item for name, item in attributes.items() if name in parameters}
    return EMITTERS[op](graph, *inputs, **attributes)


def wide(graph: GraphBuilder, x: ir.Value) -> ir.Value:
    """Returns the value in a type that onnxruntime computes in."""
    return graph.cast(x, _WIDER[x.dtype]) if x.dtype in _WIDER else x


def widened(emitter: Emitter) -> Emitter:
    """Wraps an emitter whose result has its first input's type, so that it computes narrow types in a wider one."""

    @functools.wraps(emitter)
    def wrapper(graph: GraphBuilder, x: ir.Value, *others: Any, **attributes: Any) -> ir.Value:
        inputs = [wide(graph, item) if isinstance(item, ir.Value) else item for item in (x, *others)]
        return graph.cast(emitter(graph, *inputs, **attributes), x.dtype or FLOAT)

    return wrapper


def setting(item: Any, name: str) -> Any:
    """Returns an input that must be constant, as a number or a list. `name` is what a refusal calls it."""
    if isinstance(item, list):
        return [setting(part, name) for part in item]
    if isinstance(item, ir.Value) and item.const_value is not None:
        item = item.const_value.numpy()
    if isinstance(item, np.ndarray | np.generic):
        return item.tolist()
    if hasattr(item, "shape"):  # It is a value of the ONNX graph, or a tensor of TensorFlow's.
        raise UnsupportedError(f"its {name} is computed at run time; make that constant, or give --shape")
    return item


def is_known(item: Any) -> bool:
    return not isinstance(item, ir.Value) or item.const_value is not None


def int64(graph: GraphBuilder, item: Any) -> ir.Value:
    """Returns the item in the one type that ONNX takes for sizes and indices."""
    return graph.cast(graph.value(item), INT64)


def elements(graph: GraphBuilder, vector: Any, count: int) -> list[Size]:
    """Takes a vector of `count` sizes apart. A list is taken to be apart already."""
    if isinstance(vector, list):
        return vector
    if is_known(vector):
        return setting(vector, "size")
    vector = int64(graph, vector)
    return [graph.op("Slice", vector, [index], [index + 1]) for index in range(count)]


def scalar_like(x: ir.Value, number: float) -> np.ndarray:
    return np.array(number, (x.dtype or FLOAT).numpy())
