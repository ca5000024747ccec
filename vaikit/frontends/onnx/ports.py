"""The model's edges: where it is cut, the shapes of its inputs, and the interface that its user sees."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.limits import check_tensor_size
from vaikit.frontends.onnx.importer import Importer
from vaikit.frontends.onnx.runnable import check_runnable, check_shapes
from vaikit.frontends.onnx.samples import Samples, try_samples
from vaikit.frontends.options import Dims, ReadOptions, resolve_shapes
from vaikit.ir.interface import Interface, Port, set_interface
from vaikit.ir.names import UniqueNames, make_names_unique, suggestion
from vaikit.ir.nodes import DOMAIN, IR_VERSION, layers_of, opset_of
from vaikit.records import Note
from vaikit.transforms.simplify import remove_dead_nodes
from vaikit.transforms.simplify.facts import Fact, stated_fact

_BATCH = "batch"
_NAMES_A_LENGTH = re.compile("seq|time|length|frame|token", re.IGNORECASE)
_PORT_TYPES = {
    "float16",
    "float32",
    "float64",
    "bool",
    *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)),
}


@dataclasses.dataclass(frozen=True)
class _Input:
    source: ir.Value
    dtype: ir.DataType
    shape: Dims | None
    batch_axes: tuple[int, ...]
    """Those that the file leaves open, and that count samples."""

    def open_shape(self) -> ir.Shape | None:
        """With the batch unknown, as trial runs need it."""
        if self.shape is None:
            return None
        return ir.Shape(_BATCH if axis in self.batch_axes else size for axis, size in enumerate(self._named()))

    def final_shape(self) -> ir.Shape | None:
        return None if self.shape is None else ir.Shape(self._named())

    def _named(self) -> list[int | str]:
        """Exporters reuse names for sizes that differ, so each unknown size gets its own."""
        return [f"{self.source.name}:{axis}" if size is None else size for axis, size in enumerate(self.shape or ())]


def convert_model(source: ir.Model, path: Path, options: ReadOptions) -> tuple[ir.Model, list[Note]]:
    wanted = list(dict.fromkeys(_find(source.graph, "--outputs", options.outputs) or source.graph.outputs))
    inputs = _inputs(_declared_inputs(source, path, options), options)
    importer = Importer(source, path, options.bindings)
    values = _run(importer, inputs)
    _check_bindings(source, importer, options)
    graph = importer.builder.main
    _publish(importer, wanted)
    remove_dead_nodes(graph)
    if options.inputs or options.outputs:
        _remove_unused_inputs(graph, values)
    make_names_unique(graph)
    graph.opset_imports.update({node.domain: opset_of(node.domain) for node in graph.all_nodes()})
    model = ir.Model(graph, ir_version=IR_VERSION)
    check_runnable(graph, importer.builder.facts, importer.unsupported)

    batches = {value: (each.shape or [None])[0] for value, each in values.items() if 0 in each.batch_axes}
    samples = try_samples(model, batches)
    for value, each in values.items():
        value.shape = each.final_shape()
    check_shapes(graph, bool(options.shapes))
    outputs = {value: old.dtype for value, old in zip(graph.outputs, wanted, strict=True)}
    set_interface(model, _interface(values, outputs, samples))
    return model, _notes(model, samples)


def _find(graph: ir.Graph, flag: str, names: Sequence[str]) -> list[ir.Value]:
    """Tensors by their own names, or by those of the nodes that make them."""
    known = {node.name: node.outputs[0] for node in graph if node.name and node.outputs} if names else {}
    made = (value for node in graph for value in node.outputs)
    known |= {value.name: value for value in (*graph.inputs, *made) if value.name}
    for name in names:
        if name not in known:
            raise ModelError(
                f"{flag} names {name!r}, which is no tensor or node of the model.{suggestion(name, known)}"
            )
    return [known[name] for name in names]


def _declared_inputs(source: ir.Model, path: Path, options: ReadOptions) -> dict[ir.Value, Fact]:
    """Old files list their weights among the inputs. What the tensors of --inputs are like takes an import to tell."""
    own = {value: stated_fact(value) for value in source.graph.inputs if value.const_value is None}
    cuts = [value for value in _find(source.graph, "--inputs", options.inputs) if value not in own]
    if not cuts:
        return own
    whole = Importer(source, path, options.bindings)
    _run(whole, _inputs(own, ReadOptions()))
    found = {value: whole.builder.facts[whole.imported(value)] for value in cuts}
    return own | {
        value: Fact(fact.type or ir.TensorType(ir.DataType.FLOAT), fact.dims) for value, fact in found.items()
    }


def _inputs(declared: Mapping[ir.Value, Fact], options: ReadOptions) -> list[_Input]:
    sizes = {str(value.name): _sizes(fact) for value, fact in declared.items()}
    resolved = resolve_shapes(sizes, options)
    given = {str(value.name) for value in declared if value.name in options.shapes or "" in options.shapes}
    batch_axes = _batch_axes(declared)
    shared = _shared_sizes(
        [(fact, resolved[str(value.name)]) for value, fact in declared.items() if value.name in given]
    )
    inputs = []
    for value, fact in declared.items():
        shape = resolved[str(value.name)]
        if fact.dims is not None and value.name not in given:
            shape = tuple(
                size if isinstance(size, int) else shared.get(size, 1 if axis in batch_axes[value] else None)
                for axis, size in enumerate(fact.dims)
            )
        if not isinstance(fact.type, ir.TensorType):
            raise ModelError(f"Input {value.name!r} is not a tensor. Start after it, with --inputs TENSOR.")
        inputs.append(_Input(value, fact.type.dtype, shape, batch_axes[value]))
    return inputs


def _sizes(fact: Fact) -> Dims | None:
    return None if fact.dims is None else tuple(size if isinstance(size, int) else None for size in fact.dims)


def _shared_sizes(given: Sequence[tuple[Fact, Dims | None]]) -> dict[str | None, int | None]:
    """What --shape says of a named size holds for the other inputs too, as for token ids and their mask."""
    pairs = {
        (name, size)
        for fact, shape in given
        for name, size in zip(fact.dims or (), shape or (), strict=False)
        if isinstance(name, str) and (fact.dims or ()).count(name) == 1
    }
    uses = Counter(name for name, _ in pairs)
    return {name: size for name, size in pairs if uses[name] == 1}


def _batch_axes(declared: Mapping[ir.Value, Fact]) -> dict[ir.Value, tuple[int, ...]]:
    """Axis 0, unless its name or the lack of other axes shows it to be a length; or an axis that is called a batch."""
    only_vectors = all(len(fact.dims or ()) < 2 for fact in declared.values())
    result = {}
    for value, fact in declared.items():
        unknown = {axis: size or "" for axis, size in enumerate(fact.dims or ()) if not isinstance(size, int)}
        named = [axis for axis, name in unknown.items() if _BATCH in name.lower()]
        is_batch = 0 in unknown and not only_vectors and not _NAMES_A_LENGTH.search(unknown[0])
        result[value] = (0,) if fact.dims is None else tuple(named[:1] or [0] * is_batch)
    return result


def _run(importer: Importer, inputs: Sequence[_Input]) -> dict[ir.Value, _Input]:
    values = {
        ir.Value(name=each.source.name, type=ir.TensorType(importer.dtype(each.dtype)), shape=each.open_shape()): each
        for each in inputs
    }
    importer.run({each.source: value for value, each in values.items()})
    return values


def _check_bindings(source: ir.Model, importer: Importer, options: ReadOptions) -> None:
    for name in options.bindings:
        if name not in importer.bound:
            known = [each for node in source.graph.all_nodes() for each in (node.name, node.op_type) if each]
            raise ModelError(
                f"--bind names {name!r}, which is no node or operator of the model.{suggestion(name, known)}"
            )


def _publish(importer: Importer, wanted: Sequence[ir.Value]) -> None:
    """An output must be a node's own value, with a name that no other port has."""
    graph = importer.builder.main
    names = UniqueNames(str(value.name) for value in graph.inputs)
    for old in wanted:
        value = importer.imported(old)
        if value.producer() is None or value.is_graph_output():
            importer.builder.layers = (str(old.name),)
            value = importer.builder.op("Identity", value)
        value.name = names.claim(old.name or "output")
        graph.outputs.append(value)


