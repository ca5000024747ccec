"""Computes nodes whose inputs are known, wholly or in part."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.facts import SHAPE_LIKE_SIZE, Dim, Fact, slice_cuts, stated_fact
from vaikit.ir.matching import VIEWS
from vaikit.ir.nodes import bodies_of
from vaikit.ir.sessions import probe_session

RANDOM_OPS = frozenset(
    {"Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)

MOVEMENTS = frozenset({*VIEWS, "Concat", "Gather", "Slice", "Split", "Expand"})
_UFUNCS: dict[str, np.ufunc] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Not": np.logical_not,
    "And": np.logical_and,
}
_SIZE_ARITHMETIC: dict[str, Callable[[int, int], int | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": lambda one, other: one // other if one >= 0 and other > 0 else None,
    "Max": max,
    "Min": min,
}
_SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def is_pure(node: ir.Node) -> bool:
    """A pure node is a standard one that always gives the same outputs for the same inputs."""
    return node.domain == "" and node.op_type not in RANDOM_OPS and not bodies_of(node)


def evaluate(node: ir.Node, inputs: Sequence[Fact], outputs: Sequence[Fact]) -> list[np.ndarray] | None:
    """Returns the outputs of a node with constant inputs, or None if it fails, which run time then reports."""
    data = [fact.constant for fact in inputs[: data_count(node)]]
    try:
        with np.errstate(all="ignore"):
            results = move(node, data, inputs, outputs) if node.op_type in MOVEMENTS else _compute(node, data, outputs)
    except (IndexError, ValueError, TypeError):
        return None
    return _run_probe(node, inputs) if results is None else [np.asarray(result) for result in results]


def data_count(node: ir.Node) -> int:
    """Returns how many of a node's inputs are its data. The others are settings, which say where that goes."""
    return 1 if node.op_type in MOVEMENTS - {"Concat"} else len(node.inputs)


def move_as_stated(node: ir.Node, array: np.ndarray) -> list[np.ndarray] | None:
    """Moves an array as the node moves its first input, by the shapes and constants that the graph states."""
    return move(node, [array], [*map(stated_fact, node.inputs)], [*map(stated_fact, node.outputs)])


def move(node: ir.Node, arrays: Sequence, inputs: Sequence[Fact], outputs: Sequence[Fact]) -> list[np.ndarray] | None:
    """Moves any arrays as the node moves its data, if its settings are constants and its outputs' shapes are known.

    Weights are not copied where NumPy can give a view.
    """
    data, axis = arrays[0], node.attributes.get_int("axis", 0)
    settings: list = [fact.constant for value, fact in zip(node.inputs, inputs, strict=True) if value][len(arrays) :]
    if any(setting is None for setting in settings) or any(output.size is None for output in outputs):
        return None
    shapes: list = [output.dims for output in outputs]
    match node.op_type:
        case "Transpose":
            return [data.transpose(node.attributes.get_ints("perm"))]
        case "Concat":
            return [np.concatenate(arrays, axis)]
        case "Gather":
            return [np.take(data, np.ravel(settings[0]), axis).reshape(shapes[0])]
        case "Split":
            return np.split(data, np.cumsum([shape[axis] for shape in shapes[:-1]], dtype=np.int64), axis)
        case "Expand":
            return [np.broadcast_to(data, shapes[0]).copy()]
        case "Slice":
            index = [slice(None)] * data.ndim
            for cut_axis, *bounds in slice_cuts(node, inputs) or ():
                index[cut_axis] = slice(*bounds)
            sliced = data[(*index, ...)]
            return [sliced] if sliced.shape == shapes[0] else None
    return [data.reshape(shapes[0])]


