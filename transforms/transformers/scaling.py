"""The CPU scales what goes into a projection and what comes out, so that both fill int8's range despite outliers.

    centre and scale channels -> rotate -> scale tokens -> DPU -> undo the tokens' scales -> scale channels

A normalized input has tokens of like size, so it skips the token's scale, and its channels' scales cost nothing: they
go into the norm. Any other input has channel scales only where its weights are very uneven, since scales taken from
the data would hide from a token's scale how large its results will be.
Each step's inverse is folded into the weights, so the float result does not change.
"""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from vaikit.constraints.fallbacks import is_reserved
from vaikit.ir.builder import rank
from vaikit.ir.matching import attributes_of, computed_operands, is_op, operand
from vaikit.ir.metadata import layers_of
from vaikit.ir.nodes import constant_of, known_shape
from vaikit.transforms.transformers.editing import LARGEST, Editor, Seen, given_position, giving, taking
from vaikit.transforms.transformers.matching import LEAST_WIDTH, Projection, channel_affine, is_normalized
from vaikit.transforms.transformers.rotations import RUN_TIME_BLOCK, hadamard, rotate, rotated

_HEADROOM = 1.25
# An input's peak is the largest of all its channels', which other data seldom passes.
_INPUT_HEADROOM = 1.05
_NORMAL_PEAK = 4
# A channel that calibration found quiet may be one that detects something rare, and clipping it can cost 20 dB. So
# its range is at least this many times the spread that inputs of any direction would give it.
_LEAST_SPREADS = 6
_LEAST_SPREADS_BY_TOKEN = 5.5
# An input channel with weights this much larger or smaller than the median is worth a pass of the CPU to scale.
_UNEVEN = 8
# A final layer's mean column is worth a pass of the CPU if it holds this share of the weights' energy.
_COMMON_SHARE = 0.1
_TINY = np.float32(1e-20)


