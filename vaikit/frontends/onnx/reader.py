"""Orders the steps of reading, and makes the model's edges: where it is cut, and the interface that its user sees."""

import copy
import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.edges import own_value, port_of
from vaikit.frontends.onnx.importer import Importer
from vaikit.frontends.onnx.inputs import DeclaredInput, resolve_inputs
from vaikit.frontends.onnx.loading import Weights
from vaikit.frontends.onnx.runnable import check_runnable, check_shapes
from vaikit.frontends.options import ReadOptions, check_names
from vaikit.ir.analysis.batches import BatchVerdict, follow_batch, mixing_notes
from vaikit.ir.analysis.facts import Fact, stated_fact
from vaikit.ir.interface import Interface, Port, set_interface
from vaikit.ir.metadata import layers_of
from vaikit.ir.names import UniqueNames, make_names_unique
from vaikit.ir.nodes import DOMAIN
from vaikit.records import Note

_PORT_TYPES = frozenset(
    ["bool", "float16", "float32", "float64", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))]
)


class OnnxReader:
    def __init__(self, source: ir.Model, path: Path, options: ReadOptions) -> None:
        self._source, self._name = source, path.stem
        self._options = options = options.with_whole_names(self._by_name())
        self._weights = Weights(path)
        self._outputs = list(dict.fromkeys(self._find("--outputs", options.outputs) or source.graph.outputs))

    def read(self, pairs: Collection[str] = ()) -> tuple[ir.Model, list[Note]]:
        """The ports that `pairs` names are complex, with their parts on a last axis. ONNX itself cannot say so."""
        inputs = resolve_inputs(self._declared_inputs(), self._options)
        importer = self._import(inputs, open_batch=False)
        check_names("--bind", self._options.bindings, importer.bindable, "no node or operator of the model")
        model = self._finish(importer)
        check_runnable(model.graph, importer.builder.facts, importer.unsupported)
        _check_ports(model.graph)
        check_shapes(model.graph, importer.builder.facts, bool(self._options.shapes))

        batched, verdict, notes = _batching(model.graph, inputs)
        stated = {each.name: each.dtype for each in inputs}
        ports = [_port(value, stated[str(value.name)], batched, pairs) for value in model.graph.inputs]
        results = zip(model.graph.outputs, self._outputs, strict=True)
        outputs = [_port(value, old.dtype, verdict.outputs, pairs) for value, old in results]
        set_interface(model, Interface(tuple(ports), tuple(outputs), independent_samples=verdict.independent))
        return model, [*notes, *_foreign_operators(model)]

    def _by_name(self) -> dict[str, ir.Value]:
        """Tensors go by their own names, or by those of the nodes that make them."""
        graph = self._source.graph
        known = {node.name: node.outputs[0] for node in graph if node.name and node.outputs}
        made = (value for node in graph for value in node.outputs)
        return known | {value.name: value for value in (*graph.inputs, *made) if value.name}

    def _find(self, flag: str, names: Sequence[str]) -> list[ir.Value]:
        known = self._by_name()
        check_names(flag, names, known, "no tensor or node of the model")
        return [known[name] for name in names]

    def _declared_inputs(self) -> dict[ir.Value, Fact]:
        """Old files list their weights among the inputs. The shapes at --inputs take an import of the whole to tell."""
        declared = {value: stated_fact(value) for value in self._source.graph.inputs if value.const_value is None}
        cuts = [value for value in self._find("--inputs", self._options.inputs) if value not in declared]
        if cuts:
            whole = self._import(resolve_inputs(declared, ReadOptions()), open_batch=True)
            for value in cuts:
                fact = whole.builder.facts[whole.imported(value)]
                declared[value] = dataclasses.replace(fact, type=fact.type or ir.TensorType(ir.DataType.FLOAT))
        return declared

    def _import(self, inputs: Sequence[DeclaredInput], *, open_batch: bool) -> Importer:
        importer = Importer(self._source, self._weights, self._options.bindings)
        importer.run(inputs, open_batch=open_batch)
        return importer

    def _finish(self, importer: Importer) -> ir.Model:
        builder, graph, outputs = importer.builder, importer.builder.main, list[ir.Value]()
        names = UniqueNames(str(value.name) for value in graph.inputs)
        for old in self._outputs:
            builder.layer = str(old.name)
            value = own_value(builder, importer.imported(old), outputs)
            value.name = names.claim(old.name or "output")
            outputs.append(value)
        model = builder.finish(self._name, [], outputs)
        if self._options.inputs or self._options.outputs:
            for value in [value for value in graph.inputs if not value.uses()]:
                graph.inputs.remove(value)
        for node in graph:
            for value in node.outputs:
                builder.facts.state(value)
        # A Python node cuts a body into several sessions, and each must know the types of its inputs.
        for value in (value for body in graph.subgraphs() for node in body for value in node.outputs):
            value.type = value.type or copy.copy(builder.facts[value].type)
        make_names_unique(graph)
        return model


def _batching(graph: ir.Graph, inputs: Sequence[DeclaredInput]) -> tuple[set[str], BatchVerdict, list[Note]]:
    """Finds the inputs whose axis 0 counts samples, which ONNX does not say, and what becomes of those samples."""
    shapes = {str(value.name): value.shape for value in graph.inputs}
    if names := {each.name for each in inputs if each.batch_axis == 0 and each.name in shapes}:
        verdict = follow_batch(graph, names, is_open=True)
        return names, verdict, mixing_notes(verdict)
    # The file fixes every size, so the batch is whatever the first input with several axes starts with.
    size = next((shape[0] for shape in shapes.values() if shape and len(shape) > 1), None)
    if isinstance(size, int) and size > 0:
        names = {name for name, shape in shapes.items() if shape and shape[0] == size and (len(shape) > 1 or size > 1)}
    verdict = follow_batch(graph, names)
    return (names, verdict, []) if verdict.independent or size == 1 else (set(), BatchVerdict(), [])


def _check_ports(graph: ir.Graph) -> None:
    for flag, values in (("--inputs", graph.inputs), ("--outputs", graph.outputs)):
        for value in values:
            kind = value.type or ir.TensorType(ir.DataType.FLOAT)
            if not isinstance(kind, ir.TensorType) or kind.dtype.numpy().name not in _PORT_TYPES:
                raise ModelError(
                    f"{value.name!r} is not a tensor of real numbers, but {str(kind).lower()}. "
                    f"Cut the model elsewhere, with {flag}."
                )


def _port(value: ir.Value, stated: ir.DataType | None, batched: Collection[str], pairs: Collection[str]) -> Port:
    """The graph computes in float32, but the user's model may take or give another width."""
    dtype = value.dtype or ir.DataType.FLOAT
    if dtype == ir.DataType.FLOAT and stated in (ir.DataType.FLOAT16, ir.DataType.DOUBLE):
        dtype = stated
    return port_of(value, "complex64" if value.name in pairs else dtype.numpy().name, value.name in batched)


def _foreign_operators(model: ir.Model) -> list[Note]:
    foreign = [node for node in model.graph.all_nodes() if node.domain not in ("", DOMAIN, "ai.onnx.ml")]
    if not foreign:
        return []
    kinds = ", ".join(sorted({node.op_type for node in foreign}))
    text = (
        f"The model has operators of onnxruntime's own ({kinds}), first at {layers_of(foreign[0])[0]!r}. They run on "
        "the CPU, if the board's onnxruntime has them. The model as it was before onnxruntime optimized or "
        "quantized it can put more on the DPU."
    )
    return [Note(text, "warning")]
