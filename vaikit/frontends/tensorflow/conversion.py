"""Converts a program to ONNX, for one set of input shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from vaikit.errors import ModelError
from vaikit.frontends.tensorflow import graph_def
from vaikit.frontends.tensorflow.failures import refusal
from vaikit.frontends.tensorflow.inputs import TfInput
from vaikit.frontends.tensorflow.interpreter import Interpreter
from vaikit.frontends.tensorflow.lowering import Context, Signatures
from vaikit.frontends.tensorflow.onnx_writer import OnnxWriter
from vaikit.frontends.tensorflow.program import written_variables
from vaikit.frontends.tensorflow.raw_graph import RawGraph, Tensor
from vaikit.frontends.tensorflow.raw_operators import RawOperators
from vaikit.frontends.tensorflow.source import PrunedGraph
from vaikit.frontends.tensorflow.values import Recording, Value, as_complex, from_pairs, is_complex, to_pairs
from vaikit.ir.interface import State
from vaikit.ir.names import UniqueNames
from vaikit.ir.nodes import static_shape

_HEAVY = {"Conv", "ConvTranspose", "MatMul", "Einsum", "MaxPool", "AveragePool"}


@dataclass(frozen=True)
class Converted:
    model: ir.Model
    """The states follow its inputs and its outputs."""
    inputs: Sequence[TfInput]
    states: tuple[State, ...]
    stateful_variables: Sequence[str]
    """The states carry these variables of the user's from one call to the next."""
    signatures: Signatures

    @property
    def has_work_for_dpu(self) -> bool:
        return any(node.op_type in _HEAVY and static_shape(node.outputs[0]) for node in self.model.graph.all_nodes())


def convert(source: PrunedGraph, inputs: Sequence[TfInput], *, for_proof: bool = False) -> Converted:
    """A conversion `for_proof` serves only to show whether the samples of an unknown batch mix."""
    builder, program = RawGraph(), source.program
    context = Context(builder, RawOperators(builder), dict(source.variables))
    nodes = {node.name: node for node in program.main.nodes}
    given = {}
    for each in inputs:
        with builder.at(node=nodes.get(each.placeholder)):
            given[each.placeholder] = _add_input(builder, each)
            if for_proof and builder.batch_size is None and each.shape[:1] == (None,):
                builder.batch_size = tf.shape(builder.main.inputs[-1])[0]
    carried = {}
    for name in written_variables([program.main]):
        with builder.at(node=nodes.get(name)):
            carried[name] = _Carried(context, name)

    results = Interpreter(context, given).run(program.main)
    for name, ref, value in zip(source.outputs, program.main.results, results, strict=True):
        with builder.at(node=ref.node):
            builder.main.outputs.append(_as_output(builder, name, value))

    names = UniqueNames(each.name for each in inputs)
    output_names = [names.claim(name) for name in source.outputs]
    states, stateful = [], _needed_states(builder, carried)
    for name, variable in stateful.items():
        for suffix, (first, last) in variable.tensors.items():
            states.append(State(names.claim(name + suffix), names.claim(f"{name}{suffix}:next")))
            builder.main.inputs.append(first)
            builder.main.outputs.append(last)
    writer = OnnxWriter(builder, context.spectral)
    model = writer.model(
        [*(each.name for each in inputs), *(state.input for state in states)],
        [*output_names, *(state.output for state in states)],
    )
    if writer.failures:
        raise refusal(writer.failures)
    return Converted(model, inputs, tuple(states), list(stateful), context.signatures)


def _add_input(builder: RawGraph, port: TfInput) -> Value:
    if not graph_def.is_number(port.dtype):
        raise ModelError(
            f"Input {port.name!r} takes {port.dtype.name} values, and vaikit computes only with numbers. Start after "
            "the nodes that decode it, with --inputs NODE --shape NODE=..."
        )
    tensor = builder.placeholder(graph_def.narrowed(port.dtype), [*port.shape, *[2] * port.dtype.is_complex])
    builder.main.inputs.append(tensor)
    if port.sample_rate is not None:
        return Recording(tf.squeeze(tensor, [0]), port.sample_rate)
    return from_pairs(tensor) if port.dtype.is_complex else tensor


def _as_output(builder: RawGraph, name: str, value: Value) -> Tensor:
    if is_complex(value):
        return to_pairs(as_complex(builder, value))
    if not (tf.is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind not in "OSU")):
        raise ModelError(f"Output {name!r} is text or a list, not a tensor of numbers. Choose others with --outputs.")
    return builder.tensor(value)


class _Carried:
    """A variable that the graph changes becomes a state.

    States start as zeros, so a second one, a flag, tells when the variable's stored value still holds.
    """

    def __init__(self, context: Context, name: str) -> None:
        if name not in context.variables:
            raise ModelError(f"The graph assigns to {name!r}, which is no variable with a value. Give the SavedModel.")
        self._context, self._name = context, name
        builder, stored = context.builder, context.variables[name]
        first = _as_output(builder, name, stored)
        self._previous = value = builder.placeholder(first.dtype, first.shape)
        self._started = builder.placeholder(tf.bool, []) if stored.any() else None
        if self._started is not None:
            value = tf.where(self._started, value, first)
        context.variables[name] = from_pairs(value) if is_complex(stored) else value
        self.tensors: dict[str, tuple[Tensor, Tensor]] = {}
        """Each suffix of the variable's name has a state's graph input, and the output that feeds it next time."""

    def finish_if_read(self, needed: set[Any]) -> bool:
        if self.tensors or self._previous.op not in needed:
            return False
        builder = self._context.builder
        with builder.at(node=builder.origin(self._previous.op)[1]):
            last = _as_output(builder, self._name, self._context.variables[self._name])
            if not last.shape.is_compatible_with(self._previous.shape):
                raise ModelError(f"The variable {self._name!r} changes its shape. Pass it in and out of the model.")
            self.tensors[""] = self._previous, tf.reshape(last, self._previous.shape)
            if self._started is not None:
                self.tensors["/started"] = self._started, tf.logical_or(self._started, True)
        return True


def _needed_states(builder: RawGraph, carried: Mapping[str, _Carried]) -> dict[str, _Carried]:
    """Counters and metrics that no output ever sees are left out."""
    while True:
        updates = [last for variable in carried.values() for _, last in variable.tensors.values()]
        needed = builder.needed([*builder.main.outputs, *updates])
        if not sum(variable.finish_if_read(needed) for variable in carried.values()):
            return {name: variable for name, variable in carried.items() if variable.tensors}
