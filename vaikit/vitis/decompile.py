"""Recovers the quantized graph of each DPU subgraph from a compiled xmodel, AMD's or vaikit's."""

import dataclasses
import math

import numpy as np

from vaikit import xmodel
from vaikit.arch import Target
from vaikit.errors import ModelError, TargetError
from vaikit.ir import ops
from vaikit.ir.dpu_graph import CONSTANT_REGION, DpuGraph, Tensor
from vaikit.vitis.to_dpu import READERS, DpuCall, StepBuilder
from vaikit.xmodel.constants import EXTRA_BITS, ROW_OFFSETS, listed_rows
from vaikit.xmodel.conventions import (
    CONVOLUTIONS,
    MALFORMED,
    UnsupportedFormError,
    checked_shape,
    pair,
    stated_position,
    unreadable,
)


def dpu_graphs(graph: xmodel.Graph) -> list[DpuGraph]:
    """Returns every DPU subgraph, in an order that can run. Inputs and outputs have the runtime's names and order."""
    sorted_ops = graph.sorted_ops()
    by_name = graph.ops_by_name()
    subgraphs = [child for child in graph.sorted_subgraphs() if child.get("device") == "DPU"]
    graphs = []
    for subgraph, program in zip(subgraphs, xmodel.dpu_subgraphs(graph), strict=True):
        _require_known_layout(subgraph, program)
        inside = set(subgraph.all_op_names())
        graphs.append(_SubgraphReader(program, by_name).read([op for op in sorted_ops if op.name in inside]))
    return graphs


def _require_known_layout(subgraph: xmodel.XirSubgraph, program: xmodel.DpuProgram) -> None:
    try:
        Target.from_fingerprint(program.fingerprint)
    except TargetError as error:
        raise ModelError(
            f"The xmodel was compiled for {subgraph.get('dpu_name', 'another DPU')} ({program.fingerprint:#x}). "
            "vaikit can recover the weights only from files for the DPUCZDX8G ISA1 (Vitis AI 2.5 and later). "
            "Compile the quantized or the float model that this file was made from instead."
        ) from error


