"""Each family of operators against TensorFlow, with known sizes and with sizes that only the run tells."""

import numpy as np
import pytest
import tensorflow as tf

from tests.tensorflow_frontend.running import assert_traces, floats, ints, operators

raw = tf.raw_ops
FLAGS = (False, True)
IMAGE = floats(2, 9, 8, 4)
CUBE = floats(3, 5, 4)
GROUPS = np.array([0, 0, 2, 2, 3], np.int32)


def unary(x):
    unit, positive = tf.tanh(x) * 0.9, tf.abs(x) + 1.1
    return [
        [f(x) for f in (tf.abs, tf.atan, tf.asinh, tf.math.ceil, tf.cos, tf.cosh, tf.math.erf, tf.math.erfc, tf.exp)],
        [
            f(x)
            for f in (tf.floor, tf.round, tf.math.rint, tf.sigmoid, tf.sign, tf.sin, tf.sinh, tf.square, tf.negative)
        ],
        [f(x * 5) for f in (tf.nn.elu, tf.nn.selu, tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.nn.gelu, tf.nn.silu)],
        [f(x) for f in (tf.nn.softplus, tf.nn.softsign, tf.nn.softmax, tf.nn.log_softmax, tf.nn.l2_loss)],
        [f(unit) for f in (tf.acos, tf.asin, tf.atanh, tf.tan, tf.math.log1p, tf.math.expm1, tf.math.log_sigmoid)],
        [f(positive) for f in (tf.acosh, tf.math.log, tf.sqrt, tf.math.rsqrt, tf.math.reciprocal)],
        [f(x * 1e-6) for f in (tf.math.log1p, tf.math.expm1)],
        [f(tf.math.log(tf.round(x))) for f in (tf.math.is_nan, tf.math.is_inf, tf.math.is_finite)],
    ]


def binary(x):
    y, whole = x[:1] + 0.3, tf.round(x)
    return [
        [f(x, y) for f in (tf.maximum, tf.minimum, tf.atan2, tf.math.squared_difference, tf.less_equal, tf.greater)],
        [f(x, y) for f in (tf.math.floordiv, tf.math.floormod, tf.truncatemod, tf.truncatediv, tf.not_equal)],
        [tf.math.divide_no_nan(x, whole), tf.math.multiply_no_nan(1 / whole, whole), tf.math.xdivy(whole, whole)],
        [tf.math.xlogy(whole, tf.abs(whole)), tf.math.xlog1py(x, tf.abs(y)), tf.abs(x) ** y, tf.add_n([x, x, whole])],
        [tf.atan2(whole + 0, tf.round(y) + 0), tf.clip_by_value(x, -0.5, 1), tf.where(whole == 0, x, 1 / whole)],
        [raw.ClipByValue(t=x, clip_value_min=low, clip_value_max=-0.5) for low in (1.0, tf.reduce_max(y))],
        [raw.ClipByValue(t=x, clip_value_min=-1.0, clip_value_max=0.5), tf.linalg.cross(x[..., :3], x[..., 1:])],
        [tf.compat.v1.where(x[:, 0, 0] > 0, x, -x), tf.where(x > 0, x > 1, x < -1), (x > 0) ^ (y > 0)],
    ]


