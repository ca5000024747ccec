"""Gives each tensor a place in a buffer, and turns each operator into operations."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from vaikit.arch import Target
from vaikit.codegen.geometry import compute_cycles
from vaikit.codegen.lowering import arithmetic, movement
from vaikit.codegen.lowering.phases import Phase, forward_phases, transposed_phases
from vaikit.codegen.operations import EngineOp, KernelWindow, Kind, Parameters
from vaikit.codegen.views import Buffer, ImageView, constant_image, image_shape
from vaikit.errors import MachineCodeError
from vaikit.ir import ops
from vaikit.ir.dpu_graph import INPUT_REGION, OUTPUT_REGION, DpuGraph, Step, Tensor

# Two passes of a max pool need room for the image between them, so they must be clearly faster than one.
_SEPARABLE_GAIN = 0.8


def lower_operators(graph: DpuGraph, target: Target) -> tuple[list[EngineOp], dict[str, Buffer]]:
    places = {tensor: Buffer(image_shape(tensor.shape), INPUT_REGION).view for tensor in graph.inputs}
    places |= {tensor: Buffer(image_shape(tensor.shape), OUTPUT_REGION).view for tensor in graph.outputs}
    ports = {tensor.name: place.buffer for tensor, place in places.items()}
    if unmade := set(graph.outputs) - {step.output for step in graph.steps}:
        raise MachineCodeError(f"No operator of {graph.name!r} computes its output {unmade.pop().name!r}.")
    if violations := [sentence for step in graph.steps for sentence in step.shift_violations()]:
        raise MachineCodeError(
            f"The DPU cannot shift by these positions. {violations[0]} "
            "Compile from the float model, so that vaikit chooses the positions."
        )
    for step in reversed(graph.steps):
        _place_inputs_in_output(step, places)
    lowering = _Lowering(places, target)
    return [
        operation for index, step in enumerate(graph.steps) for operation in lowering.operations(index, step)
    ], ports


def _place_inputs_in_output(step: Step, places: dict[Tensor, ImageView]) -> None:
    if isinstance(step.op, ops.Concat | ops.Pad):
        places.setdefault(step.output, Buffer(image_shape(step.output.shape)).view)
    if step.output not in places:
        return
    inside = movement.input_places(step.op, places[step.output], [image_shape(part.shape) for part in step.inputs])
    for tensor, place in zip(step.inputs, inside, strict=True):
        if place and tensor.data is None and tensor.position == step.output.position:
            places.setdefault(tensor, place)


class _Lowering:
    def __init__(self, places: dict[Tensor, ImageView], target: Target) -> None:
        self._places = places
        self._target = target

    def operations(self, index: int, step: Step) -> Iterator[EngineOp]:
        op = step.op
        if isinstance(op, ops.Movement):
            yield from self._copies(index, step)
            return
        image, output = self._place(step.inputs[0]), self._place(step.output)
        match op:
            case ops.Convolution():
                yield from _convolution(index, step, op, image, output, self._target)
            case ops.Pool():
                fields = arithmetic.pool(op, step.output.position - step.inputs[0].position)
                yield from _pool(EngineOp(index, Kind.ALU, (image,), output, fields), op, self._target)
            case ops.HardSigmoid():
                yield EngineOp(index, Kind.ALU, (image,), output, arithmetic.hard_sigmoid(step))
            case ops.ChannelMul():
                gate = self._place(step.inputs[1])
                yield EngineOp(index, Kind.ALU, (image,), output, arithmetic.channel_product(step), gate=gate)
            case ops.Add() | ops.Mul():
                fields, shifts = arithmetic.elementwise(step, step.inputs)
                yield EngineOp(
                    index, Kind.ELEW, (image, self._place(step.inputs[1])), output, fields, read_shifts=shifts
                )
            case _:
                raise MachineCodeError(f"The code generator does not know {type(op).__name__}, in {step.name!r}.")

    def _place(self, tensor: Tensor) -> ImageView:
        if tensor not in self._places:
            shape = image_shape(tensor.shape)
            buffer = Buffer(shape) if tensor.data is None else Buffer.constant(tensor.data.reshape(shape))
            self._places[tensor] = buffer.view
        return self._places[tensor]

    def _copies(self, index: int, step: Step) -> Iterator[EngineOp]:
        inputs = [self._place(tensor) for tensor in step.inputs]
        unchanged = step.inputs[0].position == step.output.position and step.op.fused_activation == "none"
        if unchanged and (alias := movement.output_view(step.op, inputs[0], image_shape(step.output.shape))):
            self._places.setdefault(step.output, alias)
        for operand, source, (output, *mirrors) in movement.moves(step.op, inputs, self._place(step.output)):
            if source != output:
                origin = step.output if operand is None else step.inputs[operand]
                fields, shifts = arithmetic.elementwise(step, (origin,))
                yield EngineOp(index, Kind.ELEW, (source,), output, fields, read_shifts=shifts, mirrors=tuple(mirrors))


def _windowed(operation: EngineOp, rows: Phase, columns: Phase) -> EngineOp:
    window = KernelWindow((len(rows.taps), len(columns.taps)), (rows.stride, columns.stride), rows.pad, columns.pad)
    source = operation.inputs[0].part(rows.inputs, columns.inputs)
    return replace(operation.writing(rows.outputs, columns.outputs), inputs=(source,), window=window)


def _convolution(
    index: int, step: Step, op: ops.Convolution, image: ImageView, output: ImageView, target: Target
) -> Iterator[EngineOp]:
    weights, bias = step.inputs[1].data, step.inputs[2].data
    if weights is None or bias is None:
        raise MachineCodeError(f"The weights and bias of {step.name!r} must be constants.")
    depthwise = op.is_depthwise
    fields = arithmetic.convolution(step, target, on_alu=depthwise)
    operation = EngineOp(index, Kind.ALU if depthwise else Kind.CONV, (image,), output, fields)

    def phases(axis: int) -> list[Phase]:
        sizes = (image.shape[axis], output.shape[axis], step.inputs[1].shape[1 + axis], op.strides[axis], op.pads[axis])
        if isinstance(op, ops.Conv | ops.DepthwiseConv):
            return forward_phases(*sizes, op.dilations[axis])
        return transposed_phases(*sizes)

    shared: dict[tuple[range, range], Parameters] = {}
    for rows, columns in product(phases(0), phases(1)):
        if not rows.taps or not columns.taps:
            yield _bias_alone(operation.writing(rows.outputs, columns.outputs), bias)
            continue
        if (rows.taps, columns.taps) not in shared:
            taps = weights[:, _as_slice(rows.taps), _as_slice(columns.taps)]
            shared[rows.taps, columns.taps] = Parameters(taps[0] if depthwise else taps, bias)
        yield replace(_windowed(operation, rows, columns), parameters=shared[rows.taps, columns.taps])


def _as_slice(taps: range) -> slice:
    return slice(taps.start, taps.stop if taps.stop >= 0 else None, taps.step)


def _bias_alone(operation: EngineOp, bias: np.ndarray) -> EngineOp:
    zeros = constant_image(0, (operation.output.rows, operation.output.columns, 1))
    fields = {name: value for name, value in operation.arithmetic.items() if name != "exec_mode"}
    parameters = Parameters(np.zeros((len(bias), 1, 1, 1), np.int8), bias)
    return replace(operation, kind=Kind.CONV, inputs=(zeros,), arithmetic=fields, parameters=parameters)


def _pool(operation: EngineOp, op: ops.Pool, target: Target) -> list[EngineOp]:
    image, output = operation.inputs[0], operation.output
    rows, columns = (
        forward_phases(image.shape[axis], output.shape[axis], op.kernel[axis], op.strides[axis], op.pads[axis])
        for axis in (0, 1)
    )
    if len(rows) > 1 or len(columns) > 1 or not rows[0].taps or not columns[0].taps:
        raise MachineCodeError(f"A pool's padding {op.pads} must be smaller than its kernel {op.kernel}.")
    direct = _windowed(operation, rows[0], columns[0])
    if isinstance(op, ops.AveragePool) or 1 in direct.window.kernel:
        return [direct]
    # The maximum of a window is the maximum of its rows' maxima.
    narrow = Buffer((image.rows, output.columns, image.channels)).view
    across = replace(operation, output=narrow, arithmetic=arithmetic.pool(op, 0))
    passes = [
        _windowed(across, _unchanged(image.rows), columns[0]),
        _windowed(replace(operation, inputs=(narrow,)), rows[0], _unchanged(output.columns)),
    ]
    cycles = sum(compute_cycles(part, target) for part in passes)
    return passes if cycles < _SEPARABLE_GAIN * compute_cycles(direct, target) else [direct]


def _unchanged(size: int) -> Phase:
    return Phase(range(size), range(size), range(1))
