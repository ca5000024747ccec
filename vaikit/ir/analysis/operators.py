"""Infers the types and shapes of a standard node's outputs, with ONNX's own inference and what that misses."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir

from vaikit.ir.analysis.facts import LARGEST_SETTING, UNKNOWN, Dim, Dims, Fact, filled_dims, quotient, slice_cuts
from vaikit.ir.nodes import OPSET

_SAME_AS_INPUT = frozenset(
    "Abs Ceil Clip Cos Elu Erf Exp Floor HardSigmoid HardSwish Identity LeakyRelu Log LogSoftmax Neg PRelu "  # noqa: SIM905
    "Reciprocal Relu Round Selu Sigmoid Sign Sin Softmax Softplus Softsign Sqrt Tanh".split()
)


class Misfit(Exception):
    """A node cannot take inputs of these shapes."""


def infer_outputs(node: ir.Node, inputs: Sequence[Fact]) -> list[Fact]:
    """Inputs of unknown type give unknown outputs."""
    if node.op_type in _SAME_AS_INPUT and inputs and len(node.outputs) == 1:
        return [Fact(inputs[0].type, inputs[0].dims)]
    outputs = _onnx_inference(node, inputs)
    if node.op_type in _REFINEMENTS and outputs[0].type is not None:
        refined = filled_dims(_REFINEMENTS[node.op_type](node, inputs), outputs[0].dims)
        outputs = [dataclasses.replace(output, dims=refined) for output in outputs]
    if node.op_type == "Reshape" and len({inputs[0].size, outputs[0].size} - {None}) == 2:
        raise Misfit(f"{inputs[0].size} values do not fill the shape {outputs[0].dims}")
    return outputs


def infer_types(node: ir.Node, inputs: Sequence[Fact]) -> list[Fact]:
    """Returns what can still be said of a node whose inputs do not fit."""
    try:
        return [Fact(fact.type) for fact in _onnx_inference(node, [Fact(fact.type) for fact in inputs])]
    except Misfit:
        return []


@functools.cache
def _schema(op_type: str, domain: str) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op_type, OPSET, domain) if onnx.defs.has(op_type, OPSET, domain) else None


def _onnx_inference(node: ir.Node, inputs: Sequence[Fact]) -> list[Fact]:
    unknown = [UNKNOWN] * len(node.outputs)
    schema = _schema(node.op_type, node.domain)
    names = ["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)]
    given = {name: fact for name, fact in zip(names, inputs, strict=True) if name}
    if schema is None or any(fact.type is None for fact in given.values()):
        return unknown
    outputs = [f"out{index}" for index in range(len(node.outputs))]
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=outputs)
    for attribute in node.attributes.values():
        ir.serde.serialize_attribute_into(proto.attribute.add(), attribute)
    types = {name: fact.type_proto() for name, fact in given.items()}
    data = {
        name: onnx.numpy_helper.from_array(fact.constant)
        for name, fact in given.items()
        if fact.constant is not None
        and fact.constant.ndim <= 1
        and fact.constant.size <= max(LARGEST_SETTING, len(outputs))  # A Split has a size for each output.
    }
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, proto, types, data, opset_imports=[onnx.helper.make_opsetid("", OPSET)]
        )
    except onnx.shape_inference.InferenceError as error:
        raise Misfit(str(error).rpartition("Error]")[2].strip(" .\n")) from error
    except (onnx.checker.ValidationError, ValueError, RuntimeError, IndexError):
        return unknown
    return [Fact.from_proto(found[name]) if name in found else UNKNOWN for name in outputs]


def _reshape(node: ir.Node, inputs: Sequence[Fact]) -> Dims | None:
    source, sizes = inputs[0].dims, inputs[1].elements
    if sizes is None:
        return None
    if not node.attributes.get_int("allowzero", 0):
        sizes = [
            (source[axis] if source and axis < len(source) else None) if size == 0 else size
            for axis, size in enumerate(sizes)
        ]
    sizes = [None if isinstance(size, int) and size < 0 else size for size in sizes]
    if source is not None:
        for axis, size in enumerate(sizes):
            if not isinstance(size, int):
                sizes[axis] = _quotient(source, sizes[:axis] + sizes[axis + 1 :]) or size
    return tuple(sizes)


def _quotient(whole: Sequence[Dim], part: Sequence[Dim]) -> Dim:
    """Gives the product of `whole` over that of `part`, if that is a number or a single name."""
    factors = quotient(whole, part)
    return None if factors is None or len(factors) > 1 else (*factors, 1)[0]


def _expand(node: ir.Node, inputs: Sequence[Fact]) -> Dims | None:
    source, sizes = inputs[0].dims, inputs[1].elements
    if source is None or sizes is None:
        return None
    rank = max(len(source), len(sizes))
    padded = ((*[1] * (rank - len(dims)), *dims) for dims in (source, tuple(sizes)))
    return tuple(_broadcast(one, other) for one, other in zip(*padded, strict=True))


def _broadcast(one: Dim, other: Dim) -> Dim:
    if one == 1 or one == other:
        return other
    if other == 1 or isinstance(one, int):
        return one
    return other if isinstance(other, int) else None


def _constant_of_shape(node: ir.Node, inputs: Sequence[Fact]) -> Dims | None:
    sizes = inputs[0].elements
    return None if sizes is None or any(isinstance(size, int) and size < 0 for size in sizes) else tuple(sizes)


def _resize(node: ir.Node, inputs: Sequence[Fact]) -> Dims | None:
    if len(inputs) > 3 and inputs[3].elements:
        return tuple(inputs[3].elements)
    source, scales = inputs[0].dims, inputs[2].elements if len(inputs) > 2 else None
    if source is None or scales is None or len(source) != len(scales):
        return None
    return tuple(size if scale == 1 else None for size, scale in zip(source, scales, strict=True))


def _tile(node: ir.Node, inputs: Sequence[Fact]) -> Dims | None:
    source, repeats = inputs[0].dims, inputs[1].elements
    if source is None or repeats is None or len(source) != len(repeats):
        return None
    return tuple(_quotient(pair, ()) for pair in zip(source, repeats, strict=True))


def _pad(node: ir.Node, inputs: Sequence[Fact]) -> Dims | None:
    source, pads = inputs[0].dims, inputs[1].elements
    if source is None or pads is None or len(pads) != 2 * len(source):
        return None
    return tuple(_padded(size, pads[axis], pads[axis + len(source)]) for axis, size in enumerate(source))


def _padded(size: Dim, before: Dim, after: Dim) -> Dim:
    if isinstance(size, int) and isinstance(before, int) and isinstance(after, int):
        return max(size + before + after, 0)
    return size if before == after == 0 else None


def _slice(node: ir.Node, inputs: Sequence[Fact]) -> Dims | None:
    """Axes that are not cut, or are cut at known places, have sizes even if other bounds are unknown."""
    source, cuts = inputs[0].dims, slice_cuts(node, inputs)
    if source is None or cuts is None:
        return None
    dims = list(source)
    for axis, start, end, step in cuts:
        if not isinstance(axis, int) or not -len(dims) <= axis < len(dims):
            return None
        dims[axis] = _sliced(dims[axis], start, end, step)
    return tuple(dims)


def _sliced(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    if start == 0 and step == 1 and end is not None and (end == size or (isinstance(end, int) and end >= 2**31 - 1)):
        return size
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int) and step > 0:
        return len(range(size)[start:end:step])
    return None


def _pool(node: ir.Node, inputs: Sequence[Fact]) -> Dims | None:
    """With ceil_mode, onnxruntime drops a last window that starts in the padding; ONNX's inference may count it."""
    source, attributes = inputs[0].dims, node.attributes
    if source is None or not attributes.get_int("ceil_mode", 0):
        return None
    padding = attributes.get_string("auto_pad", "NOTSET")
    kernel = attributes.get_ints("kernel_shape", ())
    rank = len(kernel)
    strides, dilations = (attributes.get_ints(name, [1] * rank) for name in ("strides", "dilations"))
    pads = attributes.get_ints("pads", [0] * 2 * rank)
    dims = list(source)
    for axis, size in enumerate(source[2:]):
        if not isinstance(size, int) or padding.startswith("SAME"):
            dims[2 + axis] = -(-size // strides[axis]) if isinstance(size, int) else None
            continue
        span = size + pads[axis] + pads[rank + axis] - (kernel[axis] - 1) * dilations[axis] - 1
        dims[2 + axis] = min(-(-span // strides[axis]) + 1, -(-(size + pads[axis]) // strides[axis]))
    return tuple(dims)


def _stft(node: ir.Node, inputs: Sequence[Fact]) -> Dims | None:
    signal, step, window, length = (*inputs, UNKNOWN, UNKNOWN)[:4]
    frame = window.dims[0] if window.dims else (length.elements or [None])[0]
    if not signal.dims or not isinstance(frame, int):
        return None
    samples, hop = signal.dims[1], (step.elements or [None])[0]
    frames = (samples - frame) // hop + 1 if isinstance(samples, int) and isinstance(hop, int) and hop > 0 else None
    return (signal.dims[0], frames, frame // 2 + 1 if node.attributes.get_int("onesided", 1) else frame, 2)


# Each gives the shape of all of its node's outputs, which wins over ONNX's where it is known.
_REFINEMENTS: dict[str, Callable[[ir.Node, Sequence[Fact]], Dims | None]] = {
    "AveragePool": _pool,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "MaxPool": _pool,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "STFT": _stft,
    "Slice": _slice,
    "Tile": _tile,
}
