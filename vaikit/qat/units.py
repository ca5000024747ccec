"""Takes a layer of either Keras apart into units. A unit is one Keras 2 layer that does one thing for the DPU."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vaikit.errors import ModelError
from vaikit.frontends.explanations import cause_of
from vaikit.frontends.keras.call import TRAINING_SETTING
from vaikit.frontends.keras.live import describe_layer
from vaikit.frontends.keras.network import KerasLayer
from vaikit.qat.libraries import keras, tf

CONVOLUTIONS = ("Dense", "Conv1D", "Conv2D", "DepthwiseConv1D", "DepthwiseConv2D", "Conv1DTranspose", "Conv2DTranspose")
AFFINE = "Affine"
"""An affine unit computes x * weights[0] + weights[1], by channel."""

_SEPARABLE = ("SeparableConv1D", "SeparableConv2D")
_GEOMETRY = ("kernel_size", "strides", "padding", "dilation_rate", "depth_multiplier")
_SELECTIONS = (
    "MaxPooling",
    "GlobalMaxPooling",
    "ZeroPadding",
    "Cropping",
    "Flatten",
    "Reshape",
    "Permute",
    "Identity",
    "Dropout",
    "SpatialDropout",
)
_PROBE = 1024.0

# Keras 2's hard sigmoid has another slope, and it has no hard swish.
_HARD_CURVES: dict[str, Callable[[Any], Any]] = {
    "hard_sigmoid": lambda x: tf.nn.relu6(x + 3.0) * (1 / 6),
    **dict.fromkeys(("hard_swish", "hard_silu"), lambda x: x * _HARD_CURVES["hard_sigmoid"](x)),
}
# The keras.ops whose arguments TensorFlow's functions take in the same order.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "ops.Add": tf.add,
    "ops.Subtract": tf.subtract,
    "ops.Multiply": tf.multiply,
    "ops.Divide": tf.divide,
    "ops.TrueDivide": tf.divide,
    "ops.Matmul": tf.matmul,
    "ops.Sigmoid": tf.sigmoid,
    "ops.Tanh": tf.tanh,
}


@dataclass(eq=False)
class Unit:
    name: str
    kind: str
    config: dict[str, Any]
    weights: list[np.ndarray] = field(default_factory=list)
    """A convolution has a kernel and a bias."""
    activation: str | None = None
    """The DPU applies this for free. It is a unit of its own until it is fused into a convolution."""
    make: Callable[..., Any] | None = None
    """Makes the Keras 2 layer from `config`, where `kind` does not name its class."""
    slope: float = 0.0
    """A fused leaky ReLU has this slope."""
    calls: int = 0
    position: int | None = None
    """Calibration may find this position for the output."""

    @property
    def is_relu(self) -> bool:
        return self.activation == "relu" and not self.weights

    @property
    def selects(self) -> bool:
        """Its outputs are values of its input, or zeros, so they need no rounding of their own."""
        is_repeat = self.kind.startswith("UpSampling") and self.config.get("interpolation", "nearest") == "nearest"
        return is_repeat or self.is_relu or self.kind.startswith(_SELECTIONS)

    def new_layer(self, name: str) -> Any:
        config = {**self.config, "name": name}
        if self.kind in CONVOLUTIONS:
            config["activation"] = keras.layers.LeakyReLU(self.slope) if self.slope else self.activation
        make = self.make or getattr(keras.layers, self.kind).from_config
        return make(config)


def units_of(layer: KerasLayer) -> list[Unit]:
    """Returns a chain of units that computes what the layer does. The last has the layer's name."""
    name = layer.label.replace("/", "_")
    if layer.kind == "InputLayer":
        tensor = layer.live.output
        config = {"batch_shape": tuple(tensor.shape), "dtype": getattr(tensor.dtype, "name", tensor.dtype)}
        return [Unit(name, "InputLayer", config)]
    if layer.custom:
        return [_whole(layer, name)]
    if layer.config.get("data_format") == "channels_first":
        raise ModelError("its channels come first, which Keras 2 cannot train without a GPU")
    if layer.kind in (*CONVOLUTIONS, *_SEPARABLE):
        activation = _activation(layer, layer.live.activation, name)
        return [*_convolutions(layer, f"{name}_linear" if activation else name), *activation]
    if layer.kind in ("BatchNormalization", "Normalization", "Rescaling") and (weights := _affine_weights(layer.live)):
        return [Unit(name, AFFINE, {}, weights)]
    if layer.kind == "Activation":
        return _activation(layer, layer.live.activation, name) or [Unit(name, "Identity", {})]
    return [_whole(layer, name)]


def _convolutions(layer: KerasLayer, name: str) -> list[Unit]:
    config: dict[str, Any] = {**_settings(layer.config), "activation": None, "use_bias": True}
    weights = [weight.read() for weight in layer.weights]
    first = []
    if layer.kind in _SEPARABLE:
        geometry = {key: config[key] for key in _GEOMETRY}
        depthwise = weights.pop(0)
        zeros = np.zeros(depthwise.shape[-2] * depthwise.shape[-1], np.float32)
        if geometry["padding"] == "causal":  # Keras's depthwise layer lacks that padding.
            reach = (geometry["kernel_size"][0] - 1) * geometry["dilation_rate"][0]
            first.append(Unit(f"{name}_padding", "ZeroPadding1D", {"padding": (reach, 0)}))
            geometry["padding"] = "valid"
        first.append(Unit(f"{name}_depthwise", f"Depthwise{layer.kind[9:]}", geometry, [depthwise, zeros]))
        config = {"filters": config["filters"], "kernel_size": 1}
    bias = weights[1] if layer.config["use_bias"] else np.zeros(layer.live.output.shape[-1], np.float32)
    unit = Unit(name, layer.kind.removeprefix("Separable"), config, [weights[0], bias])
    return [*first, _checked(unit)]