def _remove_unused_inputs(graph: ir.Graph, values: dict[ir.Value, _Input]) -> None:
    for value in [value for value in values if not value.uses()]:
        graph.inputs.remove(value)
        del values[value]


def _interface(
    inputs: Mapping[ir.Value, _Input], outputs: Mapping[ir.Value, ir.DataType | None], samples: Samples
) -> Interface:
    def port(value: ir.Value, stated: ir.DataType | None, flag: str) -> Port:
        dtype = stated if value.dtype == ir.DataType.FLOAT and stated and stated.is_floating_point() else value.dtype
        name = "float32" if dtype in (None, ir.DataType.BFLOAT16) else dtype.numpy().name  # type: ignore[union-attr]
        if name not in _PORT_TYPES or not isinstance(value.type, ir.TensorType | None):
            raise ModelError(f"{value.name!r} is not a tensor of real numbers. Cut the model elsewhere, with {flag}.")
        shape = _sizes(stated_fact(value))
        check_tensor_size(f"Tensor {value.name!r}", shape or ())
        return Port(str(value.name), name, shape, value in samples.batched)

    return Interface(
        tuple(port(value, each.dtype, "--inputs") for value, each in inputs.items()),
        tuple(port(value, dtype, "--outputs") for value, dtype in outputs.items()),
        independent_samples=samples.independent,
    )


def _notes(model: ir.Model, samples: Samples) -> list[Note]:
    notes = [Note(samples.remark)] if samples.remark else []
    foreign = [node for node in model.graph.all_nodes() if node.domain not in ("", DOMAIN, "ai.onnx.ml")]
    if foreign:
        kinds = ", ".join(sorted({node.op_type for node in foreign}))
        notes.append(
            Note(
                f"The model has operators of onnxruntime's own ({kinds}), first at {layers_of(foreign[0])[0]!r}. They "
                "run on the CPU, if the board's onnxruntime has them. The model as it was before onnxruntime "
                "optimized it can put more on the DPU.",
                "warning",
            )
        )
    return notes
