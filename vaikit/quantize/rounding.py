"""Rounding a convolution's weights so that its outputs, rather than its weights, stay close to the float model's.

Weights are rounded one input at a time, and those not yet rounded make up for the error so far, as far as the inputs'
correlations allow (Babai's nearest plane, known for networks as GPTQ). They also make up for the error that the inputs
bring from earlier layers, and for what the 8-bit bias cannot hold.

Arrays have groups on axis 0: one for a full convolution, and one for each channel of a depthwise one.
"""

import numpy as np

_PANEL = 32
_LEAST_DAMPING = 0.03
# An input that stayed constant in calibration is still taken to vary by this much, in squared steps.
_LEAST_VARIANCE = 0.05


def nearest(values: np.ndarray) -> np.ndarray:
    rounded = np.rint(values)
    return np.clip(rounded, -128, 127, out=rounded)


def round_weights(weights: np.ndarray, inputs: np.ndarray, residual: np.ndarray, block: int, low_bits: int = 0) -> None:
    """Rounds `weights` (groups, taps, outputs), in place, to cancel `residual` (groups, rows, outputs) on `inputs`.

    `residual` is what the outputs lack with the weights as they are, and is left as what they lack after rounding.
    Correlations are used within blocks of at most `block` taps; a later block sees the error of earlier ones.
    The results are whole numbers, or have `low_bits` bits after the point.
    """
    rows, taps = inputs.shape[1:]
    blocks = -(-taps // block)
    for index in range(blocks):
        part = slice(index * taps // blocks, (index + 1) * taps // blocks)
        seen = inputs[:, :, part]
        moments = (seen.mT @ seen).astype(np.float64)
        diagonal = np.einsum("gii->gi", moments)
        # With few rows the correlations are partly chance, so the weights are held closer to their float values.
        variance = diagonal - np.square(seen.sum(1)) / rows
        damping = _LEAST_DAMPING + seen.shape[2] / rows
        diagonal += damping * (variance + variance.mean(1, keepdims=True)) / 2 + _LEAST_VARIANCE * rows
        shift = np.linalg.inv(moments).astype(np.float32) @ (seen.mT @ residual)
        rounded = nearest_plane(weights[:, part] + shift, moments, low_bits)
        residual -= seen @ (rounded - weights[:, part])
        weights[:, part] = rounded


def nearest_plane(targets: np.ndarray, moments: np.ndarray, low_bits: int = 0) -> np.ndarray:
    """The strongest inputs are rounded first, while there are still many to make up for them."""
    groups = np.arange(len(targets))[:, None]
    order = np.argsort(np.einsum("gii->gi", moments), axis=1, kind="stable")
    factor = np.linalg.cholesky(moments[groups[:, :, None], order[:, :, None], order[:, None, :]])
    pull = (factor / np.einsum("gii->gi", factor)[:, None, :]).mT.astype(np.float32, order="C")
    unit = 2**low_bits
    targets = targets[groups, order] * unit
    errors, rounded = np.empty_like(targets), np.empty_like(targets)
    for end in range(targets.shape[1], 0, -_PANEL):
        start = max(0, end - _PANEL)
        panel = targets[:, start:end] + pull[:, start:end, end:] @ errors[:, end:]
        for tap in range(end - 1, start - 1, -1):
            value = panel[:, tap - start] + (pull[:, tap, None, tap + 1 : end] @ errors[:, tap + 1 : end])[:, 0]
            np.minimum(np.maximum(np.rint(value, out=value), -128 * unit, out=value), 127 * unit, out=rounded[:, tap])
            np.subtract(targets[:, tap], rounded[:, tap], out=errors[:, tap])
    result = np.empty_like(rounded)
    result[groups, order] = rounded / unit
    return result
