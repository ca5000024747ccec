"""Full-size Keras networks with seeded random weights, built once and cached under build/zoo/.

`python -m tests.zoo [NAME...]` fills the cache.
"""

import os
import sys
from pathlib import Path

import numpy as np

CACHE = Path(__file__).resolve().parents[1] / "build" / "zoo"
NAMES = (
    "ResNet50",
    "MobileNetV2",
    "MobileNet",
    "MobileNetV3Small",
    "UNet",
    "EfficientNetB0",
    "InceptionV3",
    "DenseNet121",
    "Xception",
    "VGG16",
)
_SIDES = {"InceptionV3": 299, "Xception": 299, "UNet": 128}
_TAKE_RAW_PIXELS = ("MobileNetV3Small", "EfficientNetB0")


def application(name: str) -> Path:
    """The network's .h5 file."""
    path = CACHE / f"{name}.h5"
    if not path.exists():
        _generate(name)
    return path


def expected(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Two images, and Keras's outputs for them."""
    with np.load(application(name).with_suffix(".npz")) as stored:
        return stored["inputs"], stored["outputs"]


def images(name: str, count: int, seed: int = 0) -> np.ndarray:
    """Images with detail at several scales, in the range that the network takes."""
    side = _SIDES.get(name, 224)
    random = np.random.default_rng(seed)
    pixels = np.zeros((count, side, side, 3), np.float32)
    for patch in (1, 4, 16, 64):
        cells = -(-side // patch)
        noise = random.standard_normal((count, cells, cells, 3), np.float32)
        pixels += noise.repeat(patch, 1).repeat(patch, 2)[:, :side, :side]
    pixels = np.tanh(pixels / 3)
    return (pixels + 1) * 127.5 if name in _TAKE_RAW_PIXELS else pixels


def _generate(name: str) -> None:
    import keras

    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    shape = images(name, 1).shape[1:]
    model = _unet() if name == "UNet" else getattr(keras.applications, name)(weights=None, input_shape=shape)
    _randomize(model)
    _measure_batch_statistics(model, images(name, 4, seed=1000))
    inputs = images(name, 2, seed=1001)
    CACHE.mkdir(parents=True, exist_ok=True)
    np.savez(CACHE / f"{name}.npz", inputs=inputs, outputs=np.asarray(model(inputs, training=False)))
    unfinished = CACHE / f".{name}.{os.getpid()}.h5"
    model.save(unfinished)
    unfinished.replace(CACHE / f"{name}.h5")


def _randomize(model) -> None:
    """He initialisation, with residual branches damped as training leaves them."""
    random = np.random.default_rng(0)
    adds = [layer for layer in model.layers if type(layer).__name__ == "Add"]
    summed = {id(tensor) for layer in adds for tensor in layer.input}
    for layer in model.layers:
        for weight in layer.weights:
            shape = tuple(weight.shape)
            if weight.name.endswith("kernel"):
                depthwise = "Depthwise" in type(layer).__name__ or weight.name == "depthwise_kernel"
                fan_in = np.prod(shape[:2] if depthwise else shape[:-1])
                weight.assign(random.standard_normal(shape, np.float32) * np.float32(np.sqrt(2 / fan_in)))
            elif weight.name == "gamma":
                weight.assign(random.uniform(0.7, 1.3, shape) * (0.4 if id(layer.output) in summed else 1))
            elif weight.name == "beta":
                weight.assign(random.normal(0.2, 0.2, shape))
            elif weight.name == "bias":
                weight.assign(random.normal(0, 0.05, shape))


def _measure_batch_statistics(model, batch: np.ndarray) -> None:
    """With no momentum, one training pass leaves each BatchNormalization with that batch's mean and variance."""
    norms = [layer for layer in model.layers if type(layer).__name__ == "BatchNormalization"]
    for layer in model.layers:
        if type(layer).__name__ == "Dropout":
            layer.rate = 0.0
    for norm in norms:
        norm.momentum = 0.0
    if norms:
        model(batch, training=True)
    for norm in norms:
        norm.momentum = 0.99


def _unet():
    from keras import Input, Model, layers

    def block(x, filters):
        for _ in range(2):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(filters, 3, padding="same")(x)))
        return x

    x = image = Input((_SIDES["UNet"], _SIDES["UNet"], 3), name="image")
    skips = []
    for filters in (16, 32, 64, 128):
        skips.append(block(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 256)
    for level, skip in enumerate(reversed(skips)):
        filters = skip.shape[-1]
        enlarge = layers.UpSampling2D() if level % 2 else layers.Conv2DTranspose(filters, 2, strides=2)
        x = block(layers.Concatenate()([enlarge(x), skip]), filters)
    return Model(image, layers.Conv2D(4, 1, activation="softmax", name="classes")(x), name="unet")


if __name__ == "__main__":
    for wanted in sys.argv[1:] or NAMES:
        print(application(wanted), flush=True)