def _compute(node: ir.Node, arrays: Sequence, outputs: Sequence[Fact]) -> list[np.ndarray] | None:
    """Computes the commonest cases, which are not worth an onnxruntime session each."""
    dtype = outputs[0].dtype
    if dtype is None or dtype == ir.DataType.STRING:
        return None
    if node.op_type in _UFUNCS:
        return [_UFUNCS[node.op_type](*arrays)]
    if node.op_type == "Cast":
        return [arrays[0].astype(dtype.numpy(), copy=False)]
    if node.op_type == "Div" and dtype.is_floating_point():
        return [arrays[0] / arrays[1]]
    if node.op_type == "Div" and (arrays[0] >= 0).all() and (arrays[1] > 0).all():
        return [arrays[0] // arrays[1]]
    if node.op_type == "Where":
        return [np.where(*arrays)]
    if node.op_type == "ConstantOfShape":
        fill = node.attributes.get_tensor("value")
        return [np.full(arrays[0], 0 if fill is None else fill.numpy().item(), dtype.numpy())]
    if node.op_type == "ReduceProd" and outputs[0].size == 1:
        return [np.full((1,) * len(outputs[0].dims or ()), arrays[0].prod(), arrays[0].dtype)]
    return None


def _run_probe(node: ir.Node, inputs: Sequence[Fact]) -> list[np.ndarray] | None:
    if any(value.name == "" for value in node.outputs):
        return None
    try:
        results = probe_session(node, inputs).run(None, {})
    except Exception:  # onnxruntime's errors have no common base.
        return None
    return results if all(isinstance(result, np.ndarray) and result.dtype != object for result in results) else None


def evaluate_sizes(node: ir.Node, inputs: Sequence[Fact], outputs: Sequence[Fact]) -> list[np.ndarray] | None:
    """Returns object arrays of sizes, for a node that reads a shape or computes with one that is known in part."""
    if node.op_type in ("Shape", "Size") and inputs[0].dims is not None:
        if node.op_type == "Size":
            return None if inputs[0].size is None else [np.array(inputs[0].size, object)]
        bounds = slice(node.attributes.get_int("start", 0), node.attributes.get_int("end"))
        return [np.array(inputs[0].dims[bounds], object)]
    if any(fact.size is None or fact.size > SHAPE_LIKE_SIZE or fact.dtype not in _SIZE_TYPES for fact in outputs):
        return None
    is_joined = node.op_type == "Concat" and outputs[0].dtype == ir.DataType.INT64
    if not is_joined and all(fact.partial is None for fact in inputs):
        return None
    data = [fact.sizes for fact in inputs[: data_count(node)]]
    if any(array is None or any(isinstance(size, float) for size in array.flat) for array in data):
        return None
    try:
        if node.op_type in MOVEMENTS:
            return move(node, data, inputs, outputs)
        return _compute_sizes(node, data, outputs[0])
    except (IndexError, ValueError):
        return None


def _compute_sizes(node: ir.Node, data: Sequence, output: Fact) -> list[np.ndarray] | None:
    if node.op_type == "Cast":
        fits = all(not isinstance(size, int) or abs(size) <= 2**24 for size in data[0].flat)
        return [data[0]] if fits or output.dtype == ir.DataType.INT64 else None
    if output.dtype is None or output.dtype.is_floating_point():
        return None
    if node.op_type in _SIZE_ARITHMETIC and len(data) == 2:
        combine = np.frompyfunc(lambda one, other: _combine(node.op_type, one, other), 2, 1)
        return [np.asarray(combine(*data), object)]
    if node.op_type == "ReduceProd" and output.size == 1:
        product: Dim = functools.reduce(lambda one, other: _combine("Mul", one, other), [1, *data[0].flat])
        return [np.full((1,) * len(output.dims or ()), product, object)]
    return None


def _combine(op_type: str, one: Dim, other: Dim) -> Dim:
    if isinstance(one, int) and isinstance(other, int):
        return _SIZE_ARITHMETIC[op_type](one, other)
    if (op_type, other) in (("Add", 0), ("Sub", 0), ("Mul", 1), ("Div", 1)):
        return one
    return other if (op_type, one) in (("Add", 0), ("Mul", 1)) else None
