"""Lowers convolutions of every kind, and the operators that are cheaper as convolutions, to plain sliding windows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from vaikit.arch import Target, UnprovenForm
from vaikit.codegen.geometry import transfer_cycles
from vaikit.codegen.lowering import arithmetic
from vaikit.codegen.lowering.phases import Phase, forward_phases, transposed_phases, windowed
from vaikit.codegen.operations import EngineOp, Kind, Parameters
from vaikit.codegen.views import ImageView, constant_image
from vaikit.errors import MachineCodeError
from vaikit.ir import ops
from vaikit.ir.dpu_graph import Step
from vaikit.ir.shift_limits import MAX_CUT
from vaikit.isa import Activation, AluMode

# Pixels of more bytes than this make bursts that are long enough as they are.
_THIN_PIXEL = 64


def convolution(step: Step, op: ops.Convolution, image: ImageView, output: ImageView, target: Target) -> list[EngineOp]:
    weights, bias = step.inputs[1].data, step.inputs[2].data
    if weights is None or bias is None:
        raise MachineCodeError(f"The weights and bias of {step.name!r} must be constants.")
    fields, shifts = arithmetic.convolution(step, target)
    parameters = Parameters(weights[0] if op.is_depthwise else weights, bias, shifts)
    kind = Kind.ALU if op.is_depthwise else Kind.CONV
    whole = EngineOp(step, target, kind, (image,), output, fields, parameters=parameters)

    def phases(axis: int) -> list[Phase]:
        sizes = (image.shape[axis], output.shape[axis], weights.shape[1 + axis], op.strides[axis], op.pads[axis])
        if isinstance(op, ops.Conv | ops.DepthwiseConv):
            return forward_phases(*sizes, op.dilations[axis])
        return transposed_phases(*sizes)

    phased = list(_in_phases(whole, phases(0), phases(1)))
    is_thin_and_dense = output.column_stride == output.channels <= _THIN_PIXEL
    if op.is_transposed and op.strides[1] > 1 and is_thin_and_dense and shifts is None:
        return min(phased, list(_with_columns_joined(whole, phases(0), op.strides[1], op.pads[1])), key=_cycles)
    return phased


def _in_phases(whole: EngineOp, rows: Sequence[Phase], columns: Sequence[Phase]) -> Iterator[EngineOp]:
    parameters = whole.parameters
    assert parameters
    shared: dict[tuple[range, range], Parameters] = {}
    for down, across in product(rows, columns):
        if not down.taps or not across.taps:
            part = whole.writing(down.outputs, across.outputs).on_conv_engine()
            zeros = constant_image(0, (part.output.rows, part.output.columns, 1))
            bias_alone = replace(parameters, weights=np.zeros((len(parameters.bias), 1, 1, 1), np.int8))
            yield replace(part, inputs=(zeros,), parameters=bias_alone)
            continue
        if (down.taps, across.taps) not in shared:
            taps = parameters.weights[..., _as_slice(down.taps), _as_slice(across.taps), :]
            shared[down.taps, across.taps] = replace(parameters, weights=taps)
        yield replace(windowed(whole, down, across), parameters=shared[down.taps, across.taps])


def _as_slice(taps: range) -> slice:
    return slice(taps.start, taps.stop if taps.stop >= 0 else None, taps.step)


def _with_columns_joined(whole: EngineOp, rows: Sequence[Phase], stride: int, crop: int) -> Iterator[EngineOp]:
    """Computes a transposed convolution's `stride` neighbouring pixels as the channels of one.

    Each phase on its own would write every `stride`-th pixel, in bursts of a few bytes, and leave most lanes idle.
    """
    parameters = whole.parameters
    assert parameters
    image, output, weights = whole.inputs[0], whole.output, parameters.weights
    if weights.ndim == 3:
        weights = np.eye(output.channels, dtype=np.int8)[:, None, None] * weights
    # Through tap t, output column stride*j + phase reads input column j + offset.
    uses = [((tap - crop) % stride, tap, -((tap - crop) // stride)) for tap in range(weights.shape[2])]
    lowest, highest = uses[-1][2], uses[0][2]
    joined = np.zeros((stride, *weights.shape[:2], highest - lowest + 1, image.channels), np.int8)
    for phase, tap, offset in uses:
        joined[phase, :, :, offset - lowest] = weights[:, :, tap]
    full, rest = divmod(output.columns, stride)
    for first, columns, count in ((0, full, stride), (full, 1, rest)):
        if columns and count:
            part = output.part(columns=range(first * stride, first * stride + columns * count)).joined(count)
            own = Parameters(np.concatenate(joined[:count]), np.tile(parameters.bias, count))
            across = forward_phases(image.columns, columns, joined.shape[3], 1, -lowest - first)
            yield from _in_phases(replace(whole.on_conv_engine(), output=part, parameters=own), rows, across)


def _cycles(parts: Sequence[EngineOp]) -> float:
    """Returns the time of one way to do a convolution, supposing that its result goes to DDR."""
    if not all(op.fits_engine for op in parts):
        return np.inf
    saves = sum(transfer_cycles(view, op.target) for op in parts for view in op.writes)
    return saves + sum(op.cycles for op in parts) + sum(op.weight_cycles for op in parts if op.kind == Kind.CONV)


def thin_upsampling(step: Step, source: ImageView, output: ImageView, target: Target) -> EngineOp | None:
    """Repeats thin pixels along a row with a 1x1 convolution, so that whole rows are saved instead of single pixels."""
    down, across = output.rows // source.rows, output.columns // source.columns
    if across == 1 or output.channels >= target.channel_parallel or output.column_stride != output.channels:
        return None
    first, *others = (output.part(range(row, output.rows, down)).joined(across) for row in range(down))
    weights = np.tile(np.eye(source.channels, dtype=np.int8), (across, 1))[:, None, None]
    parameters, fields = Parameters(weights, np.zeros(len(weights), np.int8)), {"shift_cut": 0, "shift_bias": 0}
    return EngineOp(step, target, Kind.CONV, (source,), first, fields, parameters=parameters, mirrors=tuple(others))


def scaling(step: Step, image: ImageView, output: ImageView, target: Target) -> EngineOp | None:
    """Returns a product with a constant that is the same at every pixel as a depthwise convolution, if it is one.

    That needs no load of a whole image of constants, and either engine can do it.
    """
    constant, cut = step.inputs[1].data, arithmetic.product_cut(step)
    if constant is None or not 0 <= cut <= MAX_CUT:
        return None
    pixels = constant.reshape(-1, image.channels)
    if (pixels != pixels[0]).any():
        return None
    activation = Activation[step.op.fused_activation.upper()]
    fields = {"exec_mode": AluMode.DEPTHWISE, "act_type": activation, "shift_cut": cut, "shift_bias": 0}
    parameters = Parameters(pixels[None, :1], np.zeros(image.channels, np.int8))
    return EngineOp(step, target, Kind.ALU, (image,), output, fields, parameters=parameters)


def batched_product(
    step: Step, rows: ImageView, weights: ImageView, output: ImageView, target: Target
) -> Iterator[EngineOp]:
    """Makes a 1x1 convolution for each head, whose weights are that head's part of the second operand."""
    if UnprovenForm.COMPUTED_CONV_WEIGHTS not in target.unlocked:
        raise MachineCodeError(
            f"{step.name!r} multiplies two computed tensors, in a way that AMD's code is not known to use. "
            "Allow that with --attention dpu."
        )
    fields = {"shift_cut": arithmetic.product_cut(step), "shift_bias": 0}
    shape = (output.channels, 1, 1, rows.channels)
    no_bias = Parameters(np.broadcast_to(np.int8(0), shape), np.zeros(output.channels, np.int8))
    for head in (range(row, row + 1) for row in range(rows.rows)):
        source, result, matrix = (view.part(head).swapped() for view in (rows, output, weights))
        yield EngineOp(step, target, Kind.CONV, (source,), result, fields, parameters=no_bias, computed_weights=matrix)
