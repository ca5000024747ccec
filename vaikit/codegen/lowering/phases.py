"""Expresses one axis of any convolution or pool as plain sliding windows over evenly spaced inputs and outputs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vaikit.codegen.operations import EngineOp, KernelWindow
from vaikit.codegen.views import ceil_div


class Phase(NamedTuple):
    """Output `outputs[n]` applies kernel tap `taps[t]` to `inputs[n*stride - pad + t]`. With no taps it is the bias."""

    outputs: range
    inputs: range = range(0)
    taps: range = range(0)
    stride: int = 1
    pad: int = 0


def windowed(op: EngineOp, rows: Phase, columns: Phase) -> EngineOp:
    """Returns the part of an operation that one phase of each axis covers."""
    window = KernelWindow((len(rows.taps), len(columns.taps)), (rows.stride, columns.stride), rows.pad, columns.pad)
    source = op.inputs[0].part(rows.inputs, columns.inputs)
    return replace(op.writing(rows.outputs, columns.outputs), inputs=(source,), window=window)


def forward_phases(inputs: int, outputs: int, kernel: int, stride: int, pad: int, dilation: int = 1) -> list[Phase]:
    """A dilated kernel is a dense one over every `dilation`-th input."""
    dilation = dilation if kernel > 1 else 1
    common = math.gcd(stride, dilation)
    count = dilation // common
    phases: list[Phase] = []
    for first in range(min(count, outputs)):
        start, residue = divmod(first * stride - pad, dilation)
        lattice = range(residue, inputs, dilation)
        phases += _trimmed(Phase(range(first, outputs, count), lattice, range(kernel), stride // common, -start))
    return phases


def transposed_phases(inputs: int, outputs: int, kernel: int, stride: int, crop: int) -> list[Phase]:
    """Every `stride`-th output sees every `stride`-th tap, in reverse."""
    phases: list[Phase] = []
    for first in range(min(stride, outputs)):
        newest, residue = divmod(first + crop, stride)
        taps = range(residue, kernel, stride)[::-1]
        phases += _trimmed(Phase(range(first, outputs, stride), range(inputs), taps, 1, len(taps) - 1 - newest))
    return phases


def _trimmed(phase: Phase) -> Iterator[Phase]:
    """Parts off the outputs that see only padding, and drops the taps that do."""
    outputs, inputs, taps, stride, pad = phase
    first = max(0, ceil_div(pad - len(taps) + 1, stride))
    end = min(len(outputs), ceil_div(len(inputs) + pad, stride))
    if not taps or not inputs or first >= end:
        yield Phase(outputs)
        return
    yield from (Phase(idle) for idle in (outputs[:first], outputs[end:]) if idle)
    outputs, pad = outputs[first:end], pad - first * stride
    skipped = max(0, pad - (len(outputs) - 1) * stride)
    taps, pad = taps[skipped : len(inputs) + pad], pad - skipped
    if len(taps) == 1:
        yield Phase(outputs, inputs[-pad::stride][: len(outputs)], taps)
    else:
        yield Phase(outputs, inputs, taps, stride if len(outputs) > 1 else 1, pad)