def _activation(layer: KerasLayer, function: Any, name: str) -> list[Unit]:
    if hasattr(function, "get_config"):
        return [_whole(describe_layer(function, layer.generation, {}), name)]
    setting = layer.config["activation"]
    setting = setting if isinstance(setting, str) else function.__name__ if "tensorflow." in function.__module__ else ""
    if setting == "linear":
        return []
    if setting in ("relu", "relu6"):
        return [Unit(name, "Activation", {"activation": setting}, activation=setting)]
    if layer.generation < 3:
        return [Unit(name, "Activation", {"activation": function})]
    if setting in _HARD_CURVES:
        return [_function_unit(name, "HardCurve", _HARD_CURVES[setting])]
    if not hasattr(keras.activations, setting) and setting not in ("silu", "leaky_relu", "log_softmax"):
        raise ModelError(f"Keras 2 lacks its activation {function.__name__}")
    return [Unit(name, "Activation", {"activation": setting})]


def _function_unit(name: str, kind: str, function: Callable[..., Any]) -> Unit:
    """Keras names a function's layers itself, so one Identity, which all calls share, carries the unit's name."""

    def make(config: dict[str, Any]) -> Callable[..., Any]:
        named = keras.layers.Identity(name=config["name"])
        return lambda *args, **kwargs: named(function(*args, **kwargs))

    return Unit(name, kind, {}, make=make)


def _affine_weights(live: Any) -> list[np.ndarray] | None:
    """Finds the scale and the offset by trying the layer, so that its settings need no reading."""
    shape = [size or 2 for size in live.input.shape]
    if not 2 <= len(shape) <= 4:
        return None
    results = (np.asarray(live(tf.fill(shape, level)), np.float32) for level in (0.0, _PROBE))
    offset, far = (result.reshape(-1, shape[-1]) for result in results)
    scale = (far - offset) / np.float32(_PROBE)
    is_by_channel = np.allclose(scale, scale[0]) and np.allclose(offset, offset[0])
    return [scale[0], offset[0]] if is_by_channel else None


def _whole(layer: KerasLayer, name: str) -> Unit:
    if layer.kind in _OPERATIONS:
        return _function_unit(name, layer.kind, _OPERATIONS[layer.kind])
    if layer.kind in ("ops.Relu", "ops.Relu6"):
        activation = layer.kind[4:].lower()
        return Unit(name, "Activation", {"activation": activation}, activation=activation)
    if layer.generation < 3 and layer.kind == "Lambda":  # It has no weights, so it can serve both models.
        return Unit(name, layer.kind, {}, make=lambda config: keras.layers.Lambda(layer.live.call, **config))
    if layer.generation < 3:
        try:
            config = layer.live.get_config()
        except NotImplementedError:
            raise ModelError("it has no get_config, so it cannot be copied") from None
        config.pop("batch_input_shape", None)
        kind = f"custom.{layer.kind}" if layer.custom else layer.kind
        unit = Unit(name, kind, config, make=type(layer.live).from_config)
    elif layer.custom or layer.kind == "Lambda":
        raise ModelError("its code is written for Keras 3")
    else:
        unit = _checked(Unit(name, layer.kind, _keras2_settings(layer.kind, layer.config)))
    unit.weights = [weight.read() for weight in layer.weights if weight.role != "seed_generator_state"]
    unit.activation = _fusable(unit)
    return unit


def _fusable(unit: Unit) -> str | None:
    config = unit.config
    if unit.kind == "ReLU" and not config["negative_slope"] and not config["threshold"]:
        top = config["max_value"]
        return "relu" if top is None else "relu6" if top == 6 else None
    # Training can absorb the step from 0.1 to the DPU's 26/256.
    return "leaky_relu" if unit.kind == "LeakyReLU" and abs(config["alpha"] - 0.1) < 0.005 else None


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Initializers and regularizers were meant for the weights before folding."""
    dropped = ("dtype", "trainable", "batch_input_shape", "input_shape", "batch_shape")
    return {key: item for key, item in config.items() if key not in dropped and not TRAINING_SETTING.fullmatch(key)}


def _keras2_settings(kind: str, config: dict[str, Any]) -> dict[str, Any]:
    settings = _settings(config)
    if kind == "LeakyReLU":
        settings["alpha"] = settings.pop("negative_slope")
    for key, item in settings.items():
        if isinstance(item, dict) and "class_name" in item and item["class_name"] != "function":
            inner = _checked(Unit("", item["class_name"], _keras2_settings(item["class_name"], item["config"])))
            settings[key] = {"class_name": inner.kind, "config": inner.config}
    return settings


def _checked(unit: Unit) -> Unit:
    """Drops the settings that Keras 2 lacks, if they are off."""
    layer_class = getattr(keras.layers, unit.kind, None)
    if layer_class is None:
        raise ModelError("Keras 2 has no such layer")
    known = {name for base in layer_class.__mro__ for name in inspect.signature(base.__init__).parameters}
    for key in unit.config.keys() - known - {"zero_output_for_mask"}:
        if (item := unit.config.pop(key)) and key not in ("seed", "fill_mode", "use_cudnn") and item != "channels_last":
            raise ModelError(f"Keras 2 lacks its setting {key}={item!r}")
    try:
        layer_class.from_config(dict(unit.config))
    except Exception as error:
        raise ModelError(f"Keras 2 refuses its settings ({cause_of(error)})") from error
    return unit
