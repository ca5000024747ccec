"""Reads whatever the user names as MODEL: a float or quantized model, a compiled xmodel, or an earlier deployment."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from vaikit import vitis, xmodel
from vaikit.compiler.options import Options, as_name, default_name
from vaikit.compiler.variant import History, Variant, has_history, history_of
from vaikit.deployment.host import load_graph
from vaikit.deployment.manifest import listed_files, read_manifest, xmodel_names
from vaikit.errors import ModelError
from vaikit.frontends import Format, detect_format, read_model
from vaikit.frontends.bindings import python_node
from vaikit.ir.circuits import has_circuit
from vaikit.ir.memory import release_garbage
from vaikit.ir.nodes import is_python
from vaikit.records import Note, Progress


@dataclass
class Source:
    variants: list[Variant]
    """The shortest is first. A compiled xmodel has none, since its model depends on the new target."""
    compiled_xmodel: xmodel.Graph | None = None
    pad: bool = False
    may_run: bool = True
    """This is False where running the model would run code that the user has neither named nor trusted."""
    notes: tuple[Note, ...] = ()

    @property
    def is_finished(self) -> bool:
        return all(variant.is_finished for variant in self.variants)


def source_name(source: Any, options: Options) -> str:
    if options.name:
        return options.name
    return as_name(read_manifest(Path(source))["name"]) if _is_deployment(source) else default_name(source)


def read_source(source: Any, options: Options, progress: Progress) -> Source:
    progress("Reading the model", 0, 1)
    if _is_deployment(source):
        found = _read_deployment(Path(source), options)
    elif isinstance(source, str | os.PathLike) and detect_format(source) is Format.XMODEL:
        found = _read_xmodel(Path(source), options)
    else:
        found = _read_variants(source, options)
    for index, variant in enumerate(found.variants):
        variant.suffix = f"_shape{index}" if len(found.variants) > 1 else ""
    if found.is_finished:
        _check_options(found, options)
    progress("Reading the model", 1, 1)
    return found


def _is_deployment(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and listed_files(Path(source)) is not None


def _read_variants(source: Any, options: Options) -> Source:
    variants = []
    for reading in options.variants():
        model, notes = read_model(source, reading)
        release_garbage(model)
        if has_history(model):
            return Source([Variant(model, None, history_of(model, source), is_finished=True)], notes=tuple(notes))
        variants.append(_imported(model, notes))
    return Source(variants)


def _imported(model: ir.Model, notes: list[Note]) -> Variant:
    return Variant(model, model, History(notes=tuple(notes)))


def _read_xmodel(path: Path, options: Options) -> Source:
    graph = xmodel.read_xmodel(path)
    if vitis.has_dpu_code(graph):
        return Source([], graph)
    if options.shapes or options.inputs or options.outputs:
        raise ModelError(f"{path} is an xmodel, whose ends are fixed. Leave out --shape, --inputs and --outputs.")
    return Source([_imported(vitis.read_quantized(graph, bindings=options.bind, python_node=python_node), [])])


def _read_deployment(folder: Path, options: Options) -> Source:
    if options.bind:
        raise ModelError(f"{folder} keeps the functions that were bound. To change them, compile the original model.")
    manifest = read_manifest(folder)
    variants = []
    for entry in manifest["variants"]:
        model, imported, rewritten = (
            load_graph(folder, entry, kind) if entry[f"{kind}_graph"] else None
            for kind in ("quantized", "float", "rewritten")
        )
        assert model is not None
        history = history_of(model, folder / entry["quantized_graph"])
        variants.append(
            Variant(model, imported, history, rewritten, is_finished=True, xmodel_names=xmodel_names(entry))
        )
    has_code = any(is_python(node) for variant in variants for node in variant.model.graph.all_nodes())
    return Source(variants, pad=manifest["pad"], may_run=options.trust or not has_code)


def _has_circuits(variant: Variant) -> bool:
    return any(has_circuit(value) for node in variant.model.graph.all_nodes() for value in node.outputs)


def _check_options(source: Source, options: Options) -> None:
    """A finished model may be given the flags that it was made with, but no others that would change it."""
    history = source.variants[-1].history if source.variants else History()
    given = {
        "--shape": options.shapes,
        "--inputs": options.inputs,
        "--outputs": options.outputs,
        "--approximate": options.approximate and not history.approximate,
        "--placement": options.placement not in ("fastest", history.placement),
        "--exact-activations": options.exact_activations and any(map(_has_circuits, source.variants)),
        "--cpu": set(options.cpu) - set(history.cpu_layers),
    }
    if flags := [flag for flag, value in given.items() if value]:
        raise ModelError(
            f"The model is already partitioned and quantized, so {' and '.join(flags)} can change nothing. "
            "Leave that out, or compile from the float model."
        )
    if options.calib is not None:
        source.notes += (Note("--calib was not used: the model is already quantized.", "warning"),)
