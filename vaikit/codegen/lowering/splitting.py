"""Splits layers until a stripe one pixel wide fits the banks and the instructions' fields. Planning cuts the width."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vaikit.arch import Target
from vaikit.codegen.geometry import clipped, even_pieces, groups, rows_at_once, weight_lines, window_fits
from vaikit.codegen.layers import Kind, Layer
from vaikit.codegen.views import ceil_div
from vaikit.constraints.hardware import MAX_CHANNEL_GROUPS, MAX_CONV_KERNEL, MAX_CONV_STRIDE
from vaikit.errors import MachineCodeError
from vaikit.ir.dpu_graph import Step


def split_oversized(layers: Sequence[Layer], steps: Sequence[Step], target: Target) -> list[Layer]:
    parts: list[Layer] = []
    for layer in layers:
        try:
            parts += _split(layer, target)
        except MachineCodeError as error:
            raise MachineCodeError(f"Cannot generate code for {steps[layer.step].name!r}. {error}") from None
    return parts


def _split(layer: Layer, target: Target) -> Iterator[Layer]:
    _require_legal(layer, target)
    count = groups(layer.output, target)
    if layer.output.rows == 1 and not (rows_at_once(layer, target) and window_fits(layer, target)):
        layer = _in_one_lap(layer, target)
    # Half of the ALU's weight bank, so that the next weights can be fetched meanwhile.
    alu_weights = layer.window.taps * count if layer.kind == Kind.ALU and layer.parameters else 0
    too_deep = layer.kind != Kind.CONV and (alu_weights > target.bank_depth // 2 or not window_fits(layer, target))
    if count > MAX_CHANNEL_GROUPS or (count > 1 and too_deep):
        for half in even_pieces(range(count), 2):
            channels = range(half.start * target.channel_parallel, half.stop * target.channel_parallel)
            yield from _split(_with_channels(layer, clipped(channels, layer.output.channels)), target)
    elif rows_at_once(layer, target) and window_fits(layer, target):
        yield layer
    elif layer.output.rows > 1:
        for row in range(layer.output.rows):
            top = -layer.window.reach(0, range(row, row + 1)).start
            yield from _split(
                replace(layer.writing(range(row, row + 1)), window=layer.window._replace(top=top)), target
            )
    else:
        raise MachineCodeError(f"A window of {layer.window.kernel} does not fit the banks of a {target.size}.")


def _require_legal(layer: Layer, target: Target) -> None:
    if layer.kind == Kind.CONV:
        legal = (
            max(layer.window.kernel) <= MAX_CONV_KERNEL
            and max(layer.window.strides) <= MAX_CONV_STRIDE
            and groups(layer.inputs[0], target) <= MAX_CHANNEL_GROUPS
            and weight_lines(layer, target) <= target.bank_depth
        )
    else:
        legal = not layer.parameters or layer.window.taps <= target.bank_depth
    if not legal:
        raise MachineCodeError(
            f"A convolution with kernel {layer.window.kernel}, strides {layer.window.strides} and "
            f"{layer.inputs[0].channels} input channels is too large for a {target.size}. "
            "Compile from the float model, so that vaikit can split it."
        )


def _in_one_lap(layer: Layer, target: Target) -> Layer:
    """A single output row has no use for its stride, which can instead stack the window's rows in the banks."""
    reach = layer.window.reach(0, range(1))
    rows = clipped(reach, layer.inputs[0].rows)
    stacked = ceil_div(len(rows), target.pixel_parallel)
    window = layer.window._replace(
        kernel=(len(rows), layer.window.kernel[1]), strides=(stacked, layer.window.strides[1]), top=0
    )
    parameters = layer.parameters
    if parameters and len(rows) < len(reach):
        parameters = replace(
            parameters, weights=parameters.weights[..., rows.start - reach.start : rows.stop - reach.start, :, :]
        )
    return replace(layer, inputs=tuple(view.part(rows) for view in layer.inputs), window=window, parameters=parameters)


def _with_channels(layer: Layer, channels: range) -> Layer:
    return replace(
        layer.writing(channels=channels),
        inputs=layer.inputs
        if layer.kind == Kind.CONV
        else tuple(view.part(channels=channels) for view in layer.inputs),
        parameters=layer.parameters and layer.parameters.for_channels(channels),
        gate=layer.gate and layer.gate.part(channels=channels),
    )
