"""Finds a model's inputs as its file declares them, and the shapes that they are compiled for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from vaikit.errors import ModelError
from vaikit.frontends.advice import binding_flag, shape_flag
from vaikit.frontends.options import Dims, ReadOptions, resolve_shapes
from vaikit.frontends.tensorflow import graph_def
from vaikit.frontends.tensorflow.naming import title
from vaikit.frontends.tensorflow.nodes import TfNode
from vaikit.frontends.tensorflow.source import PrunedGraph
from vaikit.records import Note

_PLACEHOLDERS = ("Placeholder", "PlaceholderWithDefault")
_USUAL_SAMPLE_RATE = 16000
# Until this version, a placeholder of unknown shape was written as a scalar.
_LAST_AMBIGUOUS_VERSION = 21


@dataclass(frozen=True)
class TfInput:
    name: str
    placeholder: str
    dtype: Any
    declared: Dims | None
    shape: Dims = ()
    """The model is compiled for this shape."""
    sample_rate: int | None = None
    """It is set for a WAV file, which the model now takes as (1, samples, channels)."""
    is_guessed_scalar: bool = False
    """Its rank is unknown. Beside other inputs, such a one is most often a setting, as a dropout rate is."""

    @property
    def may_vary_in_batch(self) -> bool:
        return bool(self.shape) and (self.declared is None or self.declared[0] is None)


def fix_constants(source: PrunedGraph, bindings: Mapping[str, str]) -> dict[str, str]:
    """Applies each `--bind INPUT=NUMBER`, and gives the other bindings."""
    nodes, others = {node.name: node for node in source.graph.node}, {}
    for name, text in bindings.items():
        node, number = nodes.get(source.inputs.get(name, name.removesuffix(":0"))), _number(text)
        if number is None or node is None or node.op not in _PLACEHOLDERS or node.attr["dtype"].type == tf.string:
            others[name] = text
            continue
        dtype = tf.as_dtype(node.attr["dtype"].type)
        value = np.full([size or 1 for size in graph_def.dims_of(node.attr["shape"].shape) or ()], number)
        if not dtype.is_floating and np.any(value.astype(dtype.as_numpy_dtype) != value):
            raise ModelError(f"--bind {name}={text}: that input takes {dtype.name}. Give a value of that type.")
        graph_def.make_constant(node, value.astype(dtype.as_numpy_dtype))
        source.inputs = {port: held for port, held in source.inputs.items() if held != node.name}
    if not source.inputs:
        raise ModelError("--bind gives a number for every input, so the model has none left. Bind only its settings.")
    return others


def _number(text: str) -> float | None:
    try:
        number = float({"true": "1", "false": "0"}.get(text.lower(), text))
    except ValueError:
        return None
    return number if abs(number) < 2**53 else None


def declared_inputs(source: PrunedGraph, nodes: Sequence[TfNode], bindings: dict[str, str]) -> list[TfInput]:
    """Takes the sample rates out of `bindings`. Inputs that hold no numbers are left as they are."""
    definitions = {node.name: node for node in source.graph.node}
    decoders = {_file_input(node): node for node in nodes if node.op == "DecodeWav"}
    inputs = []
    for name, placeholder in source.inputs.items():
        attributes = definitions[placeholder].attr
        dims = graph_def.dims_of(attributes["shape"].shape)
        if placeholder in decoders:
            inputs.append(_recording(source, name, decoders[placeholder], bindings))
            continue
        if dims == () and 0 < source.graph.versions.producer <= _LAST_AMBIGUOUS_VERSION:
            dims = None
        inputs.append(TfInput(name, placeholder, tf.as_dtype(attributes["dtype"].type), dims))
    return inputs


def _file_input(decoder: TfNode) -> str:
    node = decoder.inputs[0].node
    return node.inputs[0].node.name if node.op == "ReadFile" else node.name


def _recording(source: PrunedGraph, port: str, decoder: TfNode, bindings: dict[str, str]) -> TfInput:
    name = title(decoder) if port == source.inputs[port] else port
    given = bindings.pop(name, None)
    if given is not None and not (given.isdecimal() and 0 < int(given) < 2**24):
        raise ModelError(f"--bind {name}={given}: give that recording's sample rate in hertz, as in {name}=8000.")
    text = f"The graph decoded a WAV file. It now takes the samples as {name!r}: floats in -1..1, channels last."
    if given is None and 1 in (decoder.used or ()):
        text += f" Their rate is taken to be {_USUAL_SAMPLE_RATE} Hz; {binding_flag(name, 'RATE')} changes that."
    source.notes.append(Note(text))
    samples, channels = (decoder.attribute(f"desired_{what}").i for what in ("samples", "channels"))
    dims = (1, samples if samples > 0 else None, channels if channels > 0 else None)
    return TfInput(name, source.inputs[port], tf.float32, dims, sample_rate=int(given or _USUAL_SAMPLE_RATE))


def with_shapes(inputs: Sequence[TfInput], options: ReadOptions) -> tuple[list[TfInput], list[TfInput]]:
    """Returns the inputs with each unknown batch fixed, and with it left unknown.

    One given batch holds for all of them.
    """
    shapes = resolve_shapes({each.name: each.declared for each in inputs}, options)
    if all(shape is None for shape in shapes.values()):
        raise unknown_ranks(list(shapes))
    given = [each for each in inputs if each.name in options.shapes or "" in options.shapes]
    batches = {(shapes[each.name] or [1])[0] for each in given if each.declared is None or each.declared[:1] == (None,)}
    batch = batches.pop() if len(batches) == 1 else 1
    fixed, free = [], []
    for each in inputs:
        shape = shapes[each.name] or ()
        resolved = replace(each, shape=shape, is_guessed_scalar=shapes[each.name] is None)
        is_open = each not in given and (each.declared or ())[:1] == (None,)
        fixed.append(replace(resolved, shape=(batch, *shape[1:])) if is_open else resolved)
        free.append(replace(resolved, shape=(None, *shape[1:])) if is_open else resolved)
    return fixed, free


def unknown_ranks(names: Sequence[str]) -> ModelError:
    flags = " ".join(shape_flag(name) for name in names)
    return ModelError(f"The graph does not record the rank of {', '.join(map(repr, names))}. Give every size: {flags}")