def integers(x):
    results = []
    for dtype in (tf.int32, tf.int64, tf.int8, tf.uint8, tf.int16):
        a = tf.cast((tf.abs(x) if dtype.is_unsigned else x) * 20, dtype)
        b = tf.cast(tf.where(x > 0.5, 3, 5 if dtype.is_unsigned else -4), dtype)
        results += [a + b, a - b, a * b, a // b, a % b, tf.truncatediv(a, b), tf.maximum(a, b), a < b, a == b]
        results += [tf.reduce_max(a, 1), tf.reduce_sum(b, 0), tf.argmax(a, 1), tf.pad(a, [[0, 1]] * 3), tf.nn.relu(a)]
        results += [tf.bitwise.bitwise_and(a, b), tf.bitwise.bitwise_or(a, b), tf.bitwise.bitwise_xor(a, b)]
        results += [tf.bitwise.invert(a), tf.bitwise.left_shift(a, 2), tf.bitwise.right_shift(a, 2)]
    return results


def reductions(x):
    reducers = (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_prod, tf.reduce_logsumexp)
    return [
        [[f(x), f(x, -1), f(x, [0, 2], keepdims=True), f(x, [])] for f in reducers],
        [tf.reduce_all(x > -1, 1), tf.reduce_any(x > 1, [1, 2]), tf.math.reduce_euclidean_norm(x, 1), tf.norm(x)],
        [tf.argmax(x, 1), tf.argmin(x, -1, tf.int32), tf.argmax(x > 0, 1), tf.math.count_nonzero(x > 0, 0)],
        [tf.math.top_k(x, 2), tf.math.top_k(tf.round(x), 3), tf.sort(x, 1), tf.argsort(x, 0), tf.nn.moments(x, [1])],
        [f(x, 1, exclusive=e, reverse=r) for f in (tf.cumsum, tf.math.cumprod) for e in FLAGS for r in FLAGS],
        [tf.math.cumulative_logsumexp(x, 1), tf.math.in_top_k([0, 1, 3, 2, 2], x[0], 2), raw.NthElement(input=x, n=1)],
        [tf.searchsorted(tf.sort(x[0]), x[1], side) for side in ("left", "right")],
        raw.Bucketize(input=x, boundaries=[-1.0, 0.0, 0.5]),
        tf.nn.sparse_softmax_cross_entropy_with_logits([0, 1, 3, 2, 2], x[0]),
        tf.nn.softmax_cross_entropy_with_logits(tf.nn.softmax(x[1]), x[0]),
    ]


def slices(x):
    one = tf.cast(x[0, 0, 0] < 99, tf.int32)
    return [
        [x[1], x[-1], x[:, ::-1], x[..., 1::2], x[None, ..., None, -2], x[1:, None, -1:0:-2], x[..., 0, :], x[:, 9:]],
        [x[:, -9:9], x[:, 9:-9:-1], x[...], x[:, :, None], x[one], x[-one], x[:, one:-one], x[..., one, None, ::-1]],
        [tf.slice(x, [1, 0, 1], [-1, 2, 2]), tf.slice(x, [one, 0, one], [-1, one, 2]), tf.reverse(x, [0, -1])],
        [tf.split(x, 2, -1), tf.split(x, [1, -1, 2], 1), tf.split(x, [one, -1], 0), tf.unstack(x, axis=2)],
        [tf.boolean_mask(x, x[:, 0, 0] > 0), tf.where(x > 1), tf.roll(x, [1, -2], [0, 2]), tf.repeat(x, 2, 0)],
        tf.repeat(x[0], [0, 2, 1, 1, 3], 0),
    ]


def shapes(x):
    size = tf.shape(x)[0]
    return [
        [tf.reshape(x, [size, -1]), tf.reshape(x[:0], [4, 0]), tf.transpose(x), tf.squeeze(x[:, :1], 1), tf.size(x)],
        [tf.stack([x, -x], -2), tf.concat([x, x[:1]], 0), tf.tile(x, [2, 1, size]), tf.shape_n([x, x[0]]), tf.rank(x)],
        [tf.broadcast_to(x[:, :1], [2, size, 3, 4]), tf.fill([size, 2], x[0, 0, 0]), tf.ones_like(x), tf.eye(size)],
        [tf.pad(x, [[0, 1], [2, 0], [3, 3]], mode) for mode in ("CONSTANT", "REFLECT", "SYMMETRIC")],
        [tf.pad(x, [[size, 0], [0, 0], [0, 1]], constant_values=2), tf.range(size, 0, -2), tf.linspace(0.0, 1.0, size)],
        [
            tf.broadcast_dynamic_shape(tf.shape(x[:, :1]), [7, 1]),
            tf.ensure_shape(x, [None, 5, 4]),
            tf.meshgrid(x[0, 0], x[1, 0]),
        ],
    ]


def look_ups(x):
    index = tf.argsort(x[:, :, 0])[:, :2]
    points = tf.constant([[0, 1], [2, 3], [0, 1]])
    return [
        [tf.gather(x, index, axis=1), tf.gather(x, index, batch_dims=1), tf.gather(x, index % 4, axis=2, batch_dims=1)],
        [tf.gather_nd(x, points), tf.gather_nd(x, index[..., None], batch_dims=1), tf.gather(x > 0, index, axis=1)],
        [tf.one_hot(index - 1, 3), tf.one_hot(index, 5, 2, -1, axis=1), tf.sequence_mask(index[:, 0])],
        [tf.scatter_nd(points, x[0, :3], [3, 5, 4]), tf.tensor_scatter_nd_update(x, points[:2], x[0, :2])],
        [f(x, points, x[1, :3]) for f in (tf.tensor_scatter_nd_add, tf.tensor_scatter_nd_sub)],
        [f(x, points, x[1, :3]) for f in (tf.tensor_scatter_nd_max, tf.tensor_scatter_nd_min)],
        [tf.reverse_sequence(x, index[:, 0], 1, 0), tf.math.invert_permutation(tf.argsort(x[0, :, 0]))],
        [tf.unique_with_counts(tf.reshape(index, [-1])), tf.unique(tf.round(x[0, :, 0]))],
        [raw.InplaceUpdate(x=x + 1, i=[1], v=x[:1]), raw.InplaceSub(x=x + 2, i=[2], v=x[:1])],
        [tf.unravel_index(index[:, 0], [2, 3]), raw.ListDiff(x=index[:, 0], y=index[0])],
        tf.sparse.sparse_dense_matmul(tf.SparseTensor([[0, 1], [2, 0]], x[0, 0, :2], [3, 5]), x[1]),
        tf.sparse.to_dense(tf.SparseTensor([[0, 1], [2, 0]], x[0, 0, :2], [3, 2]), 7),
    ]


def matrices(x):
    rows = tf.shape(x)[0]
    return [
        [tf.linalg.band_part(x, *widths) for widths in ((-1, 0), (0, -1), (1, 2), (rows - 2, 0))],
        [tf.linalg.diag(x), tf.linalg.diag(x, k=-1, padding_value=2), tf.linalg.diag(x[0], k=1, num_rows=4)],
        [tf.linalg.diag_part(x), tf.linalg.diag_part(x, k=-2), tf.linalg.set_diag(x, x[:, 0]), tf.linalg.trace(x)],
        [tf.matmul(x, x, transpose_b=True), tf.matmul(x, x, adjoint_a=True), x @ floats(4, 3), x[0] @ floats(4, 2)],
        [tf.einsum("bij,bkj->bik", x, x), tf.einsum("...j,jkl->...kl", x, floats(4, 2, 3)), tf.einsum("ijk->ki", x)],
        [tf.tensordot(x, floats(5, 4), 2), tf.linalg.det(x[:, :4]), tf.linalg.matvec(x, x[:, 0])],
    ]


def segments(x):
    rows, math = x[0], tf.math
    unsorted = (math.unsorted_segment_sum, math.unsorted_segment_max, math.unsorted_segment_mean)
    return [
        [f(rows, GROUPS) for f in (math.segment_sum, math.segment_mean, math.segment_max, math.segment_prod)],
        [f(rows, [3, -1, 0, 3, 1], 5) for f in unsorted],
        [f(rows, [4, 0, 1, 1, 2], GROUPS) for f in (tf.sparse.segment_mean, tf.sparse.segment_sqrt_n)],
        [math.bincount(tf.argmax(x, 1, tf.int32)), math.bincount(GROUPS, rows[:, 0], maxlength=3)],
        math.bincount(tf.argmax(x, 1, tf.int32), axis=-1, binary_output=True),
        tf.dynamic_partition(rows, tf.cast(rows[:, 0] > 0, tf.int32), 2),
        tf.dynamic_stitch([[4, 1], [0, 2, 3]], [rows[:2], rows[2:]]),
    ]


def convolutions(x):
    kernel, size = floats(3, 2, 4, 6), tf.shape(x)
    larger = [size[0], size[1] * 2, size[2] * 3, 6]
    volume = tf.stack([x, -x, x], 1)
    return [
        [tf.nn.conv2d(x, kernel, strides, pad) for strides in (1, [2, 3]) for pad in ("SAME", "VALID")],
        [tf.nn.conv2d(x, kernel, 1, [[0, 0], [2, 0], [1, 3], [0, 0]]), tf.nn.conv2d(x, kernel, 1, "SAME", dilations=2)],
        [tf.nn.conv2d(x, kernel[:, :, :2], 1, "SAME"), tf.nn.conv1d(x[:, 0], kernel[0], 2, "SAME")],
        [tf.nn.depthwise_conv2d(x, kernel, [1, 2, 2, 1], "SAME"), tf.nn.conv2d(x, kernel * x[0, 0, 0, 0], 1, "VALID")],
        [tf.nn.conv2d_transpose(x, floats(k, k, 6, 4), larger, [2, 3], "SAME") for k in (1, 2, 3, 5)],
        tf.nn.conv2d_transpose(x, floats(3, 3, 6, 4), [size[0], size[1] * 2 + 2, size[2] * 2 + 1, 6], 2, "VALID"),
        tf.nn.conv3d(volume, floats(2, 2, 3, 4, 2), [1, 2, 1, 2, 1], "SAME"),
        tf.nn.conv3d_transpose(volume, floats(3, 3, 3, 2, 4), [size[0], 6, size[1] * 2, size[2] * 2, 2], 2, "SAME"),
    ]


def pools(x):
    return [
        [f(x, 3, step, pad) for f in (tf.nn.max_pool, tf.nn.avg_pool) for step in (1, 2) for pad in ("SAME", "VALID")],
        [f(tf.stack([x, -x, x], 1), 2, 2, "SAME") for f in (tf.nn.max_pool3d, tf.nn.avg_pool3d)],
        [tf.nn.pool(x, [2, 2], "MAX", dilations=[2, 3]), tf.nn.max_pool1d(x[:, 0], 2, 2, "SAME")],
        [tf.nn.depth_to_space(x, 2), tf.nn.space_to_depth(x[:, :8], 2), tf.nn.lrn(x, 1, 2.0, 0.3, 0.7)],
        [tf.space_to_batch(x, [2, 3], [[1, 0], [0, 1]]), tf.batch_to_space(x, [2], [[1, 2]])],
        [tf.image.extract_patches(x, [1, 3, 2, 1], [1, 2, 3, 1], [1, 1, 2, 1], pad) for pad in ("SAME", "VALID")],
    ]


def normalization(x):
    scale, offset, mean, variance = np.abs(floats(4, 4))
    fused, first = tf.compat.v1.nn.fused_batch_norm, tf.transpose(x, [0, 3, 1, 2])
    return [
        [fused(x, scale, offset, mean, variance, is_training=False)[0], fused(x, scale, offset)],
        [fused(first, scale, offset, data_format="NCHW")[0], tf.nn.bias_add(first, offset, "NCHW")],
        [tf.nn.l2_normalize(x, -1), tf.image.per_image_standardization(x)],
    ]


def resizing(x):
    modes = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    resizers = (raw.ResizeBilinear, raw.ResizeNearestNeighbor)
    return [
        [f(images=x, size=size, **mode) for f in resizers for mode in modes for size in ([18, 16], [4, 11], [1, 4])],
        tf.image.resize(x, tf.shape(x)[1:3] * 2),
        tf.image.resize(tf.cast(tf.abs(x) * 50, tf.uint8), [5, 16], "nearest"),
    ]


def detection(x):
    corners = tf.sigmoid(x[0, :, :, :2])
    boxes, scores = tf.reshape(tf.concat([corners, corners + 0.3], -1), [-1, 4]), tf.reshape(x[1, :, :, 0], [-1])
    rgb = tf.sigmoid(x[..., :3])
    return [
        tf.image.non_max_suppression(boxes, scores, 10, 0.4, 0.0),
        raw.NonMaxSuppressionV4(
            boxes=boxes,
            scores=scores,
            max_output_size=40,
            iou_threshold=0.3,
            score_threshold=0.5,
            pad_to_max_output_size=True,
        ),
        tf.image.non_max_suppression_with_scores(boxes, scores, 10, 0.4),
        tf.image.combined_non_max_suppression(boxes[None, :, None], tf.reshape(rgb[0], [1, -1, 3]), 4, 20, 0.4, 0.6),
        tf.image.combined_non_max_suppression(
            tf.reshape(boxes, [2, -1, 3, 4]),
            tf.reshape(scores, [2, -1, 3]),
            2,
            9,
            0.5,
            pad_per_class=True,
            clip_boxes=False,
        ),
        [tf.image.crop_and_resize(x, boxes[:3], [1, 0, 1], [3, 4], method, 0.5) for method in ("bilinear", "nearest")],
        [tf.image.adjust_contrast(rgb, 1.5), tf.image.adjust_hue(rgb, 0.2), tf.image.adjust_saturation(rgb, 0.6)],
        [tf.image.rgb_to_grayscale(rgb), tf.image.rgb_to_hsv(rgb), tf.image.hsv_to_rgb(rgb)],
    ]


def cells(x):
    state, peep = floats(5, 3), floats(3)
    weights = {"w": floats(7, 12), "wci": peep, "wcf": -peep, "wco": peep * 2, "b": floats(12)}
    start = {"cs_prev": state, "h_prev": -state, **weights}
    gru = {"w_ru": floats(7, 6), "w_c": floats(7, 3), "b_ru": floats(6), "b_c": peep}
    return [
        raw.LSTMBlockCell(x=x[0], use_peephole=True, cell_clip=0.8, **start),
        raw.BlockLSTM(seq_len_max=3, x=x, **start).h,
        raw.BlockLSTMV2(seq_len_max=3, x=x, **start).cs,
        raw.GRUBlockCell(x=x[0], h_prev=state, **gru),
    ]


def ctc(x):
    results = []
    for merges, blank in ((True, None), (False, 0)):
        (decoded,), costs = tf.nn.ctc_greedy_decoder(x, [3, 2, 3, 1, 3], merges, blank)
        results += [decoded.indices, decoded.values, tf.sparse.to_dense(decoded, -1), costs]
    return results


def sparse_and_ragged(x):
    rows = tf.ragged.boolean_mask(x[..., 0], x[..., 1] > 0)
    return [
        [rows.to_tensor(-1), rows.to_tensor(shape=[4, 2]), tf.ragged.range(rows.row_lengths()).to_tensor()],
        tf.RaggedTensor.from_value_rowids(x[0], GROUPS, 5).to_tensor(),
        tf.sparse.to_dense(tf.sparse.transpose(tf.sparse.from_dense(tf.nn.relu(x)))),
        tf.TensorArray(tf.float32, 2, infer_shape=False).split(x[0], [2, 3]).read(0),
    ]


def positions_of_maxima(x):
    return [tf.nn.max_pool_with_argmax(x, 2, 2, "SAME", include_batch_in_index=flag) for flag in FLAGS]


def unknown_rank(x):
    either = tf.cond(x[0, 0, 0] > 0, lambda: x, lambda: x[0])
    return tf.reduce_sum(either), tf.reduce_max(either), tf.rank(either), either[..., 1:], tf.nn.relu(either)


def simulated_quantization(x):
    quantization = tf.quantization
    return [
        quantization.quantize_and_dequantize_v2(x, -1.3, 2, range_given=True),
        quantization.quantize_and_dequantize_v2(x, [0.0] * 4, [0.0] * 4, num_bits=5, narrow_range=True, axis=3),
        quantization.fake_quant_with_min_max_args(x, -1.3, 2),
        quantization.fake_quant_with_min_max_args(x, -2, 127 / 64),
        quantization.fake_quant_with_min_max_vars(x, 0.2, 1.5, num_bits=4, narrow_range=True),
        quantization.fake_quant_with_min_max_vars_per_channel(x, [-1, -2, 0, -0.5], [1, 1, 2, 3]),
    ]


ON_CUBE = [unary, binary, integers, reductions, slices, shapes, look_ups, matrices, segments, cells, ctc]
ON_CUBE += [sparse_and_ragged, unknown_rank]
ON_IMAGE = [convolutions, pools, normalization, resizing, detection, positions_of_maxima, simulated_quantization]


@pytest.mark.parametrize("family", ON_CUBE + ON_IMAGE)
def test_known_sizes(family):
    assert_traces(family, CUBE if family in ON_CUBE else IMAGE)


@pytest.mark.parametrize("family", [reductions, slices, shapes, look_ups, matrices, segments, cells])
def test_unknown_length(family):
    assert_traces(family, CUBE, unknown=[0])


@pytest.mark.slow
@pytest.mark.parametrize("family", [convolutions, pools, resizing, detection])
def test_unknown_image_size(family):
    assert_traces(family, IMAGE, unknown=[0, 1, 2])


@pytest.mark.parametrize("method", ["bicubic", "area", "lanczos3", "gaussian"])
def test_other_resizing(method):
    def resize(x):
        return [tf.image.resize(x, [4, 13], method, antialias=smooths) for smooths in FLAGS]

    assert_traces(resize, IMAGE)


@pytest.mark.parametrize("unknown", [[], [1]])
def test_dilated_convolutions_come_back_as_convolutions(unknown):
    def dilated(x):
        return [
            tf.nn.convolution(x, floats(3, 3, 4, 2), padding="SAME", dilations=[2, 3]),
            tf.nn.convolution(x[:, :, 0], floats(2, 4, 2), padding="VALID", dilations=4),
            tf.nn.depthwise_conv2d(x, floats(3, 3, 4, 1), [1] * 4, "SAME", dilations=[2, 2]),
        ]

    graph = assert_traces(dilated, IMAGE, unknown=unknown).graph
    dilations = [tuple(node.attributes["dilations"].value) for node in graph if node.op_type == "Conv"]
    assert sorted(dilations) == [(1, 4), (2, 2), (2, 3)]


def test_a_power_of_two_grid_keeps_its_position():
    model = assert_traces(lambda x: tf.quantization.fake_quant_with_min_max_args(x, -2, 127 / 64), CUBE)
    assert [(node.op_type, node.attributes["position"].value) for node in model.graph] == [("FixPoint", 6)]


def test_other_float_widths_are_computed_in_float32():
    model = assert_traces(lambda x: tf.cast(tf.sin(tf.cast(x, tf.float64) * np.pi), tf.float32), CUBE)
    assert operators(model.graph) == ["Mul", "Sin"]


def test_an_embedding_table_is_a_constant():
    table = tf.Variable(floats(10, 4))
    assert operators(assert_traces(lambda x: tf.nn.embedding_lookup(table, x), ints(0, 10, 2, 3)).graph)[-1] == "Gather"
