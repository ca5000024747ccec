"""Keras's own layers in their usual and unusual settings. vaikit reads all of these without TensorFlow."""

import itertools

from tests.keras_frontend.building import VOCABULARY, Case, Tokens

FLAT, STEPS, IMAGE, VOLUME = (6,), (7, 4), (9, 8, 4), (5, 6, 4, 2)
WORDS = Tokens(6)
PADDINGS = ("valid", "same")
K2, K3 = (2,), (3,)

COMMON_ACTIVATIONS = (
    "linear relu relu6 leaky_relu elu selu gelu swish silu mish sigmoid hard_sigmoid tanh softplus softsign "
    "exponential softmax log_softmax"
)
KERAS3_ACTIVATIONS = (
    "celu glu hard_shrink hard_silu hard_swish hard_tanh log_sigmoid soft_shrink sparse_plus sparse_sigmoid "
    "squareplus tanh_shrink"
)


def embed(layers, tokens):
    return layers.Embedding(VOCABULARY, 4, mask_zero=True)(tokens)


def summarize(layers, x):
    """Its result depends on the mask that reaches it."""
    return layers.SimpleRNN(3, unroll=True)(x)


def with_states(layer, x, *state):
    return layer(x, initial_state=list(state))


def twice(layer, first, second):
    return [layer(first), layer(second)]


CONVOLUTIONS = {
    "conv2d": Case(
        IMAGE,
        lambda L, x: [
            L.Conv2D(3, kernel, strides, padding)(x)
            for kernel, strides, padding in itertools.product((1, 2, (3, 4)), (1, (2, 3)), PADDINGS)
        ],
    ),
    "conv2d_options": Case(
        IMAGE,
        lambda L, x: [
            L.Conv2D(3, (2, 3), dilation_rate=(3, 2), padding="same")(x),
            L.Conv2D(6, 3, groups=2, use_bias=False, activation="relu")(x),
            L.Conv2D(3, 3, kernel_regularizer="l2", activity_regularizer="l1", bias_constraint="non_neg")(x),
        ],
    ),
    "conv1d": Case(
        STEPS,
        lambda L, x: [
            L.Conv1D(3, 3, padding="causal", dilation_rate=2)(x),
            L.Conv1D(3, 3, 2, padding="causal")(x),
            L.Conv1D(3, 4, 3, padding="same")(x),
        ],
    ),
    "conv3d": Case(VOLUME, lambda L, x: [L.Conv3D(3, (2, 3, 1), (1, 2, 2), padding)(x) for padding in PADDINGS]),
    "depthwise": Case(
        IMAGE,
        lambda L, x: [
            L.DepthwiseConv2D(3, 2, "same", depth_multiplier=2, activation="relu")(x),
            L.DepthwiseConv2D((3, 2), dilation_rate=2, use_bias=False)(x),
        ],
    ),
    "separable": Case(
        IMAGE,
        lambda L, x: [
            L.SeparableConv2D(5, 3, 2, "same", depth_multiplier=3, activation="relu")(x),
            L.SeparableConv2D(5, 3, dilation_rate=2, padding="same", use_bias=False)(x),
        ],
    ),
    "separable1d": Case(
        STEPS, lambda L, x: [L.SeparableConv1D(5, 3, 2, "same", depth_multiplier=2)(x), L.DepthwiseConv1D(3, 2)(x)]
    ),
    "separable_causal": Case(STEPS, lambda L, x: L.SeparableConv1D(5, 3, padding="causal", dilation_rate=2)(x), K2),
    "transposed": Case(
        (3, 4, 2),
        lambda L, x: [
            L.Conv2DTranspose(3, kernel, strides, padding)(x)
            for kernel, strides, padding in itertools.product((1, (3, 2), (4, 5)), (1, (2, 3)), PADDINGS)
        ],
    ),
    "transposed_output_padding": Case(
        (3, 4, 2),
        lambda L, x: [
            L.Conv2DTranspose(3, 3, 2, padding, output_padding=extra)(x)
            for padding, extra in itertools.product(PADDINGS, (1, (0, 1)))
        ],
    ),
    "transposed_dilated": Case(
        (5, 4, 2),
        lambda L, x: [L.Conv2DTranspose(3, 3, padding=padding, dilation_rate=2)(x) for padding in PADDINGS],
        K2,
    ),
    "transposed_1d_3d": Case(
        [STEPS, VOLUME], lambda L, x, y: [L.Conv1DTranspose(3, 4, 2, "same")(x), L.Conv3DTranspose(3, 2, 2)(y)]
    ),
    "pools": Case(
        IMAGE,
        lambda L, x: [
            pool(size, strides, padding)(x)
            for pool in (L.MaxPooling2D, L.AveragePooling2D)
            for size, strides in ((2, None), (3, 1), ((3, 2), (2, 3)), (1, 2))
            for padding in PADDINGS
        ],
    ),
    "pool_larger_than_image": Case((2, 3, 4), lambda L, x: [L.MaxPooling2D(5, 1, "same")(x)]),
    "pools_1d_3d": Case(
        [STEPS, VOLUME],
        lambda L, x, y: [
            L.MaxPooling1D(3, 2, "same")(x),
            L.AveragePooling1D(4, padding="same")(x),
            L.MaxPooling3D()(y),
            L.AveragePooling3D(2, 1, "same")(y),
        ],
    ),
    "global_pools": Case(
        [STEPS, IMAGE, VOLUME],
        lambda L, *inputs: [
            getattr(L, f"Global{kind}Pooling{index + 1}D")(keepdims=keep)(x)
            for index, x in enumerate(inputs)
            for kind, keep in (("Max", False), ("Average", False), ("Average", True))
        ],
    ),
    "channels_first": Case(
        (4, 9, 8),
        lambda L, x: [
            layer(*arguments, data_format="channels_first")(x)
            for layer, *arguments in (
                (L.Conv2D, 3, 3),
                (L.DepthwiseConv2D, 3),
                (L.SeparableConv2D, 3, 3),
                (L.MaxPooling2D,),
                (L.AveragePooling2D, 2),
                (L.GlobalMaxPooling2D,),
                (L.UpSampling2D,),
                (L.ZeroPadding2D, ((1, 2), (0, 3))),
                (L.Cropping2D, ((1, 2), (0, 3))),
                (L.Flatten,),
            )
        ],
        K3,
    ),
}

