"""Orders the steps: read the graph, choose its shapes, convert it, check it, and describe its interface."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import tensorflow as tf

from vaikit.errors import ModelError
from vaikit.frontends.agreement import COARSE_TOLERANCE, TOLERANCE, draws_random_numbers
from vaikit.frontends.edges import port_of
from vaikit.frontends.formats import Format, detect_format
from vaikit.frontends.options import Dims, ReadOptions
from vaikit.frontends.tensorflow import graph_def
from vaikit.frontends.tensorflow.bound import assign_bindings
from vaikit.frontends.tensorflow.check import check
from vaikit.frontends.tensorflow.conversion import Converted, convert
from vaikit.frontends.tensorflow.inputs import TfInput, declared_inputs, fix_constants, unknown_ranks, with_shapes
from vaikit.frontends.tensorflow.naming import assign_layers, title
from vaikit.frontends.tensorflow.operators.layers import FAKE_QUANTIZERS, SYMMETRIC_QUANTIZERS
from vaikit.frontends.tensorflow.probes import ReferenceRun, find_probe
from vaikit.frontends.tensorflow.program import Program
from vaikit.frontends.tensorflow.reference import InvalidGraphError, NoAnswerError, TensorFlowReference
from vaikit.frontends.tensorflow.saved_model import read_saved_model
from vaikit.frontends.tensorflow.source import PrunedGraph, listing, read_frozen, trace_function
from vaikit.ir.analysis.batches import BatchVerdict, follow_batch, mixing_notes
from vaikit.ir.interface import Interface, Port, set_interface
from vaikit.ir.nodes import numpy_type
from vaikit.records import Note

# For one run in TensorFlow. The converted model, which runs on one thread, gets three times as long.
TIME_LIMIT_SECONDS = 30.0


@dataclass(frozen=True)
class _Attempt:
    """An attempt holds a conversion, and what TensorFlow gives for the same shapes."""

    converted: Converted
    probe: ReferenceRun | None
    obstacle: str = ""
    """This says why there is no probe."""
    batched: Collection[str] = ()
    """Axis 0 of these inputs counts samples."""
    verdict: BatchVerdict = field(default_factory=BatchVerdict)


def _attempt(source: PrunedGraph, inputs: Sequence[TfInput]) -> _Attempt:
    converted = convert(source, inputs)
    try:
        with TensorFlowReference(source, inputs, converted.signatures, TIME_LIMIT_SECONDS) as reference:
            probe = find_probe(reference, inputs)
            check(converted, reference, probe, _tolerance(source.program), 3 * TIME_LIMIT_SECONDS)
            return _Attempt(converted, probe)
    except NoAnswerError as error:
        return _Attempt(converted, None, str(error))
    except InvalidGraphError as error:
        raise ModelError(
            f"TensorFlow itself refuses this graph: {error}. Freezing often breaks loops and conditionals that "
            "read variables. Give the SavedModel instead."
        ) from error


def _choose(source: PrunedGraph, fixed: list[TfInput], free: list[TfInput]) -> _Attempt:
    """An unknown axis 0 becomes a fixed batch, unless it proves to be something else, such as time."""
    if fixed == free:
        return _with_verdict(source, _attempt(source, fixed))
    try:
        first = _with_verdict(source, _attempt(source, fixed))
    except ModelError:
        with contextlib.suppress(ModelError):
            return _attempt(source, free)
        raise
    if _is_batch(source, first, free):
        return first
    with contextlib.suppress(ModelError):
        second = _attempt(source, free)
        if second.probe or not first.converted.has_work_for_dpu:
            return second
    return first


def _with_verdict(source: PrunedGraph, attempt: _Attempt) -> _Attempt:
    """Finds the inputs whose axis 0 counts samples, and whether the samples stay apart."""
    inputs, graph = attempt.converted.inputs, attempt.converted.model.graph
    leading = [each for each in inputs if each.may_vary_in_batch] or [each for each in inputs if len(each.shape) > 1]
    if not leading:
        return attempt
    # An input of lower rank, such as a vector of lengths, has a batch if it starts with the same size.
    size = max(leading, key=lambda each: len(each.shape)).shape[0]
    batched = [each for each in inputs if each.shape[:1] == (size,) and (each in leading or size != 1)]
    names = [each.name for each in batched]
    try:
        if leading[0].may_vary_in_batch:
            # Conversion writes known sizes into constants, so it is done again for an unknown batch.
            opened = [replace(each, shape=(None, *each.shape[1:])) if each in batched else each for each in inputs]
            graph = convert(source, opened, for_proof=True).model.graph
    except ModelError:
        return replace(attempt, batched=names)
    return replace(attempt, batched=names, verdict=follow_batch(graph, names))


def _is_batch(source: PrunedGraph, attempt: _Attempt, free: list[TfInput]) -> bool:
    """Tells whether to keep the attempt, in which an unknown axis 0 is fixed as a batch."""
    if attempt.probe is None:
        return False
    # A size that stays unknown costs nothing where the DPU has nothing to do.
    if not attempt.converted.has_work_for_dpu:
        return attempt.verdict.independent and not any(node.binding for node in source.program.live_nodes())
    # Samples may mix and still be a batch, but an input's only axis is more likely a signal's length.
    has_other_axes = any(len(each.shape) > 1 for each in free if each.shape[:1] == (None,))
    return attempt.verdict.independent or has_other_axes


def _tolerance(program: Program) -> float:
    computed = [node for node in program.live_nodes() if node.inputs and not node.bodies]
    types = [dtype for node in computed for dtype in graph_def.output_types(node.definition)]
    quantizes = any(node.op in FAKE_QUANTIZERS + SYMMETRIC_QUANTIZERS for node in computed)
    return COARSE_TOLERANCE if quantizes or tf.float16 in types or tf.bfloat16 in types else TOLERANCE


def read_file(path: Path, options: ReadOptions) -> tuple[ir.Model, list[Note]]:
    source = (read_saved_model if detect_format(path) is Format.SAVED_MODEL else read_frozen)(path, options)
    specs = fix_constants(source, options.bindings)
    nodes = source.program.live_nodes()
    inputs = declared_inputs(source, nodes, specs)
    assign_bindings(nodes, specs)
    assign_layers(nodes)
    fixed, free = with_shapes(inputs, options)
    scalars = [each.name for each in fixed if each.is_guessed_scalar]
    try:
        attempt = _choose(source, fixed, free)
    except ModelError as error:
        if not scalars:
            raise
        raise ModelError(f"{unknown_ranks(scalars)}\nTaken as scalars, {error}") from error
    if scalars and attempt.probe is None:
        raise unknown_ranks(scalars)
    set_interface(attempt.converted.model, _interface(source, attempt))
    return attempt.converted.model, [*source.notes, *_notes(source.program, attempt, scalars)]


def read_function(
    function: Callable[..., Any], input_specs: Sequence[tuple[Dims, Any]], name: str, for_proof: bool
) -> ir.Model:
    source = trace_function(function, input_specs, name)
    nodes = source.program.live_nodes()
    inputs = [
        TfInput(port, placeholder, tf.as_dtype(dtype), tuple(shape), tuple(shape))
        for (port, placeholder), (shape, dtype) in zip(source.inputs.items(), input_specs, strict=True)
    ]
    assign_bindings(nodes, {})
    for node in nodes:
        node.layer = name
    if for_proof:
        return convert(source, inputs, for_proof=True).model
    converted = _attempt(source, inputs).converted
    if converted.states:
        raise ModelError(f"{name!r} keeps a state in a variable. Pass the state in and out, or give a SavedModel.")
    return converted.model


def _interface(source: PrunedGraph, attempt: _Attempt) -> Interface:
    converted, verdict = attempt.converted, attempt.verdict
    nodes = {node.name: node for node in source.graph.node}
    inputs = [
        Port(each.name, _type_name(each.dtype), each.shape, each.name in attempt.batched) for each in converted.inputs
    ]
    outputs = []
    for tensor, value in zip(source.outputs.values(), converted.model.graph.outputs, strict=False):
        node, _, index = tensor.partition(":")
        types = graph_def.output_types(nodes[node])
        dtype = tf.as_dtype(types[int(index)] if types else numpy_type(value))
        outputs.append(port_of(value, _type_name(dtype), value.name in verdict.outputs))
    return Interface(tuple(inputs), tuple(outputs), converted.states, verdict.independent and not converted.states)


def _type_name(dtype: Any) -> str:
    return "float32" if dtype == tf.bfloat16 else dtype.base_dtype.name


def _notes(program: Program, attempt: _Attempt, scalars: Sequence[str]) -> list[Note]:
    converted, notes = attempt.converted, []
    if assertions := list(dict.fromkeys(map(title, program.assertions))):
        text = f"The model's assertions (tf.debugging) were dropped, so nothing checks them: {listing(assertions)}."
        notes.append(Note(text))
    if scalars:
        notes.append(Note(f"Inputs of unknown rank are taken to be scalars: {listing(scalars)}. --shape changes that."))
    if names := converted.stateful_variables:
        text = f"These variables keep their values from one call to the next, until reset(): {listing(names)}."
        notes.append(Note(text))
    if free := [each.name for each in converted.inputs if each.shape[:1] == (None,)]:
        notes.append(Note(f"Axis 0 does not count independent samples, so it keeps any size in: {listing(free)}."))
    notes += mixing_notes(attempt.verdict)
    if attempt.probe is None:
        text = f"The conversion is unchecked, since TensorFlow gave no answer on trial inputs: {attempt.obstacle}."
        notes.append(Note(f"{text} Compare `vaikit run --on float` with TensorFlow on your own data.", "warning"))
    elif draws_random_numbers(converted.model):
        text = "The model draws random numbers, and onnxruntime's are not TensorFlow's, so its values were not checked."
        notes.append(Note(text, "warning"))
    return notes
