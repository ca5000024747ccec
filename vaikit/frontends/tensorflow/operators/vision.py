"""Lowers the operators on colour spaces and boxes."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters.registry import setting
from vaikit.frontends.tensorflow import control_flow
from vaikit.frontends.tensorflow.lowering import Context, lowers
from vaikit.frontends.tensorflow.raw_graph import Tensor, size_of, sizes_of
from vaikit.frontends.tensorflow.values import Value


@lowers("RGBToHSV")
def to_hsv(context: Context, image: Value) -> Tensor:
    red, green, blue = tf.unstack(image, 3, -1)
    value = tf.reduce_max(image, -1)
    spread = value - tf.reduce_min(image, -1)
    others = tf.where(tf.equal(green, value), (blue - red) / spread + 2, (red - green) / spread + 4)
    hue = tf.where(spread > 0, tf.where(tf.equal(red, value), (green - blue) / spread, others) / 6, 0.0)
    return tf.stack([tf.where(hue < 0, hue + 1, hue), tf.where(value > 0, spread / value, 0.0), value], -1)


@lowers("HSVToRGB")
def to_rgb(context: Context, image: Value) -> Tensor:
    hue, saturation, value = tf.split(image, 3, -1)
    ramps = tf.abs(6 * hue - [3.0, 2.0, 4.0]) * [1.0, -1.0, -1.0] + [-1.0, 2.0, 2.0]
    return (1 - saturation + saturation * tf.minimum(tf.maximum(ramps, 0), 1)) * value


@lowers("AdjustHue", "AdjustSaturation")
def adjust_colour(context: Context, image: Value, change: Value) -> Tensor:
    hue, saturation, value = tf.unstack(to_hsv(context, image), 3, -1)
    if context.op == "AdjustHue":
        hue = (hue + change) % 1
    else:
        saturation = tf.minimum(tf.maximum(saturation * change, 0), 1)
    return to_rgb(context, tf.stack([hue, saturation, value], -1))


@lowers("AdjustContrastv2")
def adjust_contrast(context: Context, image: Value, factor: Value) -> Tensor:
    mean = tf.reduce_mean(image, [-3, -2], keepdims=True)
    return (image - mean) * factor + mean


@lowers("NonMaxSuppression", *(f"NonMaxSuppressionV{version}" for version in range(2, 6)))
def suppress(context: Context, boxes: Value, scores: Value, most: Value, *limits: Value) -> list[Value]:
    limits = limits or (np.array(context.attribute("iou_threshold").f, np.float32),)
    if len(limits) > 2 and (sigma := setting(limits[2], "soft_nms_sigma")) > 0:
        results = _suppress_softly(context, sigma, *context.tensors(boxes, scores, most, limits[1]))
    else:
        inputs = [boxes[None], scores[None, None], tf.cast(most, tf.int64)[None], *(each[None] for each in limits[:2])]
        chosen = tf.cast(context.builder.onnx("NonMaxSuppression", inputs, [None, 3], tf.int64)[:, 2], tf.int32)
        results = [chosen, tf.gather(scores, chosen)][: 1 + (len(limits) > 2)]
    count = size_of(results[0], 0)
    if "pad_to_max_output_size" in context.node.definition.attr and context.attribute("pad_to_max_output_size").b:
        results = [tf.pad(result, [[0, most - count]]) for result in results]
        for result in results:
            result.set_shape([int(most) if isinstance(most, np.ndarray) else None])
    return [*results, count]


def _suppress_softly(
    context: Context, sigma: float, boxes: Tensor, scores: Tensor, most: Tensor, least: Tensor
) -> list[Value]:
    """Picks the best box again and again, and lowers the other scores by a Gaussian of their overlap with it."""
    low, high = tf.minimum(boxes[:, :2], boxes[:, 2:]), tf.maximum(boxes[:, :2], boxes[:, 2:])
    areas, places = tf.reduce_prod(high - low, 1), tf.range(size_of(scores, 0))

    def ranks(current: Tensor) -> Tensor:
        # Lowering a negative score raises it, and TensorFlow finds that out only once the box's turn has come.
        lowest = tf.minimum(scores, current)
        return tf.pad(tf.where(lowest > least, lowest, -np.inf), [[0, 1]], constant_values=-np.inf)

    def goes_on(values: list[Value]) -> Tensor:
        return (tf.shape(values[1])[0] < most) & (tf.reduce_max(ranks(values[0])) > -np.inf)

    def pick(values: list[Value]) -> list[Value]:
        current, chosen, kept = values
        best = tf.argmax(ranks(current), 0, tf.int32)[None]
        sides = tf.minimum(high, tf.gather(high, best)) - tf.maximum(low, tf.gather(low, best))
        common = tf.reduce_prod(tf.maximum(sides, 0.0), 1)
        overlap = tf.where(common > 0, common / (areas + tf.gather(areas, best) - common), 0.0)
        is_out = tf.equal(places, best) | tf.equal(current, -np.inf)
        lowered = tf.where(is_out, -np.inf, current * tf.exp(-0.5 / sigma * tf.square(overlap)))
        return [lowered, tf.concat([chosen, best], 0), tf.concat([kept, tf.gather(current, best)], 0)]

    first = [scores, tf.zeros([0], tf.int32), tf.zeros([0])]
    return control_flow.loop(context.builder, first, goes_on, pick)[1:]


def _places(first: Tensor, last: Tensor, count: Value, size: Value) -> tuple[Tensor, Tensor]:
    """Finds where each box is sampled along one axis, in pixels, and whether that is inside the image."""
    limit, steps = tf.cast(size - 1, tf.float32), tf.cast(count - 1, tf.float32)
    spaced = first * limit + tf.cast(tf.range(count), tf.float32) * ((last - first) * limit / steps)
    places = tf.where(steps > 0, spaced, 0.5 * (first + last) * limit)
    return tf.minimum(tf.maximum(places, 0), limit), (places >= 0) & (places <= limit)


@lowers("CropAndResize")
def crop_boxes(context: Context, images: Value, boxes: Value, sources: Value, sizes: Value) -> Tensor:
    (_, height, width, depth), (top, left, bottom, right) = sizes_of(images), tf.split(boxes, 4, 1)
    rows, in_rows = (each[:, :, None] for each in _places(top, bottom, sizes[0], height))
    columns, in_columns = (each[:, None] for each in _places(left, right, sizes[1], width))
    pixels = tf.reshape(tf.cast(images, tf.float32), [-1, depth])

    def pixel(row: Tensor, column: Tensor) -> Tensor:
        line = sources[:, None, None] * height + tf.cast(row, tf.int32)
        return tf.gather(pixels, line * width + tf.cast(column, tf.int32))

    def between(places: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
        if context.attribute("method").s == b"nearest":
            return read(places + 0.5)
        low = read(tf.floor(places))
        return low + (read(tf.math.ceil(places)) - low) * (places - tf.floor(places))[..., None]

    crops = between(rows, lambda row: between(columns, lambda column: pixel(row, column)))
    return tf.where((in_rows & in_columns)[..., None], crops, context.attribute("extrapolation_value").f)


@lowers("CombinedNonMaxSuppression")
def suppress_by_class(context: Context, boxes: Value, scores: Value, *limits: Value) -> list[Tensor]:
    """Each class of each sample is suppressed alone, and a sample's best survivors are kept."""
    batch, anchors, classes = sizes_of(scores)
    each, total = setting(limits[0], "max_output_size_per_class"), setting(limits[1], "max_total_size")
    if context.attribute("pad_per_class").b:
        total = min(total, each * classes)
    if context.builder.batch_size is not None:
        # The proof that samples do not mix cannot follow the indices below. It needs only what depends on what.
        own = tf.reduce_sum(boxes, [1, 2, 3]) + tf.reduce_sum(scores, [1, 2])
        rows = tf.tile(own[:, None], [1, total])
        return [tf.stack([rows] * 4, 2), rows, rows, tf.cast(own, tf.int32)]
    boxes = tf.reshape(
        tf.transpose(tf.broadcast_to(boxes, [batch, anchors, classes, 4]), [0, 2, 1, 3]), [-1, anchors, 4]
    )
    scores = tf.reshape(tf.transpose(scores, [0, 2, 1]), [-1, 1, anchors])
    inputs = [boxes, scores, np.array([each]), *(limit[None] for limit in limits[2:])]
    chosen = context.builder.onnx("NonMaxSuppression", inputs, [None, 3], tf.int64)
    kept = tf.tensor_scatter_nd_update(tf.fill(sizes_of(scores), -np.inf), chosen, tf.gather_nd(scores, chosen))
    kept = tf.pad(tf.reshape(kept, [batch, classes * anchors]), [[0, 0], [0, total]], constant_values=-np.inf)
    best, places = tf.math.top_k(kept, total)
    is_found = best > -np.inf
    places = tf.where(is_found, places, 0)
    found = tf.gather(tf.reshape(boxes, [batch, classes * anchors, 4]), places, batch_dims=1)
    if context.attribute("clip_boxes").b:
        found = tf.minimum(tf.maximum(found, 0), 1)
    count = tf.reduce_sum(tf.cast(is_found, tf.int32), 1)
    labels = tf.cast(places // anchors, tf.float32)
    return [tf.where(is_found[..., None], found, 0.0), tf.where(is_found, best, 0.0), labels, count]