class ScaledLayers:
    """These projections read one value, so they share its scaling. `survey` and then `measure` see the data."""

    def __init__(self, projections: Sequence[Projection], *, is_rotated: bool) -> None:
        """`is_rotated` says that the input comes rotated."""
        self.projections = projections
        first = projections[0]
        self._is_convolution, channels = first.is_convolution, first.weights.shape[-2]
        self._by_token = not self._is_convolution and not is_normalized(first.source)
        self._rotation = None if is_rotated or channels % RUN_TIME_BLOCK else hadamard(RUN_TIME_BLOCK)
        self._rows, self._sums = 0, np.zeros((2, channels))
        self._mean, self._scale = np.zeros(channels, np.float32), np.ones(channels, np.float32)
        if self._by_token:
            self._scale = _evening_scales(projections)
        elif not self._is_convolution:
            for each in projections:
                _take_out_common_column(each)
        self._input_peak, self._powers = 0.0, list[float]()
        self._peaks = [np.zeros(each.weights.shape[-1], np.float32) for each in projections]

    @property
    def watched(self) -> list[ir.Value]:
        return [self.projections[0].source, *(each.node.outputs[0] for each in self.projections)]

    def _as_rows(self, array: np.ndarray) -> np.ndarray:
        if self._is_convolution:  # In a loop, the iterations lie on an axis before the value's own.
            array = np.moveaxis(array, 1 - rank(self.watched[0]), -1)
        return array.reshape(-1, array.shape[-1])

    def survey(self, seen: Seen) -> None:
        """Finds each input channel's mean and scale, from a few samples."""
        rows = self._as_rows(seen[self.watched[0]])
        # A picture's few channels are alike, and the CPU is slow to scale so short a last axis.
        if self._by_token or not len(rows) or rows.shape[1] < RUN_TIME_BLOCK:
            return
        self._rows += len(rows)
        self._sums += rows.sum(0, np.float64), np.square(rows, dtype=np.float64).sum(0)
        mean, power = self._sums / self._rows
        if not self._is_convolution:  # A convolution pads with zeros, which would not be centred.
            self._mean, power = mean.astype(np.float32), power - mean**2
        weights = sum(
            np.square(np.moveaxis(each.weights, -2, 0)).reshape(len(mean), -1).mean(1) for each in self.projections
        )
        # The product of the two roundings' noise is least where inputs and weights have the same profile.
        self._scale = ((_floored(np.asarray(weights)) / _floored(power)) ** 0.25).astype(np.float32)

    def measure(self, seen: Seen) -> None:
        """Finds the ranges, from all samples."""
        centred = self._as_rows(seen[self.watched[0]]) - self._mean
        if not len(centred):
            return
        rows = centred * self._scale
        rows = np.abs(rows if self._rotation is None else rotated(rows, self._rotation))
        tokens = np.maximum(rows.max(1, keepdims=True), _TINY) if self._by_token else np.float32(1)
        rows /= tokens
        self._input_peak = max(self._input_peak, float(rows.max()))
        self._powers.append(float(np.vdot(rows, rows)) / rows.size)
        for each, peaks in zip(self.projections, self._peaks, strict=True):
            sums = self._as_rows(seen[each.node.outputs[0]]) - self._centre(each)
            if each.common is not None:
                sums -= centred @ each.common
            sums /= tokens
            np.maximum(peaks, np.abs(sums, out=sums).max(0), out=peaks)

    def _centre(self, projection: Projection) -> np.ndarray:
        """Returns the layer's result for the mean input."""
        if self._is_convolution:
            return projection.own_bias
        common = 0 if projection.common is None else self._mean @ projection.common
        return projection.own_bias + self._mean @ projection.weights + common

    def _for_scaled_input(self, weights: np.ndarray) -> np.ndarray:
        """Returns weights that undo the input's channel scales and its rotation."""
        weights = weights / self._scale[:, None]
        return weights if self._rotation is None else rotated(weights, self._rotation, -2)

    def rewrite(self, editor: Editor) -> None:
        step = (self._input_peak or 1) * (1 if self._by_token else _INPUT_HEADROOM) / LARGEST
        editor.before(self.projections[0].node)
        x, tokens = self._scaled_input(editor, step)
        for each, peaks in zip(self.projections, self._peaks, strict=True):
            weights = self._for_scaled_input(each.weights)
            each.absorb()
            editor.before(each.node, each.nodes)
            offset, position = self._centre(each) * each.gain + each.offset, given_position(each.nodes[-1])
            if position is not None and tokens is None and each.common is None and not self._is_convolution:
                # The DPU is to read this result again, so it writes it in that scale at once.
                y = self._product(editor, each, x, weights * (step * each.gain))
                editor.replace(each.result, editor.hand_on(editor.released("Add", y, offset), position))
                continue
            steps = self._ranges(each, weights, peaks) / LARGEST
            y, gain = self._product(editor, each, x, weights * (step / steps)), steps * each.gain
            # The tokens' scales come first, since the conversion from int8 can apply those.
            y = taking(editor.op("Mul", y, gain if tokens is None else tokens))
            y = y if tokens is None else editor.op("Mul", y, gain)
            y = editor.shifted(y, offset)
            if each.common is not None:
                common = editor.op("MatMul", x, self._for_scaled_input(each.common) * np.float32(step))
                y = editor.op("Add", y, editor.op("Mul", common, _scalar_if_uniform(each.gain)))
            if position is not None:
                giving(y, position)
            editor.replace(each.result, editor.move_axis(y, -1, 1) if self._is_convolution else y)

    def _ranges(self, projection: Projection, weights: np.ndarray, peaks: np.ndarray) -> np.ndarray:
        level = math.sqrt(np.mean(self._powers or [_NORMAL_PEAK**-2])) or 1
        spreads = np.maximum(np.linalg.norm(weights.reshape(-1, len(peaks)), axis=0) * level, _TINY)
        if self._is_convolution:  # A smooth picture or spectrum keeps far from the directions of most filters.
            spreads *= min(_HEADROOM * float(np.median(peaks / spreads)) / _NORMAL_PEAK, 1) or 1
        least = _LEAST_SPREADS_BY_TOKEN if self._by_token else _LEAST_SPREADS
        if projection.is_final:
            # A class or a word that calibration never met will score as high as those that it did.
            least = max(least, _HEADROOM * float((peaks / spreads).max()))
        # The further a peak lies beyond a normal distribution's, the further other data may go past it.
        reach = np.maximum(peaks * _HEADROOM, 2 * peaks - _NORMAL_PEAK * spreads)
        return np.maximum(reach, least * spreads + self._distance_below_zero(projection)).astype(np.float32)

    def _distance_below_zero(self, projection: Projection) -> np.ndarray | float:
        """Returns how far each channel must rise from its mean before the ReLU after it lets anything through.

        Most means lie far below zero. A channel that was never positive in calibration would be clipped before it
        could be, unless its range covers this distance too.
        """
        if not projection.is_rectified or self._by_token or self._is_convolution:
            return 0
        depth = np.maximum(-(self._centre(projection) * projection.gain + projection.offset), 0)
        return np.divide(depth, np.abs(projection.gain), out=np.zeros_like(depth), where=projection.gain != 0)

    def _scaled_input(self, editor: Editor, step: float) -> tuple[ir.Value, ir.Value | None]:
        """Returns what the DPU reads, and each token's scale if there is one."""
        x = self.projections[0].source
        if self._is_convolution:
            x = editor.move_axis(x, 1, -1)
        if not self._by_token:
            gain = self._scale / np.float32(step)
            x = _affine(editor, x, gain, -self._mean * gain, len(self.projections))
        elif (self._scale != 1).any():
            x = editor.op("Mul", x, self._scale)
        if self._rotation is not None:
            x = rotate(editor, x, self._rotation)
        if not self._by_token:
            return giving(x), None
        # Two reductions only read the tensor, while Abs would also write it.
        high, low = (editor.op(extreme, x, axes=[-1]) for extreme in ("ReduceMax", "ReduceMin"))
        tokens = editor.op("Max", high, editor.op("Neg", low), _TINY)
        return giving(editor.op("Mul", x, editor.op("Div", np.float32(1 / step), tokens))), tokens

    def _product(self, editor: Editor, projection: Projection, x: ir.Value, weights: np.ndarray) -> ir.Value:
        if not self._is_convolution:
            return editor.released("MatMul", x, weights, standing_for=projection.node)
        window = attributes_of(projection.node)
        kernels = weights.transpose(-1, -2, *range(weights.ndim - 2))
        sums = editor.released("Conv", editor.move_axis(x, -1, 1), kernels, standing_for=projection.node, **window)
        return editor.move_axis(sums, 1, -1)


