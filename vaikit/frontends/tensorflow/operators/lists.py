"""TensorLists and TensorFlow 1's TensorArrays become stacked tensors. A complex element is stored as pairs."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.tensorflow.lowering import Context, Handler
from vaikit.frontends.tensorflow.operators.basics import generic
from vaikit.frontends.tensorflow.raw_graph import Shape, Tensor, assume_shape, size_of, sizes_of
from vaikit.frontends.tensorflow.values import (
    TensorList,
    Value,
    as_complex,
    element_sizes,
    from_pairs,
    is_complex,
    shaped,
    to_pairs,
)


def _type_attribute(context: Context) -> str:
    return "dtype" if context.op.startswith("TensorArray") else "element_dtype"


def _holds_complex(context: Context) -> bool:
    return tf.as_dtype(context.attribute(_type_attribute(context)).type).is_complex


def _stored(context: Context, value: Value) -> Tensor:
    if isinstance(value, TensorList):
        raise UnsupportedError("it puts a list into a list; stack the inner one first")
    return to_pairs(as_complex(context.builder, value)) if is_complex(value) else context.builder.tensor(value)


def _restored(context: Context, tensor: Tensor) -> Value:
    return from_pairs(tensor) if _holds_complex(context) else tensor


def _element_shape(context: Context, sizes: Value) -> Shape:
    """Returns what the node says of the elements: in its input `sizes`, or else in an attribute."""
    if sizes is None:
        has_shape = "element_shape" in context.node.definition.attr
        shape = tf.TensorShape(context.attribute("element_shape").shape if has_shape else None)
    else:
        shape = context.raw.as_shape(sizes)
    return shape.concatenate([2]) if _holds_complex(context) else shape


def _new(context: Context, count: Value, sizes: Value = None) -> TensorList:
    blank = TensorList(tf.fill([count], tf.zeros([], context.dtype(_type_attribute(context)))), blank=True)
    element = _element_shape(context, sizes)
    return shaped(context.builder, blank, element) if element.is_fully_defined() else blank


def _grown(x: Tensor, sizes: Sequence[Value], first_axis: int = 0) -> Tensor:
    """Adds zeros until the axes from `first_axis` on have at least these sizes."""
    pads, dims = [[0, 0] for _ in x.shape], x.shape.as_list()
    for axis, wanted in enumerate(sizes, first_axis):
        missing = wanted - size_of(x, axis)
        pads[axis][1] = tf.maximum(missing, 0) if tf.is_tensor(missing) else max(int(missing), 0)
        dims[axis] = None if tf.is_tensor(missing) else dims[axis] + pads[axis][1]
    if all(isinstance(after, int) and after == 0 for _, after in pads):
        return x
    return assume_shape(tf.pad(x, pads), dims)


def _lengthened(tensors: TensorList, count: Value) -> TensorList:
    sizes = None if tensors.sizes is None else _grown(tensors.sizes, [count])
    return TensorList(_grown(tensors.items, [count]), sizes, tensors.blank)


def _shortened(tensors: TensorList, count: Value) -> TensorList:
    return TensorList(tensors.items[:count], None if tensors.sizes is None else tensors.sizes[:count], tensors.blank)


def _written(context: Context, tensors: TensorList, indices: Value, elements: Value) -> TensorList:
    indices, elements = context.builder.tensor(indices), _stored(context, elements)
    element = elements.shape[1:]
    if element.rank is None:
        raise UnsupportedError("the rank of its element is unknown; give that a shape with tf.ensure_shape")
    tensors, places = shaped(context.builder, tensors, element), indices[:, None]
    # Elements that may differ in size are padded, which the proof that samples do not mix could not follow.
    is_uniform = element.is_fully_defined() or context.builder.is_open_in_batch(element)
    if tensors.sizes is None and is_uniform and element == tensors.items.shape[1:]:
        return TensorList(tf.tensor_scatter_nd_update(tensors.items, places, elements))
    sizes = tf.tensor_scatter_nd_update(element_sizes(tensors), places, element_sizes(TensorList(elements)))
    items = _grown(tensors.items, sizes_of(elements)[1:], 1)
    return TensorList(tf.tensor_scatter_nd_update(items, places, _grown(elements, sizes_of(items)[1:], 1)), sizes)


@generic("TensorListReserve")
def reserve(context: Context, sizes: Value, count: Value) -> TensorList:
    return _new(context, count, sizes)


@generic("EmptyTensorList")
def empty(context: Context, sizes: Value, limit: Value) -> TensorList:
    return _new(context, 0, sizes)


@generic("TensorListFromTensor")
def unstack(context: Context, x: Value, sizes: Value) -> TensorList:
    return TensorList(_stored(context, x))


@generic("TensorListLength")
def length(context: Context, tensors: TensorList) -> Value:
    count = size_of(tensors.items, 0)
    return count if tf.is_tensor(count) else np.array(count, np.int32)


@generic("TensorListResize")
def resize(context: Context, tensors: TensorList, count: Value) -> TensorList:
    return _shortened(_lengthened(tensors, count), count)


def _set(context: Context, tensors: TensorList, index: Value, element: Value, grows: bool) -> TensorList:
    tensors = _lengthened(tensors, index + 1) if grows else tensors
    return _written(context, tensors, tf.expand_dims(index, 0), tf.expand_dims(_stored(context, element), 0))


@generic("TensorListSetItem")
def set_item(context: Context, tensors: TensorList, index: Value, element: Value) -> TensorList:
    return _set(context, tensors, index, element, context.attribute("resize_if_index_out_of_bounds").b)


@generic("TensorListPushBack")
def push(context: Context, tensors: TensorList, element: Value) -> TensorList:
    return _set(context, tensors, size_of(tensors.items, 0), element, grows=True)


@generic("TensorListGetItem")
def get_item(context: Context, tensors: TensorList, index: Value, sizes: Value = None) -> Value:
    builder, tensors = context.builder, shaped(context.builder, tensors, _element_shape(context, sizes))
    element = tf.gather(tensors.items, index)
    if tensors.sizes is not None:
        dims = element.shape.as_list()
        element = tf.slice(element, [0] * len(dims), tf.gather(tensors.sizes, index))
        element.set_shape(_element_shape(context, sizes).with_rank(len(dims)))
    elif builder.origin(tensors.items.op)[0] is not builder.scope:
        context.list_reads[element.name] = tensors.items, index
    return _restored(context, element)


@generic("TensorListPopBack")
def pop(context: Context, tensors: TensorList, sizes: Value) -> list[Value]:
    last = size_of(tensors.items, 0) - 1
    return [_shortened(tensors, last), get_item(context, tensors, last, sizes)]


@generic("TensorListStack")
def stack(context: Context, tensors: TensorList, sizes: Value) -> Value:
    element = _element_shape(context, sizes)
    items = tf.identity(shaped(context.builder, tensors, element).items)
    return _restored(context, assume_shape(items, tf.TensorShape([None]).concatenate(element)))


@generic("TensorListGather")
def gather(context: Context, tensors: TensorList, indices: Value, sizes: Value = None) -> Value:
    elements = tf.gather(shaped(context.builder, tensors, _element_shape(context, sizes)).items, indices)
    if tensors.sizes is not None:
        largest = tf.reduce_max(tf.pad(tf.gather(tensors.sizes, indices), [[0, 1], [0, 0]]), 0)
        elements = tf.slice(elements, [0] * elements.shape.rank, tf.concat([[-1], largest], 0))
    return _restored(context, elements)


@generic("TensorListScatterIntoExistingList")
def scatter_into(context: Context, tensors: TensorList, elements: Value, indices: Value) -> Value:
    last = indices.max(initial=-1) if isinstance(indices, np.ndarray) else tf.reduce_max(indices)
    return _written(context, _lengthened(tensors, last + 1), indices, elements)


@generic("TensorListScatter", "TensorListScatterV2")
def scatter(context: Context, elements: Value, indices: Value, sizes: Value, count: Value = 0) -> Value:
    count = tf.maximum(count, 0) if tf.is_tensor(count) else max(int(count), 0)
    return scatter_into(context, _new(context, count, sizes), elements, indices)


@generic("TensorListConcat", "TensorListConcatV2")
def concat(context: Context, tensors: TensorList, sizes: Value = None, *leading: Value) -> list[Value]:
    tensors = shaped(context.builder, tensors, _element_shape(context, sizes))
    count, longest, *rest = sizes_of(tensors.items)
    rows, lengths = tf.reshape(tensors.items, [count * longest, *rest]), element_sizes(tensors)[:, 0]
    if tensors.sizes is not None:
        rows = tf.gather(rows, tf.where(tf.reshape(tf.range(longest) < lengths[:, None], [-1]))[:, 0])
    return [_restored(context, rows), tf.cast(lengths, tf.int64)]


# A TensorArray's elements travel as its flow, and its handle tells only whether it may grow.


@generic("TensorArrayV3")
def new_array(context: Context, count: Value) -> list[Value]:
    return [np.array(context.attribute("dynamic_size").b), _new(context, count)]


@generic("TensorArrayWriteV3")
def write(context: Context, grows: Value, index: Value, element: Value, flow: TensorList) -> Value:
    return _set(context, flow, index, element, bool(grows))


# These read an array as the operators on lists do, but they take its elements last.
_ARRAY_READERS: dict[str, Handler] = {"Read": get_item, "Size": length, "Gather": gather, "Concat": concat}


@generic(*(f"TensorArray{kind}V3" for kind in _ARRAY_READERS))
def read(context: Context, grows: Value, *inputs: Value) -> Value:
    *indices, flow = inputs
    return _ARRAY_READERS[context.op.removeprefix("TensorArray").removesuffix("V3")](context, flow, *indices)


@generic("TensorArrayScatterV3")
def array_scatter(context: Context, grows: Value, indices: Value, x: Value, flow: TensorList) -> Value:
    count = flow.items.shape[0]
    if flow.blank and isinstance(indices, np.ndarray) and indices.tolist() == list(range(count or 0)):
        return TensorList(_stored(context, x))
    if grows:
        return scatter_into(context, flow, x, indices)
    return _written(context, flow, indices, x)


@generic("TensorListSplit")
def split(context: Context, x: Value, sizes: Value, lengths: Value) -> TensorList:
    rows, lengths = _stored(context, x), tf.cast(lengths, tf.int32)
    places = tf.cumsum(lengths, exclusive=True)[:, None] + tf.range(tf.reduce_max(lengths))
    padded = TensorList(tf.gather(rows, tf.minimum(places, size_of(rows, 0) - 1)))
    return TensorList(padded.items, tf.concat([lengths[:, None], element_sizes(padded)[:, 1:]], 1))


@generic("TensorArraySplitV3")
def array_split(context: Context, grows: Value, x: Value, lengths: Value, flow: Value) -> TensorList:
    return split(context, x, None, lengths)
