"""Converts operators that changed after opset 17. New ones come with ONNX's own definition as a function."""

import numpy as np
import onnx
import onnx_ir as ir

from vaikit.frontends.onnx.source_node import NoStandardForm, Operand, SourceNode, converts
from vaikit.ir.builder import integers
from vaikit.ir.limits import check_tensor_size
from vaikit.ir.sessions import plain_session

_BYTE_TYPES = (ir.DataType.INT8, ir.DataType.UINT8)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# What each reduction does to a lone value.
_UNREDUCED = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}


@converts(*(f"Reduce{name}" for name in _REDUCTIONS), since=18)
def _reduction(call: SourceNode) -> ir.Value | None:
    x, axes = call.inputs[0], call.setting(1, "axes")
    may_be_idle = call.take("noop_with_empty_axes", 0)
    if axes is not None and axes.size:
        call.set(axes=axes.ravel().tolist())
    elif may_be_idle and call.op_type == "ReduceSumSquare":
        return call.op("Mul", x, x)
    elif may_be_idle:
        return call.op(_UNREDUCED.get(call.op_type, "Identity"), x)
    del call.inputs[1:]
    if call.dtype() != np.bool_:
        return None
    call.inputs = [call.op("Cast", x, to=ir.DataType.INT32)]
    return call.op("Greater", call.emit()[0], np.array(0, np.int32))


def _size(call: SourceNode, x: Operand, axis: int | list[int]) -> ir.Value:
    return call.op("Gather", call.op("Shape", x), integers(axis))


@converts("Split", since=18)
def _split(call: SourceNode) -> None:
    """All parts but the last have the size that is rounded up."""
    count, axis = call.take("num_outputs"), call.get("axis", 0)
    if count is None or call.input(1) is not None:
        return
    if count != len(call.outputs):
        raise ValueError(f"a Split into {count} parts has {len(call.outputs)} outputs")
    size = _size(call, call.inputs[0], [axis])
    part = call.op("Div", call.op("Add", size, integers([count - 1])), integers([count]))
    last = call.op("Sub", size, call.op("Mul", part, integers([count - 1])))
    call.inputs[1:] = [call.op("Concat", *[part] * (count - 1), last, axis=0)]


def _spread(call: SourceNode, given: Operand, places: list[int], neutral: ir.Value) -> ir.Value:
    """Returns the vector `neutral`, with `given` in those places.

    Concat and Gather keep sizes that are known in part.
    """
    length = call.builder.facts[neutral].size or 0
    order = [length + places.index(index) if index in places else index for index in range(length)]
    return call.op("Gather", call.op("Concat", neutral, given, axis=0), integers(order))


@converts("Pad", since=18)
def _pad(call: SourceNode) -> ir.Value | None:
    axes = call.setting(3, "axes")
    if axes is not None:
        rank = len(call.dims())
        places = [side * rank + axis % rank for side in (0, 1) for axis in axes.tolist()]
        call.inputs[1] = _spread(call, call.inputs[1], places, call.builder.constant(np.zeros(2 * rank, np.int64)))
    del call.inputs[3:]
    if call.get("mode") != "wrap":
        return None
    pads, x = call.setting(1, "pads"), call.inputs[0]
    assert pads is not None
    x, pads = call.op("Pad", x, np.minimum(pads, 0)), np.maximum(pads, 0)
    for axis, (before, after) in enumerate(pads.reshape(2, -1).T.tolist()):
        if before or after:
            size = _size(call, x, axis)
            places_read = call.op("Range", integers(-before), call.op("Add", size, integers(after)), integers(1))
            x = call.op("Gather", x, call.op("Mod", places_read, size), axis=axis)
    return call.op("Identity", x)


@converts("Resize", since=18)
def _resize(call: SourceNode) -> ir.Value | None:
    call.inputs += [None] * (4 - len(call.inputs))
    if call.take("keep_aspect_ratio_policy", "stretch") != "stretch" and call.inputs[3] is not None:
        raise NoStandardForm("keeps the aspect ratio")
    axes = call.take("axes")
    if axes is not None:
        rank = len(call.dims())
        places = [axis % rank for axis in axes]
        if call.fact(1).size:
            whole = call.builder.constant(np.repeat([0, 1], rank).astype(call.dtype(1)))
            call.inputs[1] = _spread(call, call.inputs[1], places + [rank + axis for axis in places], whole)
        if call.inputs[3] is None:
            call.inputs[2] = _spread(call, call.inputs[2], places, call.builder.constant(np.ones(rank, np.float32)))
        else:
            call.inputs[3] = _spread(call, call.inputs[3], places, call.op("Shape", call.inputs[0]))
    if call.get("antialias") or call.get("coordinate_transformation_mode") == "half_pixel_symmetric":
        return _resize_by_matrices(call)
    return None


