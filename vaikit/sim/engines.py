"""Executes each instruction. All arithmetic is exact: floats are used only where they hold every bit."""

from typing import Any

import numpy as np

from vaikit.arch import Target
from vaikit.isa import Activation, AluMode
from vaikit.sim.geometry import MAX_MASKED_CHANNEL
from vaikit.sim.memory import Banks, strided

Step = Any
"""An instruction's fields as attributes, with the (banks, lines) of its rows as `input_rows` and `output_rows`."""

_LEAKY_SLOPE = 26 / 256
_RELU6_LIMIT = 96
_SIXTH = 2731  # 2**14 / 6
_EXACT_FLOAT32_TERMS = 1024  # this many products of two int8 sum to at most 2**24


class Engines:
    """This holds the state of one run, with a method for each kind of instruction."""

    def __init__(self, target: Target, banks: Banks, ddr: dict[int, np.ndarray]) -> None:
        self.target = target
        self.banks = banks
        self.ddr = ddr
        self._weight_banks = range(target.conv_weight_bank, target.alu_weight_bank)
        self._patches_key: object = None
        self._patches: np.ndarray = np.empty(0, np.float32)

    def load(self, step: Step) -> None:
        values = strided(self.ddr[step.reg_id], step.ddr_addr, step.length, step.jump_read, step.channel)
        sets_masks = step.pad_start or step.pad_end or step.pad_idx > 1
        if sets_masks and step.jump_read <= step.channel <= MAX_MASKED_CHANNEL:
            values = values * self._load_mask(step)
        self.banks.write_row(step.bank_id, step.bank_addr, step.jump_write, values)

    def save(self, step: Step) -> None:
        lines = -(-step.channel // self.banks.lanes)
        values = self.banks.read_row(step.bank_id, step.bank_addr, step.length, step.jump_read, lines)
        destination = strided(self.ddr[step.reg_id], step.ddr_addr, step.length, step.jump_write, step.channel)
        destination[:] = values[:, : step.channel]

    def conv(self, step: Step) -> None:
        patches = self._conv_patches(step)
        weights = self.banks.read_rows(self._weight_banks, step.bank_addr_weights, 1, 1, step.weight_lines)
        weights = weights[:, 0].astype(np.float32).T
        total = self._bias(step, lines=1)
        for first in range(0, len(weights), _EXACT_FLOAT32_TERMS):
            terms = slice(first, first + _EXACT_FLOAT32_TERMS)
            total = total + patches[:, terms] @ weights[terms]
        total *= 2.0**-step.shift_cut
        self._write(step, _activate(total, step.act_type))

    def alu(self, step: Step) -> None:
        window = self._window(step, pad_value=-128 if step.exec_mode == AluMode.MAX_POOL else 0)
        if step.exec_mode == AluMode.MAX_POOL:
            result = _taps(window, step).max(axis=(2, 3)) * _signed_shift(step.shift_cut, 8)
        elif step.exec_mode == AluMode.AVERAGE_POOL:
            factor = (step.multi_factor ^ 128) - 128
            result = _taps(window, step).sum(axis=(2, 3), dtype=np.int32) * (factor * _signed_shift(step.shift_cut, 8))
        elif step.exec_mode == AluMode.HARD_SIGMOID:
            result = np.clip(_SIXTH * (window + 3.0 * 2**step.shift_bias), 0, 2**32) * 2.0**-step.shift_cut
        else:
            result = self._depthwise(step, window)
        self._write(step, result)

    def elew(self, step: Step) -> None:
        quarters = []
        for operand in step.operands:
            banks, starts = operand.input_rows
            values = self.banks.read_rows(banks, starts, step.length, operand.jump_read, step.channel_group)
            quarters.append(values.astype(np.int32) << 2 >> operand.shift_read)
        scale = _signed_shift(step.shift_write, 16)
        result = quarters[0] * quarters[1] * (scale / 16) if step.elew_type else np.sum(quarters, axis=0) * (scale / 4)
        self._write(step, _activate(result, step.act_type))

    def _load_mask(self, step: Step) -> np.ndarray:
        pixel, byte = np.ogrid[: step.length, : step.channel]
        past_first_masked = pixel - (step.length - step.pad_idx)
        padded_channel = step.channel + -step.channel % self.banks.lanes
        end = padded_channel - step.pad_end - past_first_masked * step.jump_read
        return (byte >= step.pad_start - pixel * step.jump_read) & ((past_first_masked < 0) | (byte < end))

    def _window(self, step: Step, pad_value: int) -> np.ndarray:
        """Returns the padded input, as [row, pixel, channel]."""
        banks, starts = step.input_rows
        pixels = max(step.pixels_end - step.pad_left, 0)
        starts = starts + step.pad_left * step.jump_read
        window = self.banks.read_rows(banks, starts, pixels, step.jump_read, step.channel_group)
        if window.shape[:2] != (step.window_rows, step.window_pixels):
            padded = np.full((step.window_rows, step.window_pixels, window.shape[2]), pad_value, np.int8)
            padded[step.pad_top : step.rows_end, step.pad_left : step.pixels_end] = window
            window = padded
        if step.channel_offset:
            window[:, :, -step.channel_offset :] = pad_value
        return window

    def _conv_patches(self, step: Step) -> np.ndarray:
        """Returns a row of inputs for each output pixel.

        Successive CONVs mostly differ only in weights, and share this.
        """
        window = self._window(step, pad_value=0)
        key = (step.kernel_h, step.kernel_w, step.stride_h, step.stride_w, window.shape, window.tobytes())
        if key != self._patches_key:
            patches = _taps(window.astype(np.float32), step)
            self._patches_key, self._patches = key, patches.reshape(step.valid_pixel_parallel * step.length, -1)
        return self._patches

    def _depthwise(self, step: Step, window: np.ndarray) -> np.ndarray:
        dtype = np.float32 if step.taps <= _EXACT_FLOAT32_TERMS else np.float64
        weights = self.banks.read_row(
            self.target.alu_weight_bank, step.bank_addr_weights, step.taps, step.jump_read_weights, step.channel_group
        ).reshape(step.kernel_h, step.kernel_w, -1)
        total = np.einsum("yxijc,ijc->yxc", _taps(window.astype(dtype), step), weights.astype(dtype)).astype(np.float64)
        if step.exec_mode == AluMode.DEPTHWISE:
            total += self._bias(step, step.channel_group)
        return _activate(total * 2.0**-step.shift_cut, step.act_type)

    def _bias(self, step: Step, lines: int) -> np.ndarray:
        """Returns the bias in the units of the sum of products, where it can be a half."""
        bias = self.banks.read_row(self.target.bias_bank, step.bank_addr_bias, 1, 1, lines)
        return bias * 2.0 ** (step.shift_bias - 1)

    def _write(self, step: Step, result: np.ndarray) -> None:
        """Rounds half up, saturates, and stores."""
        result += 0.5
        np.floor(result, out=result)
        values = result.clip(-128, 127, out=result).astype(np.int8)
        rows = values.reshape(step.valid_pixel_parallel, step.length, -1)
        banks, starts = step.output_rows
        self.banks.write_rows(banks, starts, step.jump_write, rows)


def _taps(window: np.ndarray, step: Step) -> np.ndarray:
    """Returns a view as [output row, output pixel, kernel row, kernel column, channel]."""
    row, pixel, channel = window.strides
    shape = (step.valid_pixel_parallel, step.length, step.kernel_h, step.kernel_w, window.shape[2])
    return np.ndarray(shape, window.dtype, window, 0, (row * step.stride_h, pixel * step.stride_w, row, pixel, channel))


def _signed_shift(stored: int, sign_bit: int) -> float:
    """Returns the factor for a shift that goes left below `sign_bit`, and right from there on."""
    return 2.0**stored if stored < sign_bit else 2.0 ** (sign_bit - stored)


def _activate(values: np.ndarray, act_type: int) -> np.ndarray:
    if act_type == Activation.RELU:
        return np.maximum(values, 0, out=values)
    if act_type == Activation.LEAKY_RELU:
        return np.maximum(values, values * _LEAKY_SLOPE, out=values)
    if act_type == Activation.RELU6:
        return values.clip(0, _RELU6_LIMIT, out=values)
    return values