CORE = {
    "dense": Case(
        [FLAT, STEPS, IMAGE],
        lambda L, x, y, z: [L.Dense(3, "relu")(x), L.Dense(3, use_bias=False)(y), L.Dense(1, "sigmoid")(z)],
    ),
    "einsum_dense": Case(
        STEPS,
        lambda L, x: [
            L.EinsumDense("abc,cd->abd", (None, 5), bias_axes="d", activation="relu")(x),
            L.EinsumDense("abc,cde->abde", (7, 2, 3), bias_axes="de")(x),
            L.EinsumDense("...x,xy->...y", 5, bias_axes="y")(x),
            L.EinsumDense("abc,bcd->abd", (7, 5), bias_axes="bd")(x),
            L.EinsumDense("abc,bd->adc", (5, 4), bias_axes="d")(x),
        ],
    ),
    "activations": Case(FLAT, lambda L, x: [L.Activation(name)(x) for name in COMMON_ACTIVATIONS.split()]),
    "keras3_activations": Case(FLAT, lambda L, x: [L.Activation(name)(x) for name in KERAS3_ACTIVATIONS.split()], K3),
    "activation_layers": Case(
        IMAGE,
        lambda L, x: [
            L.ReLU()(x),
            L.ReLU(6)(x),
            L.ReLU(2, 0.1)(x),
            L.ReLU(3, 0.2, 1)(x),
            L.ReLU(threshold=0.5)(x),
            L.LeakyReLU()(x),
            L.ELU(0.5)(x),
            L.PReLU()(x),
            L.PReLU(shared_axes=[1, 2])(x),
            L.Softmax(1)(x),
            L.Softmax([1, 2])(x),
        ],
    ),
    "layer_as_activation": Case(FLAT, lambda L, x: [L.Dense(3, L.LeakyReLU(0.1))(x), L.Activation(L.ReLU(2))(x)]),
    "weighted_activation": Case(FLAT, lambda L, x: L.Dense(3, L.PReLU())(x), K2),
    "spectral_normalization": Case(IMAGE, lambda L, x: L.SpectralNormalization(L.Conv2D(3, 3))(x), K3),
    "thresholded": Case(FLAT, lambda L, x: L.ThresholdedReLU(0.7)(x), K2),
    "training_only": Case(
        IMAGE,
        lambda L, x: [
            layer(x)
            for layer in (
                L.Dropout(0.5, noise_shape=(None, 1, 1, 4), seed=1),
                L.SpatialDropout2D(0.5),
                L.GaussianNoise(1.0),
                L.GaussianDropout(0.5),
                L.AlphaDropout(0.5),
                L.ActivityRegularization(0.1, 0.1),
                L.Identity(),
            )
        ],
    ),
    "augmentation": Case(
        IMAGE,
        lambda L, x: [
            layer(x)
            for layer in (
                L.RandomFlip(),
                L.RandomRotation(0.2),
                L.RandomZoom(0.2),
                L.RandomContrast(0.2),
                L.RandomBrightness(0.2),
                L.RandomTranslation(0.1, 0.1),
            )
        ],
        formats=("keras", "live"),
    ),
    "merges": Case(
        [STEPS, STEPS, STEPS],
        lambda L, x, y, z: [
            *(merge()([x, y, z]) for merge in (L.Add, L.Multiply, L.Average, L.Maximum, L.Minimum, L.Concatenate)),
            L.Subtract()([x, y]),
            L.Concatenate(1)([x, x]),
        ],
    ),
    "broadcast_merges": Case(
        [IMAGE, (4,), (1, 1, 4), (9, 8, 1)], lambda L, x, *others: [L.Multiply()([x, other]) for other in others]
    ),
    "dot": Case(
        [STEPS, STEPS, (4,)],
        lambda L, x, y, z: [
            L.Dot(1)([x, y]),
            L.Dot(-1, normalize=True)([x, y]),
            L.Dot((1, 2))([z, x]),
            L.Dot((2, 1))([x, z]),
            L.Dot(1)([z, z]),
        ],
    ),
    "batch_normalization": Case(
        [FLAT, IMAGE],
        lambda L, x, y: [
            L.BatchNormalization()(x),
            L.BatchNormalization(scale=False, epsilon=0.1)(y),
            L.BatchNormalization(1, center=False)(y),
            L.BatchNormalization(2, trainable=False)(y),
        ],
    ),
    "renormalization": Case(IMAGE, lambda L, x: L.BatchNormalization(renorm=True)(x), K2),
    "other_normalizations": Case(
        IMAGE,
        lambda L, x: [
            L.LayerNormalization()(x),
            L.LayerNormalization([1, 2, 3], center=False)(x),
            L.LayerNormalization(1)(x),
            L.LayerNormalization([1, 3], scale=False)(x),
            L.GroupNormalization(2)(x),
            L.GroupNormalization(-1, center=False)(x),
            L.UnitNormalization()(x),
            L.UnitNormalization([1, 2])(x),
        ],
    ),
    "rms_normalization": Case(STEPS, lambda L, x: L.RMSNormalization()(x), K3),
    "preprocessing": Case(
        IMAGE,
        lambda L, x: [
            L.Rescaling(1 / 127.5, -1)(x),
            L.Rescaling([1, 2, 3, 4])(x),
            L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1])(x),
            L.Normalization(None, mean=2.0, variance=3.0)(x),
            L.Normalization((1, -1), mean=[1, 2, 3, 4], variance=[4, 3, 2, 1])(x),
            L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1], invert=True)(x),
            L.CenterCrop(4, 5)(x),
        ],
    ),
    "reshapes": Case(
        [FLAT, IMAGE],
        lambda L, x, y: [
            L.Flatten()(x),
            L.Flatten()(y),
            L.Reshape((-1, 6))(y),
            L.Permute((3, 1, 2))(y),
            L.RepeatVector(3)(x),
        ],
    ),
    "margins": Case(
        [STEPS, IMAGE, VOLUME],
        lambda L, x, y, z: [
            L.ZeroPadding1D((1, 2))(x),
            L.ZeroPadding2D(((0, 1), (2, 3)))(y),
            L.ZeroPadding2D((1, 2))(y),
            L.ZeroPadding3D((1, 0, 2))(z),
            L.Cropping1D((2, 0))(x),
            L.Cropping2D(((0, 1), (2, 3)))(y),
            L.Cropping3D(1)(z),
        ],
    ),
    "upsampling": Case(
        [STEPS, IMAGE, VOLUME],
        lambda L, x, y, z: [
            L.UpSampling1D(3)(x),
            *(L.UpSampling2D((2, 3), interpolation=method)(y) for method in ("nearest", "bilinear")),
            L.UpSampling3D((1, 2, 3))(z),
        ],
    ),
    "resizing": Case(
        IMAGE,
        lambda L, x: [
            L.Resizing(*size, method)(x) for size in ((4, 4), (13, 20), (6, 1)) for method in ("nearest", "bilinear")
        ],
    ),
    "shared": Case([FLAT, FLAT], lambda L, x, y: twice(L.Dense(6), x, y)),
}