def _resize_by_matrices(call: SourceNode) -> ir.Value:
    """Resizing is linear and works on each axis alone, so resizing an identity matrix gives an axis's weights."""
    if call.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise NoStandardForm("crops and antialiases at once")
    x, dims, by_size = call.inputs[0], call.dims(), call.inputs[3] is not None
    for axis, (size, wanted) in enumerate(zip(dims, call.fact(3 if by_size else 2).elements or (), strict=True)):
        if wanted is not None and wanted == (size if by_size else 1):
            continue
        if not isinstance(size, int) or not isinstance(wanted, int | float):
            raise NoStandardForm("antialiases an axis of unknown size (fix it with --shape)")
        check_tensor_size("The weights of a Resize", (size, max(size, int(wanted if by_size else size * wanted))))
        order = [*range(axis), *range(axis + 1, len(dims)), axis]
        product = call.op("MatMul", call.op("Transpose", x, perm=order), _resized_identity(call, size, wanted, by_size))
        x = call.op("Transpose", product, perm=np.argsort(order).tolist())
    return call.op("Identity", x)


def _resized_identity(call: SourceNode, size: int, wanted: float, by_size: bool) -> np.ndarray:
    target = integers([1, 1, size, wanted]) if by_size else np.array([1, 1, 1, wanted], np.float32)
    arrays = {"x": np.eye(size, dtype=np.float32)[None, None], "target": target}
    node = onnx.helper.make_node("Resize", ["x", "", *[""] * by_size, "target"], ["y"])
    node.attribute.extend(map(ir.serde.serialize_attribute, call.attributes.values()))
    constants = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    graph = onnx.helper.make_graph([node], "resize", [], [onnx.ValueInfoProto(name="y")], constants)
    model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 19)])
    try:
        return plain_session(model).run(None, {})[0][0, 0]
    except Exception as error:  # onnxruntime's errors have no common base.
        raise NoStandardForm("has settings that onnxruntime refuses") from error


@converts("AveragePool", since=19)
@converts("LpPool", since=18)
def _pool(call: SourceNode) -> None:
    if all(step == 1 for step in call.get("dilations", ())):
        call.take("dilations")


@converts("DFT", since=20)
def _dft(call: SourceNode) -> None:
    axis = call.setting(2, "axis")
    call.set(axis=(-2 if axis is None else axis.item()) % len(call.dims()))
    del call.inputs[2:]


@converts("GridSample", since=20)
def _grid_sample(call: SourceNode) -> None:
    if len(call.fact(0).dims or ()) > 4:
        raise NoStandardForm("samples a volume")
    call.set(mode={"linear": "bilinear", "cubic": "bicubic"}.get(call.get("mode", "linear"), call.get("mode")))


@converts("AffineGrid", since=20)
def _affine_grid(call: SourceNode) -> ir.Value:
    """Multiplies each point's homogeneous coordinates by theta. ONNX's own definition fails on a batch of one."""
    rank, one = (call.fact(1).size or 4) - 2, np.float32(1)
    sizes = call.op("Slice", call.inputs[1], integers([2]), integers([2 + rank]))
    shape = call.op("Concat", sizes, integers([1]), axis=0)
    coordinates = [call.op("Expand", one, shape)]
    for axis in range(rank):
        count = call.op("Cast", call.op("Gather", sizes, integers(axis)), to=ir.DataType.FLOAT)
        last = call.op("Sub", count, one)
        doubled = call.op("Range", call.op("Neg", last), count, 2 * one)
        line = call.op("Div", doubled, call.op("Max", last, one) if call.get("align_corners") else count)
        coordinates.insert(0, call.op("Expand", call.op("Reshape", line, integers([-1] + [1] * (rank - axis))), shape))
    points = call.op("Reshape", call.op("Concat", *coordinates, axis=-1), integers([-1, rank + 1]))
    grid = call.op("MatMul", points, call.op("Transpose", call.inputs[0], perm=[0, 2, 1]))
    return call.op("Reshape", grid, call.op("Concat", integers([0]), sizes, integers([rank]), axis=0))


@converts("GroupNormalization", since=18)
def _group_normalization(call: SourceNode) -> ir.Value:
    """Writes it as PyTorch does. Before opset 21, the scale and the bias were given for each group."""
    x, scale, bias = call.inputs
    groups, dtype = call.get("num_groups"), call.dtype()
    check_tensor_size("The groups of a GroupNormalization", [groups])
    per_group = call.opset < 21
    factors = (scale, bias) if per_group else (np.ones(groups, dtype), np.zeros(groups, dtype))
    grouped = call.op("Reshape", x, integers([0, groups, -1]))
    normal = call.op("InstanceNormalization", grouped, *factors, epsilon=call.get("epsilon", 1e-5))
    result = call.op("Reshape", normal, call.op("Shape", x))
    if per_group:
        return result
    scale, bias = (call.op("Reshape", each, integers([-1] + [1] * (len(call.dims()) - 2))) for each in (scale, bias))
    return call.op("Add", call.op("Mul", result, scale), bias)


