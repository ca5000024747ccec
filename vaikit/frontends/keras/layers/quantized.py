"""Converts the layers that a quantizer wrapped: Vitis AI's, tensorflow-model-optimization's, and vaikit.qat's.

Each quantizer keeps its range as weights named after what it quantizes: `kernel_pos`, `post_activation_min`.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.keras.call import LayerCall, handles, mask_of, with_mask
from vaikit.frontends.keras.layers.activations import apply_activation
from vaikit.frontends.keras.layers.wrappers import call_wrapped, replaced, split_weights
from vaikit.frontends.keras.network import leaves

_BOOKKEEPING = r".*_(min|max|pos|log_th|learned)|optimizer_step"
_HALF_EVEN, _HALF_UP = 0, 1
_UNCHANGED = ("NoOpActivation", "NoQuantizeActivation")


class _Quantizers:
    def __init__(self, call: LayerCall) -> None:
        self.call = call
        self.weights, own = split_weights(call, _BOOKKEEPING)
        self.ranges = {weight.role: weight.read() for weight in own}
        self.settings = (call.option("quantize_config", None) or call.option("quantizer"))["config"]
        if self.settings.get("format", 1) != 1:
            raise ModelError("a newer vaikit.qat wrote it. Upgrade vaikit")
        widths = set(_settings_named(self.settings, "bit_width"))
        has_positions = any(role.endswith(("_pos", "_log_th")) for role in self.ranges)
        if "mode" in call.layer.config and len(self.ranges) > 1 and (widths - {8} or not has_positions):
            self.ranges = {}
            call.converter.note(
                "Vitis AI quantized some layers with scales or widths that the DPU lacks. vaikit takes their float "
                "weights, and quantizes them itself.",
                warning=True,
            )

    def position(self, name: str) -> int | None:
        if f"{name}_log_th" in self.ranges:
            return 7 - math.ceil(self.ranges[f"{name}_log_th"].item())
        if f"{name}_pos" not in self.ranges:
            return None
        position = round(self.ranges[f"{name}_pos"].item())
        if abs(position) > 127:
            raise ValueError(f"it has the position {position}")
        return position

    def weight(self, role: str, array: np.ndarray) -> np.ndarray:
        position = self.position(role)
        if position is not None:
            settings = self._vitis_settings(role)
            scaled = array * 2.0**position
            roundings = {_HALF_EVEN: np.rint(scaled), _HALF_UP: np.floor(scaled + 0.5)}
            half_away = np.trunc(scaled + np.copysign(0.5, scaled))
            rounded = roundings.get(settings.get("round_mode", _HALF_EVEN), half_away)
            return np.clip(rounded, -127 if settings.get("narrow_range") else -128, 127) * 2.0**-position
        if f"{role}_min" not in self.ranges:
            return array
        scale, zero, lowest = self._affine(role, narrow=True)
        return (np.clip(np.floor(array / scale + 0.5) + zero, lowest, 255) - zero) * scale

    def activation(self, name: str, x: ir.Value) -> ir.Value:
        graph, position = self.call.graph, self.position(name)
        if position is not None:
            return with_mask(graph, graph.fix_point(graph.cast(x, ir.DataType.FLOAT), position), mask_of(x))
        if f"{name}_min" not in self.ranges:
            return x
        scale, zero, _ = self._affine(name, narrow=False)
        grid = [graph.constant(scale, "scale"), graph.constant(zero.astype(np.uint8), "zero_point")]
        return with_mask(graph, graph.op("DequantizeLinear", graph.op("QuantizeLinear", x, *grid), *grid), mask_of(x))

    def _vitis_settings(self, role: str) -> dict[str, Any]:
        for names, kind in (("quantizable_weights", "weight"), ("quantizable_biases", "bias")):
            if role in self.settings.get(names, ()):
                return self.settings[f"{kind}_quantizers"][self.settings[names].index(role)].get("quantizer_params", {})
        return {}

    def _affine(self, name: str, narrow: bool) -> tuple[np.ndarray, np.ndarray, int]:
        """Returns TensorFlow's 8-bit fake quantization: the scale, the integer that means zero, and the lowest
        integer.
        """
        if set(_settings_named(self.settings, "num_bits")) - {8} or _settings_named(self.settings, "num_bits_weight"):
            raise ValueError("it was trained for another width than 8 bits")
        low, high = (self.ranges[f"{name}_{end}"].astype(np.float32) for end in ("min", "max"))
        lowest = int(narrow)
        scale = np.maximum((high - low) / np.float32(255 - lowest), np.finfo(np.float32).tiny)
        return scale, np.clip(np.floor(lowest - low / scale + np.float32(0.5)), lowest, 255), lowest


def _settings_named(settings: Any, name: str) -> list[Any]:
    if isinstance(settings, list):
        return [found for part in settings for found in _settings_named(part, name)]
    if not isinstance(settings, dict):
        return []
    return [settings[name]] if name in settings else _settings_named(list(settings.values()), name)


@handles("QuantizeLayer", "VitisQuantize", "Vitis>VitisQuantize", "Vitis>QuantizeLayer", mask="own")
def quantize(call: LayerCall) -> ir.Value:
    if call.option("quantizer", None) is None:
        call.ignore_all()
        return call.raw_input
    quantizers = _Quantizers(call)
    names = [role.rpartition("_")[0].removesuffix("_log") for role in quantizers.ranges if role != "optimizer_step"]
    return quantizers.activation(names[0], call.input) if names else call.input


@handles("QuantizeWrapper", "QuantizeWrapperV2", "Vitis>QuantizeWrapper", mask="own")
def quantize_wrapper(call: LayerCall) -> Any:
    quantizers = _Quantizers(call)
    with np.errstate(all="ignore"):  # The wrapped layer reports a NaN.
        weights = [replaced(weight, quantizers.weight(weight.role, weight.read())) for weight in quantizers.weights]
    setting = call.layer.inner.config.get("activation") if call.layer.inner else None

    def quantized_activation(inner: LayerCall, x: ir.Value) -> ir.Value:
        function = setting["config"]["activation"]  # type: ignore[index]
        x = quantizers.activation("pre_activation", x)
        name = function["class_name"] if isinstance(function, dict) else function
        if name.rpartition(">")[2] not in _UNCHANGED:
            x = apply_activation(inner, x, function)
        return quantizers.activation("post_activation", x)

    is_aware = isinstance(setting, dict) and setting["class_name"].endswith("QuantizeAwareActivation")
    results = leaves(call_wrapped(call, weights, **({"activation": quantized_activation} if is_aware else {})))
    outputs = [quantizers.activation(f"output_{index}", y) for index, y in enumerate(results)]
    return quantizers.activation("output", outputs[0]) if len(outputs) == 1 else outputs


@handles("CustomOpWrapper", "Vitis>CustomOpWrapper", mask="own")
def custom_operator(call: LayerCall) -> Any:
    call.ignore_all()
    return call_wrapped(call, call.layer.weights)
