"""Gives each tensor a place in a buffer, and turns each operator into operations."""

from collections.abc import Iterator
from dataclasses import replace

from vaikit.arch import Target
from vaikit.codegen.lowering import arithmetic, convolutions, movement
from vaikit.codegen.lowering.phases import Phase, forward_phases, windowed
from vaikit.codegen.operations import EngineOp, Kind
from vaikit.codegen.views import Buffer, ImageView, image_shape
from vaikit.errors import MachineCodeError
from vaikit.ir import ops
from vaikit.ir.dpu_graph import INPUT_REGION, OUTPUT_REGION, DpuGraph, Step, Tensor
from vaikit.isa import AluMode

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
    return [each for step in graph.steps for each in lowering.operations(step)], ports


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

    def operations(self, step: Step) -> Iterator[EngineOp]:
        op, target = step.op, self._target
        if isinstance(op, ops.Movement):
            yield from self._copies(step)
            return
        image, output = self._place(step.inputs[0]), self._place(step.output)
        match op:
            case ops.Convolution():
                yield from convolutions.convolution(step, op, image, output, target)
            case ops.Pool():
                fields = arithmetic.pool(op, step.output.position - step.inputs[0].position)
                yield from _pool(EngineOp(step, target, Kind.ALU, (image,), output, fields), op)
            case ops.HardSigmoid():
                yield EngineOp(step, target, Kind.ALU, (image,), output, arithmetic.hard_sigmoid(step))
            case ops.ChannelMul():
                gate = self._place(step.inputs[1])
                fields = {"exec_mode": AluMode.DEPTHWISE_NO_BIAS, "shift_cut": arithmetic.product_cut(step)}
                yield EngineOp(step, target, Kind.ALU, (image,), output, fields, computed_weights=gate)
            case ops.BatchMatMul():
                weights = self._place(step.inputs[1])
                yield from convolutions.batched_product(step, image, weights, output, target)
            case ops.Mul() if scaling := convolutions.scaling(step, image, output, target):
                yield scaling
            case ops.Add() | ops.Mul():
                fields, shifts = arithmetic.elementwise(step, step.inputs)
                operands = (image, self._place(step.inputs[1]))
                yield EngineOp(step, target, Kind.ELEW, operands, output, fields, read_shifts=shifts)
            case _:
                raise MachineCodeError(f"The code generator does not know {type(op).__name__}, in {step.name!r}.")

    def _place(self, tensor: Tensor) -> ImageView:
        if tensor not in self._places:
            shape = image_shape(tensor.shape)
            buffer = Buffer(shape) if tensor.data is None else Buffer.constant(tensor.data.reshape(shape))
            self._places[tensor] = buffer.view
        return self._places[tensor]

    def _copies(self, step: Step) -> Iterator[EngineOp]:
        inputs = [self._place(tensor) for tensor in step.inputs]
        unchanged = step.inputs[0].position == step.output.position and step.op.fused_activation == "none"
        if unchanged and (alias := movement.output_view(step.op, inputs[0], image_shape(step.output.shape))):
            self._places.setdefault(step.output, alias)
        whole = self._place(step.output)
        is_upsampling = unchanged and isinstance(step.op, ops.Upsample)
        if is_upsampling and (widening := convolutions.thin_upsampling(step, inputs[0], whole, self._target)):
            yield widening
            return
        for operand, source, (output, *mirrors) in movement.moves(step.op, inputs, whole):
            if source != output:
                origin = step.output if operand is None else step.inputs[operand]
                fields, shifts = arithmetic.elementwise(step, (origin,))
                copy = EngineOp(step, self._target, Kind.ELEW, (source,), output, fields, read_shifts=shifts)
                yield replace(copy, mirrors=tuple(mirrors))


def _pool(operation: EngineOp, op: ops.Pool) -> list[EngineOp]:
    image, output = operation.inputs[0], operation.output
    rows, columns = (
        forward_phases(image.shape[axis], output.shape[axis], op.kernel[axis], op.strides[axis], op.pads[axis])
        for axis in (0, 1)
    )
    if len(rows) > 1 or len(columns) > 1 or not rows[0].taps or not columns[0].taps:
        raise MachineCodeError(f"A pool's padding {op.pads} must be smaller than its kernel {op.kernel}.")
    direct = windowed(operation, rows[0], columns[0])
    if isinstance(op, ops.AveragePool) or 1 in direct.window.kernel:
        return [direct]
    # The maximum of a window is the maximum of its rows' maxima.
    narrow = Buffer((image.rows, output.columns, image.channels)).view
    across = replace(operation, output=narrow, arithmetic=arithmetic.pool(op, 0))
    passes = [
        windowed(across, _unchanged(image.rows), columns[0]),
        windowed(replace(operation, inputs=(narrow,)), rows[0], _unchanged(output.columns)),
    ]
    cycles = sum(part.cycles for part in passes)
    return passes if cycles < _SEPARABLE_GAIN * direct.cycles else [direct]


def _unchanged(size: int) -> Phase:
    return Phase(range(size), range(size), range(1))