@converts("Col2Im", since=18)
def _col2im(call: SourceNode) -> ir.Value:
    """Each tap of each block is added where it came from, as a transposed convolution with one-hot weights does."""
    image, block = call.setting(1, "image shape"), call.setting(2, "block shape")
    assert image is not None and block is not None
    rank, taps = len(block), int(block.prod())
    check_tensor_size("The weights of a Col2Im", [taps, taps])
    strides, dilations = (integers(call.get(name, [1] * rank)) for name in ("strides", "dilations"))
    pads = integers(call.get("pads", [0] * 2 * rank))
    steps, rest = np.divmod(image + pads[:rank] + pads[rank:] - (block - 1) * dilations - 1, strides)
    blocks = call.op("Reshape", call.inputs[0], integers([-1, taps, *(steps + 1)]))
    weights = np.eye(taps, dtype=call.dtype()).reshape(taps, 1, *block)
    window = {"strides": strides, "dilations": dilations, "pads": pads, "output_padding": rest}
    summed = call.op("ConvTranspose", blocks, weights, **{name: array.tolist() for name, array in window.items()})
    shape = call.op("Concat", call.op("Shape", call.inputs[0], end=1), integers([-1, *image]), axis=0)
    return call.op("Reshape", summed, shape)


@converts("ScatterElements", "ScatterND", since=18)
def _scatter(call: SourceNode) -> None:
    """onnxruntime has max and min at any opset, but takes a reduction that it does not know for none."""
    if call.get("reduction", "none") not in ("none", "add", "mul", "max", "min"):
        raise NoStandardForm(f"has the reduction {call.get('reduction')}")


def _in_float(call: SourceNode, index: int) -> ir.Value:
    """Opset 17 has no type for 4-bit integers or 8-bit floats, even in a Cast, so constants are converted here."""
    constant = call.fact(index).constant
    if constant is None:
        return call.op("Cast", call.inputs[index], to=ir.DataType.FLOAT)
    return call.builder.constant(constant.astype(np.float32))


def _grid(call: SourceNode, index: int) -> ir.Value:
    """Returns the scale or the zero point of a quantization, in float and ready to broadcast."""
    part = _in_float(call, index)
    if call.fact(index).size == 1:
        return call.op("Reshape", part, integers([]))
    rank = len(call.dims())
    axis = call.get("axis", 1) % rank
    if not call.get("block_size"):
        return call.op("Reshape", part, integers([-1] + [1] * (rank - axis - 1)))
    places = call.op("Range", integers(0), _size(call, call.inputs[0], axis), integers(1))
    return call.op("Gather", part, call.op("Div", places, integers(call.get("block_size"))), axis=axis)


@converts("QuantizeLinear", since=19)
def quantize_linear(call: SourceNode) -> ir.Value | None:
    """Opset 17 quantizes to bytes only. Other integers are held as int32."""
    wanted = call.fact(2).dtype or ir.DataType(call.get("output_dtype") or ir.DataType.UINT8)
    if not wanted.is_integer():
        raise NoStandardForm(f"quantizes to {wanted.name.lower()}")
    if wanted in _BYTE_TYPES and not call.get("block_size"):
        if call.input(2) is None and wanted == ir.DataType.INT8:
            call.inputs[2:] = [np.zeros_like(call.setting(1, "scale"), np.int8)]
        return call.op("QuantizeLinear", *call.inputs, axis=call.get("axis"))
    steps = call.op("Round", call.op("Div", call.inputs[0], _grid(call, 1)))
    if call.input(2) is not None:
        steps = call.op("Add", steps, _grid(call, 2))
    clipped = call.op("Clip", steps, *(np.array(bound, np.float32) for bound in (wanted.min, wanted.max)))
    return call.op("Cast", clipped, to=wanted if wanted in _BYTE_TYPES else ir.DataType.INT32)


@converts("DequantizeLinear", since=19)
def dequantize_linear(call: SourceNode) -> ir.Value | None:
    source, zero = call.fact(0).dtype, call.fact(2).dtype
    if source in (*_BYTE_TYPES, ir.DataType.INT32) and zero in (None, source) and not call.get("block_size"):
        return call.op("DequantizeLinear", *call.inputs, axis=call.get("axis"))
    steps = _in_float(call, 0)
    return call.op("Mul", steps if call.input(2) is None else call.op("Sub", steps, _grid(call, 2)), _grid(call, 1))
