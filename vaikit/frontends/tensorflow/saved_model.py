"""Reads a SavedModel without loading it: its restore and init functions are code from the file, and never run."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

from vaikit.errors import ModelError
from vaikit.frontends.explanations import NONSENSE, explained
from vaikit.frontends.options import ReadOptions, check_names
from vaikit.frontends.tensorflow import graph_def
from vaikit.frontends.tensorflow.nodes import Endpoint, TfNode
from vaikit.frontends.tensorflow.program import VARIABLES, WRITES, build_program
from vaikit.frontends.tensorflow.source import PrunedGraph, listing, select
from vaikit.ir.limits import check_tensor_size, check_weight_bytes
from vaikit.ir.names import natural_key, suggestion
from vaikit.records import Note

_DEFAULT_SIGNATURE = "serving_default"
_READ_ERRORS = (*NONSENSE, RuntimeError, tf.errors.OpError)


def read_saved_model(path: Path, options: ReadOptions) -> PrunedGraph:
    if path.is_dir():
        path = path / ("saved_model.pb" if (path / "saved_model.pb").exists() else "saved_model.pbtxt")
    meta_graphs = graph_def.parse(path, saved_model_pb2.SavedModel()).meta_graphs
    if not meta_graphs:
        raise ModelError(f"{path} holds no graph. Save the model again.")
    meta = next((meta for meta in meta_graphs if "serve" in meta.meta_info_def.tags), meta_graphs[0])
    graph_def.complete_attributes(meta.graph_def)
    source = _select_signature(meta, options)
    needed = [node.name for node in source.graph.node if node.op in VARIABLES]
    if needed:
        source.variables = _read_variables(path.parent / "variables" / "variables", _checkpoint_keys(meta), needed)
    return source


def _in_natural_order(tensors: Any) -> dict[str, str]:
    """A signature keeps no order."""
    names = sorted(tensors, key=natural_key)
    for name in names:
        if not tensors[name].name:
            raise ModelError(f"{name!r} is a sparse or ragged tensor. Save a signature of dense tensors.")
    return {name: tensors[name].name for name in names}


def _select_signature(meta: Any, options: ReadOptions) -> PrunedGraph:
    """`--outputs` may name a signature, some of its outputs, or tensors of the graph."""
    names = sorted(name for name in meta.signature_def if not name.startswith("__"))
    chosen = [name for name in options.outputs if name in names]
    wanted = [name for name in options.outputs if name not in names]
    chosen = chosen or ([_DEFAULT_SIGNATURE] if _DEFAULT_SIGNATURE in names else names)
    if len(chosen) > 1:
        nearest = suggestion(wanted[0], names) if wanted else ""
        raise ModelError(
            f"The SavedModel has several signatures: {', '.join(names)}.{nearest} Choose one with --outputs NAME."
        )
    if not chosen and not wanted:
        raise ModelError(
            "The SavedModel has no signature, so it does not say what to compute. "
            "Save it with tf.saved_model.save(model, path, signatures=...), or with Keras's model.export."
        )
    inputs, outputs = {}, {}
    if chosen:
        signature = meta.signature_def[chosen[0]]
        inputs, outputs = _in_natural_order(signature.inputs), _in_natural_order(signature.outputs)
    known = [*outputs, *names, *(node.name for node in meta.graph_def.node)]
    hint = f"Its outputs are {', '.join(outputs) or 'not named'}, and its signatures are {', '.join(names) or 'none'}."
    tensors = [name for name in wanted if name not in outputs]
    check_names("--outputs", map(graph_def.node_name, tensors), known, "not in the SavedModel", hint)
    source = select(
        meta.graph_def, inputs, {name: outputs.get(name, name) for name in wanted or outputs}, options.inputs
    )
    # Keras 3 stores its one signature twice.
    if others := ", ".join(name for name in names if name not in (*chosen, "serve", _DEFAULT_SIGNATURE)):
        source.notes.append(Note(f"The signature {chosen[0]} was read. --outputs NAME chooses another: {others}."))
    return source


def _checkpoint_keys(meta: Any) -> dict[str, tuple[str, str]]:
    """Returns each variable's key and slice in the checkpoint, found by reading the restore function."""
    restore = graph_def.node_name(meta.saver_def.restore_op_name)
    if not restore:
        return {}
    keys = {}
    for node in build_program(graph_def.pruned(meta.graph_def, [restore]), [], [restore]).main.walk():
        if node.op in WRITES and node.inputs[1].node.op == "RestoreV2":
            restorer, index = node.inputs[1]
            keys[node.inputs[0].node.name] = (_text(restorer.inputs[1], index), _text(restorer.inputs[2], index))
    return keys


def _text(ref: Endpoint, index: int) -> str:
    constant: TfNode = ref.node
    texts = constant.attribute("value").tensor.string_val if constant.op == "Const" else []
    # A tensor may leave out the repeats of its last value.
    return texts[min(index, len(texts) - 1)].decode(errors="replace") if texts else ""


def _read_variables(prefix: Path, keys: dict[str, tuple[str, str]], needed: list[str]) -> dict[str, np.ndarray]:
    missing = [name for name in needed if name not in keys]
    if missing:
        raise ModelError(
            f"The SavedModel stores no value for these variables: {listing(missing)}. "
            "Make them attributes of the saved object, or global variables, and save it again."
        )
    if not prefix.with_suffix(".index").is_file():
        raise ModelError(f"The SavedModel's weights are missing: {prefix}.index does not exist. Copy its whole folder.")
    remedy = "Copy the SavedModel's whole folder again; with Git LFS, run `git lfs pull`."
    with explained(f"The weights in {prefix.parent} are damaged, or belong to another model", remedy, _READ_ERRORS):
        reader = tf.compat.v1.train.NewCheckpointReader(str(prefix.absolute()))
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
        stored = {keys[name][0]: name for name in needed}
        for key, name in stored.items():
            check_tensor_size(f"Variable {name!r}", shapes[key])
        check_weight_bytes(sum(int(np.prod(shapes[key])) * dtypes[key].size for key in stored))
        values = {key: np.asarray(reader.get_tensor(key)) for key in stored}
        return {name: _sliced(values[keys[name][0]], keys[name][1]) for name in needed}


def _sliced(value: np.ndarray, specification: str) -> np.ndarray:
    """A part of a partitioned variable is written as the full shape, then "start,length" or "-" for each axis."""
    if not specification:
        return value
    axes = []
    for axis in specification.split()[-1].split(":"):
        start, _, length = axis.partition(",")
        axes.append(slice(int(start), int(start) + int(length)) if length else slice(None))
    return value[tuple(axes)]