def _take_out_common_column(projection: Projection) -> None:
    """Moves the mean column of a last layer's weights into `common`, for the CPU to compute, if it is large.

    A vocabulary's scores rise and fall together by far more than they differ. That part would waste int8's range.
    """
    weights = projection.weights
    if not projection.is_final or weights.shape[1] < LEAST_WIDTH:
        return
    common = weights.mean(1, keepdims=True)
    if np.vdot(common, common) * weights.shape[1] > _COMMON_SHARE * np.square(weights).sum():
        projection.weights, projection.common = weights - common, common


def _scalar_if_uniform(gain: np.ndarray) -> np.ndarray:
    return gain[0] if (gain == gain[0]).all() else gain


def _evening_scales(projections: Sequence[Projection]) -> np.ndarray:
    """Returns scales that make every input channel count alike in the results, or ones if they nearly do."""
    norms = np.sqrt(sum(np.square(each.weights * each.gain).sum(1) for each in projections))
    scales = np.clip(norms / (np.median(norms) or 1), 1 / _UNEVEN**3, _UNEVEN**3).astype(np.float32)
    return scales if max(scales.max(), 1 / scales.min()) > _UNEVEN else np.ones_like(scales)


def _floored(powers: np.ndarray) -> np.ndarray:
    """A channel that is dead in the weights or in the data must not get a scale without bound."""
    return np.maximum(powers, 1e-4 * np.median(powers) + 1e-8 * powers.max() + _TINY)


def _affine(editor: Editor, x: ir.Value, gain: np.ndarray, offset: np.ndarray, readers: int) -> ir.Value:
    """Scales and shifts the channels of x. The norm before it takes that over, if no others than `readers` read it."""
    shape, channels = known_shape(x), len(gain)
    while (node := x.producer()) is not None and len(x.uses()) <= readers and not x.is_graph_output():
        if is_op(node, "Reshape") and node.inputs[0] is not None and (node.inputs[0].shape or [0])[-1] == channels:
            x, readers = operand(node), 1
        elif step := channel_affine(node, channels):
            editor.layers += layers_of(node)
            x, readers, gain, offset = computed_operands(node)[0], 1, step[0] * gain, step[1] * gain + offset
        elif own := norm_affine(node, channels):
            editor.layers += layers_of(node)
            epsilon = node.attributes.get_float("epsilon")
            x = editor.op("LayerNormalization", operand(node), own[0] * gain, own[1] * gain + offset, epsilon=epsilon)
            return editor.shaped(x, shape)
        else:
            break
    x = editor.op("Mul", x, _scalar_if_uniform(gain))
    return editor.shaped(editor.shifted(x, offset), shape)


def norm_affine(node: ir.Node, channels: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns the gain and the offset of a LayerNormalization over the last axis."""
    if not is_op(node, "LayerNormalization") or is_reserved(node) or len(computed_operands(node)) != 1:
        return None
    if len(node.outputs) > 1 or node.attributes.get_int("axis", -1) not in (-1, rank(node.outputs[0]) - 1):
        return None
    gain, offset, *_ = (*(constant_of(value) for value in node.inputs[1:]), None)
    offset = np.zeros(channels, np.float32) if offset is None else offset
    return (gain, offset) if gain is not None and gain.shape == offset.shape == (channels,) else None