class _SubgraphReader:
    def __init__(self, program: xmodel.DpuProgram, by_name: dict[str, xmodel.Op]) -> None:
        self.program = program
        self.by_name = by_name
        self.steps = StepBuilder()
        self.inputs = {port.name: Tensor(port.name, port.shape, port.position) for port in program.inputs}
        self.results: dict[str, Tensor] = {}

    def read(self, subgraph_ops: list[xmodel.Op]) -> DpuGraph:
        for op in subgraph_ops:
            self.steps.layer = op.name
            try:
                self.results[op.name] = self._read_op(op)
            except (UnsupportedFormError, *MALFORMED) as error:
                raise unreadable(op, error) from error
        by_tensor = {op.output.name: self.results[op.name] for op in subgraph_ops}
        return self._graph_with_outputs({port.name: by_tensor[port.name] for port in self.program.outputs})

    def _read_op(self, op: xmodel.Op) -> Tensor:
        if op.output.bit_width != 8:
            raise UnsupportedFormError("its result is not an 8-bit fixed-point tensor")
        shape, position = checked_shape(op.output.shape), stated_position(op.output)
        if op.type == "const-fix":
            extra_bits = tuple(op.get(EXTRA_BITS, ()))
            if extra_bits and not (len(extra_bits) == shape[0] and set(extra_bits) <= set(range(256))):
                raise UnsupportedFormError("its extra bits do not fit its channels")
            return Tensor(op.output.name, shape, position, self._values(op), extra_bits)
        if shape[0] != 1 or (op.type == "upload" and self.by_name[op.inputs[0]].output.shape[0] != 1):
            raise UnsupportedFormError(f"its result {shape} is a batch, and the DPU takes one sample a call")
        if op.type == "upload":
            feed = self.by_name[op.inputs[0]].output
            if (math.prod(feed.shape), stated_position(feed)) != (math.prod(shape), position):
                raise UnsupportedFormError("its result has another size or position than its input")
            return self.steps.reshaped(self.inputs[feed.name], shape)
        if op.type == "download":
            return self.results[op.inputs[0]]
        reader = READERS.get(op.type.removesuffix("-fix"))
        if reader is None:
            raise UnsupportedFormError("vaikit generates no DPU code for this operator")
        first_step = len(self.steps.steps)
        result = reader(DpuCall(op, self._arguments(op), self.steps))
        if [size for size in result.shape if size != 1] != [size for size in shape if size != 1]:
            raise UnsupportedFormError(f"it declares the shape {shape}, but its attributes give {result.shape}")
        result = self.steps.reshaped(result, shape)
        is_new = len(self.steps.steps) > first_step
        return self.steps.name_result(result, op.name, op.output.name) if is_new else result

    def _values(self, op: xmodel.Op) -> np.ndarray:
        tensor = op.output
        if op.get(ROW_OFFSETS):
            return listed_rows(op, self.program.regions[CONSTANT_REGION].data)
        if op.get("data"):
            return np.frombuffer(op.get("data"), np.int8).reshape(tensor.shape)
        region = self.program.regions[tensor.get("reg_id")].data
        return np.frombuffer(region, np.int8, math.prod(tensor.shape), tensor.get("ddr_addr")).reshape(tensor.shape)

    def _arguments(self, op: xmodel.Op) -> dict[str, list[Tensor]]:
        arguments = {name: [self.results[source] for source in sources] for name, sources in op.arguments.items()}
        weights = self.by_name[op.arguments["weights"][0]] if "weights" in arguments else None
        if weights and weights.type == "const-fix" and not (weights.get("data") or weights.get(ROW_OFFSETS)):
            _undo_amds_storage(op, arguments)
        return arguments

    def _graph_with_outputs(self, results: dict[str, Tensor]) -> DpuGraph:
        """Each output becomes a computed tensor of its own, with the port's name."""
        renamed: dict[Tensor, Tensor] = {}
        for name, result in results.items():
            if result in renamed or result in self.inputs.values() or result.data is not None:
                self.steps.layer = name
                image = self.steps.reshaped(result, (1, 1, 1, 1)[len(result.shape) :] + result.shape)
                result = self.steps.reshaped(self.steps.add(ops.Identity(), [image]), result.shape)
            renamed[result] = dataclasses.replace(result, name=name)
        steps = []
        for step in self.steps.steps:
            output, *inputs = (renamed.get(tensor, tensor) for tensor in (step.output, *step.inputs))
            steps.append(dataclasses.replace(step, inputs=tuple(inputs), output=output))
        return DpuGraph(self.program.name, tuple(self.inputs.values()), tuple(renamed.values()), tuple(steps))


def _undo_amds_storage(convolution: xmodel.Op, arguments: dict[str, list[Tensor]]) -> None:
    """What AMD's constant region holds is not always what the graph says of it."""
    (image,), (weights,) = arguments["input"], arguments["weights"]
    if (kind := CONVOLUTIONS.get(convolution.type.removesuffix("-fix"))) and kind.is_transposed:
        arguments["weights"] = [_in_kernel_order(weights, pair(convolution, "stride"))]
    # A bias that is finer than the accumulator is stored coarser, and keeps its old `fix_point`.
    finest = image.position + weights.position + 1
    arguments["bias"] = [
        dataclasses.replace(bias, position=finest) if bias.position > finest else bias
        for bias in arguments.get("bias", ())
    ]


def _in_kernel_order(weights: Tensor, strides: ops.Pair) -> Tensor:
    """A transposed convolution's taps are stored grouped by the phase of the stride that uses them."""
    assert weights.data is not None
    count, rows, columns, channels = weights.shape
    row, column = np.divmod(np.arange(rows * columns), columns)
    stored_order = np.lexsort((column % strides[1], row % strides[0]))
    taps = weights.data.reshape(count, rows * columns, channels)[:, np.argsort(stored_order)]
    return dataclasses.replace(weights, data=taps.reshape(weights.shape))
