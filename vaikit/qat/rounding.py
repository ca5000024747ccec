"""These quantizers of tensorflow-model-optimization round as the DPU does. Their names and weights are a stored format.

Each quantizer keeps the position in use as the weight `NAME_pos`, which is what `vaikit.compile` reads.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator
from typing import Any

from vaikit.qat.libraries import QuantizeConfig, Quantizer, QuantizeWrapperV2, keras, tf

FORMAT = 1

_register = keras.utils.register_keras_serializable("vaikit")
_calibrating = contextvars.ContextVar("calibrating", default=False)

# A position has to move by whole steps at a learning rate that suits weights, so it is stored this much smaller.
_POSITION_GAIN = 16.0
_CANDIDATES = 6
_WIDEST = 24
# A bias finer than this below its output changes nothing, and could be finer than the DPU's sums.
_BIAS_BITS_BELOW_OUTPUT = 4
# More than the error of a float32 mean, and less than the step between two of the DPU's.
_TIE_MARGIN = 5e-5


@contextlib.contextmanager
def calibrating() -> Iterator[None]:
    """Inside, each quantizer that is called eagerly takes the position that suits what it is given."""
    token = _calibrating.set(True)
    try:
        yield
    finally:
        _calibrating.reset(token)


def _finest_position(x: Any) -> Any:
    peak = tf.reduce_max(tf.abs(x))
    return tf.clip_by_value(tf.floor(tf.math.log(127.5 / (peak + 1e-30)) / math.log(2)), -_WIDEST, _WIDEST)


def _rounded(x: Any, position: Any, half_up: bool, margin: float = 0.0) -> Any:
    """Gradients pass straight through the roundings of `x` and of `position`, but not through saturation."""
    whole = tf.stop_gradient(tf.round(position))
    scale = tf.pow(2.0, whole + (position - tf.stop_gradient(position)))
    units = x * scale
    integers = tf.floor(units + (0.5 + margin)) if half_up else tf.round(units)
    return tf.clip_by_value(tf.stop_gradient(integers) + (units - tf.stop_gradient(units)), -128, 127) / scale


def _scalar(layer: Any, name: str, trainable: bool) -> Any:
    return layer.add_weight(name, initializer="zeros", trainable=trainable)


@_register
class LearnedPosition(Quantizer):
    """Rounds to int8 at a power-of-two scale that is trained with the weights."""

    def __init__(
        self, half_up: bool = True, lowest: int = -_WIDEST, gain: float | None = None, start: int | None = None
    ) -> None:
        self.half_up, self.lowest, self.start = half_up, lowest, start
        self.gain = gain
        """After an average pool, this is the DPU's stand-in for 1/N, over 1/N."""

    def get_config(self) -> dict[str, Any]:
        return {"half_up": self.half_up, "lowest": self.lowest, "gain": self.gain, "start": self.start}

    def build(self, tensor_shape: Any, name: str, layer: Any) -> dict[str, Any]:
        return {"learned": _scalar(layer, f"{name}_learned", True), "position": _scalar(layer, f"{name}_pos", False)}

    def __call__(self, inputs: Any, training: bool, weights: dict[str, Any], **kwargs: Any) -> Any:
        x, margin = (inputs, 0.0) if self.gain is None else (inputs * self.gain, _TIE_MARGIN)
        if _calibrating.get():
            weights["position"].assign(self._least_error(x) if self.start is None else float(self.start))
            weights["learned"].assign(weights["position"] / _POSITION_GAIN)
        if not training:
            return _rounded(x, weights["position"], self.half_up, margin)
        # The gradient is not multiplied by the gain, which would make plain SGD take steps of its square.
        learned = weights["learned"] * 1.0
        position = learned + tf.stop_gradient(learned * (_POSITION_GAIN - 1))
        position = tf.clip_by_value(position, self.lowest - 0.49, _WIDEST)
        weights["position"].assign(tf.round(position))
        return _rounded(x, position, self.half_up, margin)

    def _least_error(self, x: Any) -> Any:
        first = _finest_position(x) if tf.reduce_any(x != 0) else tf.constant(4.0)
        candidates = tf.clip_by_value(first + tf.range(float(_CANDIDATES)), self.lowest, _WIDEST)
        errors = [tf.reduce_sum(tf.square(_rounded(x, position, self.half_up) - x)) for position in candidates]
        return candidates[tf.argmin(errors)]


class _BiasPosition(Quantizer):
    """Returns the finest position that clips nothing and that the layer's output can use."""

    def get_config(self) -> dict[str, Any]:
        return {}

    def build(self, tensor_shape: Any, name: str, layer: Any) -> dict[str, Any]:
        self._wrapper = layer
        return {"position": _scalar(layer, f"{name}_pos", False)}

    def __call__(self, inputs: Any, training: bool, weights: dict[str, Any], **kwargs: Any) -> Any:
        if training or _calibrating.get():
            output = self._wrapper._output_quantizer_vars["position"]
            weights["position"].assign(tf.minimum(_finest_position(inputs), output + _BIAS_BITS_BELOW_OUTPUT))
        return _rounded(inputs, weights["position"], half_up=False)


@_register
class DpuRounding(QuantizeConfig):
    """Rounds a layer's output and, given the name of its kernel, its kernel and its bias."""

    def __init__(self, kernel: str | None = None, output: dict[str, Any] | None = None, format: int = FORMAT) -> None:
        self.kernel, self.output = kernel, output or {}

    def get_config(self) -> dict[str, Any]:
        return {"kernel": self.kernel, "output": self.output, "format": FORMAT}

    def get_weights_and_quantizers(self, layer: Any) -> list[tuple[Any, Any]]:
        if self.kernel is None:
            return []
        return [(getattr(layer, self.kernel), LearnedPosition(half_up=False)), (layer.bias, _BiasPosition())]

    def set_quantize_weights(self, layer: Any, quantize_weights: list[Any]) -> None:
        if self.kernel is not None:
            setattr(layer, self.kernel, quantize_weights[0])
            layer.bias = quantize_weights[1]

    def get_activations_and_quantizers(self, layer: Any) -> list[tuple[Any, Any]]:
        return []

    def set_quantize_activations(self, layer: Any, quantize_activations: list[Any]) -> None:
        return  # The activation stays inside the layer, so the output's rounding follows it.

    def get_output_quantizers(self, layer: Any) -> list[Any]:
        return [LearnedPosition(**self.output)]


def wrapped(layer: Any, name: str, kernel: str | None = None, **output: Any) -> Any:
    return QuantizeWrapperV2(layer, DpuRounding(kernel, output), name=name)


def rounding_layer(name: str) -> Any:
    return wrapped(keras.layers.Identity(name=f"{name}_float"), name)
