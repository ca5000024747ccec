"""Models that other tools cut into pieces, from the saved file to the simulator."""

import keras
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from keras import layers

import vaikit
from tests.lower.building import B2304, Net
from tests.lower.deploying import check_float, check_one_subgraph, operators, simulate, sqnr_db
from vaikit.ir.sessions import plain_session

pytestmark = pytest.mark.filterwarnings("ignore:Only . calibration samples")


def deploy(path, shape, predict, arch="ZCU104", edges=(), flipped_channels=0):
    samples = np.random.default_rng(0).standard_normal((4, *shape), np.float32)
    deployment = vaikit.compile(path, arch, output=path.parent / "out", calib=samples)
    inputs = samples[:1]
    expected = predict(inputs)
    check_one_subgraph(deployment, edges)
    check_float(deployment, inputs, expected)
    found = simulate(deployment, inputs)
    errors = np.square(expected - found).reshape(-1, expected.shape[-1]).sum(0)
    judged = np.argsort(errors)[: len(errors) - flipped_channels]
    assert sqnr_db(expected[..., judged], found[..., judged]) > 20
    return deployment


def deploy_keras(model, folder, **arguments):
    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.name in ("alpha", "bias", "beta", "moving_mean"):
            weight.assign(random.uniform(-0.3, 0.3, weight.shape))
    model.save(folder / "model.keras")
    return deploy(folder / "model.keras", model.input_shape[1:], lambda x: np.asarray(model(x)), **arguments)


def deploy_onnx(net, output, folder, edges):
    ir.save(net.model(output), folder / "model.onnx")
    session = plain_session(onnx.load(folder / "model.onnx"))
    shape = net.graph.inputs[0].shape[1:]
    return deploy(folder / "model.onnx", shape, lambda x: session.run(None, {"x0": x})[0], edges=edges)


def chain(shape, *steps):
    return keras.Sequential([keras.Input(shape), *steps])


def vgg_block():
    steps = [layers.Conv2D(8, 3, padding="same", activation="relu", name=f"conv{index}") for index in (1, 2)]
    return keras.Sequential([*steps, layers.MaxPooling2D()])


def flat_dense(units=10):
    return layers.Flatten(), layers.Dense(units)


MODELS = {
    "leaky slope": lambda: chain((10, 10, 3), layers.Conv2D(8, 3), layers.LeakyReLU(0.3), *flat_dense()),
    "prelu": lambda: chain((10, 10, 3), layers.Conv2D(8, 3), layers.PReLU(), *flat_dense()),
    "leaky depthwise": lambda: chain(
        (10, 10, 16), layers.DepthwiseConv2D(3), layers.BatchNormalization(), layers.LeakyReLU(0.1), layers.Conv2D(8, 1)
    ),
    "leaky dense": lambda: chain((64,), layers.Dense(32), layers.LeakyReLU(0.1), layers.Dense(10)),
    "causal": lambda: chain(
        (128, 8),
        *(layers.Conv1D(16, 3, padding="causal", dilation_rate=rate, activation="relu") for rate in (1, 2, 4)),
        layers.GlobalAveragePooling1D(),
        layers.Dense(10),
    ),
    "signal": lambda: chain((1024, 2), layers.Conv1D(16, 7), layers.MaxPooling1D(), *flat_dense()),
    "same average": lambda: chain((9, 9, 8), layers.Conv2D(8, 1), layers.AveragePooling2D(3, 1, "same")),
    "large global average": lambda: chain((300, 300, 8), layers.GlobalAveragePooling2D(), layers.Dense(10)),
    "nested vgg": lambda: chain((16, 16, 8), vgg_block(), vgg_block(), *flat_dense()),
}


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


@pytest.mark.parametrize("name", MODELS)
def test_keras_model(name, tmp_path):
    deploy_keras(MODELS[name](), tmp_path)


# With huge logits the gate is a step, and any rounding may flip the one or two of 96 whose logit is nearest to zero.
@pytest.mark.parametrize(("logits", "flipped_channels"), [(1e-4, 0), (1e3, 2)])
def test_squeeze_and_excite_whatever_the_gates_range(logits, flipped_channels, tmp_path):
    image = keras.Input((14, 14, 96))
    x = layers.Conv2D(96, 1, activation="relu")(image)
    squeezed = layers.Dense(24, activation="relu")(layers.GlobalAveragePooling2D()(x))
    excited = layers.Dense(96, use_bias=False, kernel_initializer=keras.initializers.RandomNormal(stddev=logits))
    gate = layers.Reshape((1, 1, 96))(layers.Activation("hard_sigmoid")(excited(squeezed)))
    deployment = deploy_keras(
        keras.Model(image, layers.Multiply()([x, gate])), tmp_path, flipped_channels=flipped_channels
    )
    assert "ChannelMul" in operators(deployment, "DPU")[0]


def test_dense_that_overfills_the_weight_bank_reports_its_rounding(tmp_path):
    deployment = deploy_keras(chain((7, 7, 512), *flat_dense()), tmp_path, arch=B2304.fingerprint)
    assert [record["rule"] for record in deployment.report["rewrites"] if record["adds_rounding"]] == ["split_channels"]


def test_channels_first_flatten_goes_into_the_weights(tmp_path):
    net = Net()
    pooled = net.MaxPool(net.conv(net.input(1, 1, 28, 28), 8, 3), kernel_shape=[2, 2], strides=[2, 2])
    deployment = deploy_onnx(net, net.Gemm(net.Flatten(pooled), net.weights(10, 8 * 13 * 13), transB=1), tmp_path, ())
    assert [op for op in operators(deployment, "DPU")[0] if op != "Reshape"] == ["Conv", "MaxPool", "Conv"]


def test_channels_first_bilinear_has_transposes_at_the_edges_only(tmp_path):
    net = Net()
    large = net.Resize(net.conv(net.input(1, 3, 12, 12), 8, 3), None, np.array([1.0, 1, 2, 2]), mode="linear")
    deployment = deploy_onnx(net, net.conv(large, 4, 3), tmp_path, ["Transpose"])
    assert operators(deployment, "CPU") == [["Transpose"], ["Transpose"]]
