"""The part of a partitioned model that is to be quantized."""

import base64
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.ir import ops
from vaikit.ir.metadata import is_on_dpu, is_read_off_dpu, position_of, real_constant, set_position
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import all_values, constant_of, dpu_op, known_shape, read_from_outside
from vaikit.ir.shift_limits import FARTHEST

_MOST_EQUALIZED_WEIGHTS = 1 << 23
_SCALES = "vaikit.channel_scales"


@dataclass(frozen=True, eq=False)
class DpuLayer:
    """A layer is a node that is placed on the DPU."""

    node: ir.Node
    op: ops.DpuOp
    inputs: tuple[ir.Value, ...]
    output: ir.Value

    @property
    def is_convolution(self) -> bool:
        return isinstance(self.op, ops.Convolution)

    @property
    def constants(self) -> list[ir.Value]:
        return [value for value in self.inputs if value.const_value is not None]

    @cached_property
    def has_exact_weights(self) -> bool:
        """The weights are int8 values already, which any change would spoil."""
        return position_of(self.inputs[1]) is not None or is_on_grid(real_constant(self.inputs[1]))

    @property
    def keeps_scales(self) -> bool:
        """Equalization leaves a convolution alone if its weights are exact, or too many to hold three times over."""
        return math.prod(known_shape(self.inputs[1])) > _MOST_EQUALIZED_WEIGHTS or self.has_exact_weights

    def _tap_energy(self) -> tuple[np.ndarray, float]:
        """Returns the squared weights summed over the kernel, in a unit in which float32 holds them, and that unit."""
        weights = real_constant(self.inputs[1])
        unit = float(max(weights.max(), -weights.min())) or 1
        squares = weights / np.float32(unit)
        squares *= squares
        return squares[:, 0, 0] if squares.shape[1:3] == (1, 1) else squares.sum((1, 2)), unit**2

    def forward(self, per_input: np.ndarray) -> np.ndarray:
        """Returns the variance that independent noise in the input channels gives each output channel."""
        energy, unit = self._tap_energy()
        return unit * (energy[0] * per_input if self.op.is_depthwise else np.einsum("oi,i->o", energy, per_input))

    def backward(self, per_output: np.ndarray) -> np.ndarray:
        """Applies the transpose of `forward`."""
        energy, unit = self._tap_energy()
        return unit * (energy[0] * per_output if self.op.is_depthwise else np.einsum("oi,o->i", energy, per_output))


class DpuNetwork:
    """These are the DPU's layers in one graph, which may be a loop's body, and the tensors between them."""

    def __init__(self, graph: ir.Graph) -> None:
        self.layers = [
            DpuLayer(node, op, tuple(value for value in node.inputs if value is not None), node.outputs[0])
            for node in graph
            if is_on_dpu(node) and (op := dpu_op(node))
        ]
        self.maker = {layer.output: layer for layer in self.layers}
        self.entries = list(read_from_outside([layer.node for layer in self.layers]))
        """The DPU is given these values by the CPU or the user."""
        self.values = [*self.entries, *self.maker]
        self.exits = set(filter(is_read_off_dpu, self.maker))
        """The DPU makes these values for the CPU or the user."""

    @property
    def macs(self) -> int:
        return sum(layer.op.macs(list(map(known_shape, layer.inputs))) for layer in self.layers)


class Snapshot:
    """A snapshot keeps all that quantizing changes in a network, so that an attempt can be undone."""

    def __init__(self, network: DpuNetwork) -> None:
        values = [*network.values, *(constant for layer in network.layers for constant in layer.constants)]
        self._saved = [(value, value.const_value, dict(value.metadata_props)) for value in values]

    def restore(self) -> None:
        for value, constant, metadata in self._saved:
            if constant is not None:
                value.const_value, value.dtype = constant, constant.dtype
            value.metadata_props.clear()
            value.metadata_props.update(metadata)


def channels_of(value: ir.Value) -> int:
    return known_shape(value)[-1]


def finest_position(peak: float) -> int:
    """Returns the finest position at which a magnitude fits int8."""
    return int(np.clip(np.floor(np.log2(127.5 / float(peak))), -FARTHEST, FARTHEST)) if peak > 0 else FARTHEST


def finest_position_of(array: np.ndarray) -> int:
    return finest_position(max(array.max(), -array.min() * (127 / 128)))


def is_on_grid(array: np.ndarray) -> bool:
    factor = np.float32(2.0 ** finest_position_of(array))
    flat = array.reshape(-1)
    return all(np.array_equal(part * factor, np.rint(part * factor)) for part in (flat[:64], flat))


def give_constants_one_reader(model: ir.Model, graph: ir.Graph) -> None:
    """Each reader of a shared constant needs its own scale and position."""
    names = UniqueNames(value.name or "" for value in all_values(model.graph))
    for node in filter(is_on_dpu, graph):
        for index, value in enumerate(node.inputs):
            array = constant_of(value)
            if value is None or array is None:
                continue
            if not np.isfinite(array).all():
                raise ModelError(
                    f"The weights of {node.name!r} hold NaN or infinite values. Export a sound checkpoint."
                )
            if len(value.uses()) > 1 or value.is_graph_output() or not value.is_initializer():
                name = names.claim(value.name or "constant")
                copy = ir.val(name, value.dtype, value.shape, const_value=ir.Tensor(array, name=name))
                copy.metadata_props.update(value.metadata_props)
                graph.register_initializer(copy)
                node.replace_input_with(index, copy)


def store_integers(constant: ir.Value, integers: np.ndarray, position: int) -> None:
    constant.const_value = ir.Tensor(np.ascontiguousarray(integers, np.int8), name=constant.name)
    constant.dtype = ir.DataType.INT8
    set_position(constant, position)


def scales_of(value: ir.Value) -> np.ndarray:
    """Returns the factors by which equalization has multiplied each channel of a value in the quantized model."""
    stored = value.metadata_props.get(_SCALES)
    return np.ones(channels_of(value), np.float32) if stored is None else np.frombuffer(base64.b64decode(stored), "<f4")


def set_scales(value: ir.Value, scales: np.ndarray) -> None:
    if (scales != 1).any():
        value.metadata_props[_SCALES] = base64.b64encode(scales.astype("<f4").tobytes()).decode()


def scaled_constants(layer: DpuLayer) -> tuple[np.ndarray, np.ndarray]:
    """Returns a convolution's float weights and bias, for its equalized input and output."""
    image, weights, bias = layer.inputs
    outward = scales_of(layer.output)
    scaled = real_constant(weights) * (1 / scales_of(image))
    scaled *= outward if layer.op.is_depthwise else outward[:, None, None, None]
    return scaled, real_constant(bias) * outward