SEQUENCES = {
    "recurrent": Case(
        STEPS,
        lambda L, x: [
            L.LSTM(3)(x),
            L.LSTM(3, return_sequences=True, return_state=True, go_backwards=True, use_bias=False)(x),
            L.LSTM(3, activation="relu", recurrent_activation="hard_sigmoid", dropout=0.2, unroll=True)(x),
            L.GRU(3, return_sequences=True, recurrent_dropout=0.2)(x),
            L.GRU(3, reset_after=False, return_state=True)(x),
            L.SimpleRNN(3, activation=None, return_sequences=True)(x),
            L.RNN(L.GRUCell(3), return_sequences=True)(x),
        ],
    ),
    "initial_state_and_mask": Case(
        [WORDS, (3,), (3,)],
        lambda L, x, h, c: [
            with_states(L.LSTM(3, return_sequences=True), embed(L, x), h, c),
            with_states(L.Bidirectional(L.GRU(3)), embed(L, x), h, c),
        ],
    ),
    "initial_state": Case(
        [STEPS, (3,), (3,)],
        lambda L, x, h, c: [
            with_states(L.LSTM(3, return_state=True), x, h, c),
            with_states(L.GRU(3), x, h),
            with_states(L.Bidirectional(L.GRU(3, return_state=True)), x, h, c),
        ],
    ),
    "bidirectional": Case(
        STEPS,
        lambda L, x: [
            *(L.Bidirectional(L.GRU(3, return_sequences=True), mode)(x) for mode in ("sum", "mul", "ave", None)),
            L.Bidirectional(L.LSTM(3, return_state=True))(x),
            L.Bidirectional(L.LSTM(3), backward_layer=L.GRU(2, go_backwards=True))(x),
        ],
    ),
    "masked_recurrent": Case(
        WORDS,
        lambda L, x: [
            layer(embed(L, x))
            for layer in (
                L.LSTM(3, return_sequences=True, return_state=True),
                L.GRU(3, go_backwards=True, return_sequences=True),
                L.SimpleRNN(3),
                L.Bidirectional(L.LSTM(3, return_sequences=True)),
                L.Bidirectional(L.GRU(3)),
                L.Bidirectional(L.SimpleRNN(3, return_sequences=True, unroll=True)),
                L.GlobalAveragePooling1D(),
            )
        ],
    ),
    "masks_pass_or_stop": Case(
        WORDS,
        lambda L, x: [
            summarize(L, layer(embed(L, x)))
            for layer in (
                L.Dense(3),
                L.Conv1D(3, 1),
                L.LayerNormalization(),
                L.BatchNormalization(),
                L.Dropout(0.1),
                L.Activation("tanh"),
                L.TimeDistributed(L.Dense(3)),
                L.Reshape((6, 4)),
                L.SimpleRNN(3, return_sequences=True, unroll=True),
                L.Bidirectional(L.SimpleRNN(3, return_sequences=True, unroll=True)),
                L.EinsumDense("abc,cd->abd", (6, 3)),
                L.Permute((1, 2)),
                L.Rescaling(2.0),
            )
        ],
    ),
    "masks_merge": Case(
        [WORDS, WORDS, (6, 4)],
        lambda L, x, y, z: [
            summarize(L, merge()([embed(L, x), other]))
            for merge in (L.Add, L.Concatenate)
            for other in (embed(L, y), z)
        ],
    ),
    "masking": Case(STEPS, lambda L, x: summarize(L, L.Masking()(L.ReLU(threshold=1.5)(x)))),
    "time_distributed": Case(
        (3, *IMAGE),
        lambda L, x: [
            L.TimeDistributed(layer)(x)
            for layer in (L.Conv2D(3, 3), L.BatchNormalization(), L.Flatten(), L.MaxPooling2D(), L.Dense(2))
        ],
    ),
    "multi_head_attention": Case(
        [STEPS, (5, 6), (5, 3)],
        lambda L, x, y, z: [
            L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
            L.MultiHeadAttention(2, 3, 4, use_bias=False, dropout=0.1)(x, y, z),
            L.MultiHeadAttention(2, 3, output_shape=(2, 5))(query=x, value=y, return_attention_scores=True),
        ],
    ),
    "image_attention": Case((3, 2, 4), lambda L, x: L.MultiHeadAttention(2, 3)(x, x)),
    "masked_attention": Case(
        [WORDS, WORDS],
        lambda L, x, y: [
            summarize(L, L.MultiHeadAttention(2, 3)(embed(L, x), embed(L, y))),
            L.MultiHeadAttention(2, 3, dropout=0.1)(embed(L, x), embed(L, y)),
            L.Attention()([embed(L, x), embed(L, y)]),
        ],
    ),
    "simple_attention": Case(
        [STEPS, (5, 3), (5, 4)],
        lambda L, x, y, z: [
            L.Attention()([x, z]),
            L.Attention(use_scale=True)([x, y, z], return_attention_scores=True),
            L.Attention(use_scale=True, score_mode="concat")([x, x], use_causal_mask=True),
            L.AdditiveAttention()([x, z]),
        ],
    ),
}

LAYERS = {**CONVOLUTIONS, **CORE, **SEQUENCES}
