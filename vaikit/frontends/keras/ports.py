"""Makes the model's inputs and outputs, names them, and cuts the model where --inputs and --outputs say."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.advice import shape_flag, start_flags
from vaikit.frontends.edges import own_value, port_of
from vaikit.frontends.keras.call import is_complex, mark_complex
from vaikit.frontends.keras.config import input_shape
from vaikit.frontends.keras.converter import Key, ModelConverter
from vaikit.frontends.keras.network import KerasLayer, LayerGraph, TensorRef, leaves, refs
from vaikit.frontends.options import check_names, resolve_shapes
from vaikit.ir.analysis.batches import BatchVerdict, follow_batch, mixing_notes
from vaikit.ir.builder import dims
from vaikit.ir.interface import Interface, Port, State, set_interface
from vaikit.ir.traversal import reachable


def convert_model(name: str, network: LayerGraph, converter: ModelConverter) -> ir.Model:
    edges = _Edges(network, converter)
    model, interface = edges.convert(name)
    graph = model.graph
    try:
        if edges.open_batches and converter.graph.may_hold_batch_size:
            # Only a graph that was built for an unknown batch shows what becomes of its size.
            fresh = ModelConverter(converter.options, converter.user_code)
            graph = _Edges(network, fresh, edges.open_batches).convert(name)[0].graph
        batched = [port.name for port in interface.inputs if port.batched]
        verdict = follow_batch(graph, batched, is_open=bool(edges.open_batches))
    except ModelError:
        verdict = BatchVerdict()
    converter.notes += mixing_notes(verdict)
    independent = verdict.independent and not interface.states and all(port.batched for port in interface.outputs)
    set_interface(model, dataclasses.replace(interface, independent_samples=independent))
    return model


class _Edges:
    def __init__(self, network: LayerGraph, converter: ModelConverter, left_open: Collection[str] = ()) -> None:
        """Axis 0 of the inputs in `left_open` stays unknown."""
        self.left_open, converter.graph.for_proof = left_open, bool(left_open)
        self.open_batches: list[str] = []
        """In Keras, these inputs take a batch of any size."""
        self.network, self.converter = network, converter
        self.layers = {layer.name: layer for layer in network.layers}
        self.graph, self.options = converter.graph, converter.options.with_whole_names(self.layers)
        self.inputs: dict[ir.Value, Port] = {}
        self.outputs: dict[ir.Value, Port] = {}
        known = [*self.layers, *dict(self._named(network.inputs) + self._named(network.outputs))]
        for flag, names in (("--inputs", self.options.inputs), ("--outputs", self.options.outputs)):
            check_names(flag, names, known, "not a top-level layer of the model")

    def convert(self, name: str) -> tuple[ir.Model, Interface]:
        wanted = self.wanted_outputs()
        values = self.converter.run_model(self.network, self.given_inputs(), [ref for _, ref in wanted], self.cut)
        for (port_name, ref), result in zip(wanted, values, strict=True):
            parts = leaves(result)
            for index, value in enumerate(parts):
                self.add_output(port_name if len(parts) == 1 else f"{port_name}_{index}", value, ref)
        return self.finish(name)

    @staticmethod
    def _named(nest: Any) -> list[tuple[str, TensorRef]]:
        """A dict's tensors go by its keys, and any others by their layers."""
        keys = {ref: key for key, ref in nest.items() if isinstance(ref, TensorRef)} if isinstance(nest, dict) else {}
        return [(keys.get(ref, ref.layer), ref) for ref in refs(nest)]

    def wanted_outputs(self) -> list[tuple[str, TensorRef]]:
        own = self._named(self.network.outputs)
        if not own:
            raise ModelError("The model has no outputs. The file is damaged: save the model again.")
        return [(name, dict(own).get(name, TensorRef(name, output=-1))) for name in self.options.outputs] or own

    def given_inputs(self) -> dict[Key, Any]:
        """Returns the model's own inputs, and those of --inputs whose shape is given, so that nothing before them is
        read.
        """
        own = self._named(self.network.inputs)
        declared = {name: input_shape(self.layers[ref.layer]) for name, ref in own}
        cuts = [name for name in self.options.inputs if name not in declared and name in self.options.shapes]
        shapes = resolve_shapes({**declared, **dict.fromkeys(cuts)}, self.options)
        results = {}
        if self.options.inputs or self.options.outputs:  # What is cut off may be unreadable, as text is.
            needed = self._needed_layers(cuts)
            own = [(name, ref) for name, ref in own if ref.layer in needed]
        for name, ref in [*own, *((name, TensorRef(name)) for name in cuts)]:
            shape = shapes[name]
            if shape is None:
                raise ModelError(f"The model does not record the shape of its input. Give it with {shape_flag(name)}")
            if shape and (declared.get(name) or [None])[0] is None:
                self.open_batches.append(name)
            shape = (None, *shape[1:]) if name in self.left_open else shape
            config = self.layers[ref.layer].config
            if name not in declared:  # Layers that look words up give indices.
                config = {"dtype": "int64" if config.get("output_mode") == "int" else "float32"}
            if config.get("dtype") == "string":
                raise self._takes_text(name, ref)
            if config.get("sparse") or config.get("ragged"):
                raise ModelError(f"Input {name!r} is sparse or ragged. Build the model with a dense input.")
            results[ref.layer, ref.call] = self._add_input(name, shape, config.get("dtype") or "float32")
        return results

    def _needed_layers(self, cuts: Collection[str]) -> set[str]:
        def sources(ref: TensorRef) -> list[TensorRef]:
            step = None if ref.layer in cuts else self.network.steps.get((ref.layer, ref.call))
            return [] if step is None else refs([step.args, step.kwargs])

        return {ref.layer for ref in reachable((ref for _, ref in self.wanted_outputs()), sources)}

    def _takes_text(self, name: str, source: TensorRef) -> ModelError:
        steps = self.network.steps.values()
        readers = [step.layer for step in steps if source.layer in {ref.layer for ref in refs(step.args)}]
        coder = next((layer for layer in readers if "output_mode" in layer.config), None)
        length = coder and coder.config.get("output_sequence_length")
        return ModelError(
            f"Input {name!r} takes text, which vaikit does not. Start after the layer that turns it into numbers, "
            f"with {start_flags(coder.name if coder else 'LAYER', f'1,{length}' if length else '...')}"
        )

    def cut(self, layer: KerasLayer, result: Any) -> Any:
        if layer.name not in self.options.inputs:
            return result
        if not isinstance(result, ir.Value) or is_complex(result):
            raise ModelError(f"--inputs names {layer.name!r}, which does not give one real tensor. Cut elsewhere.")
        return self._add_input(layer.name, dims(result), _dtype_name(result, layer))

    def _add_input(self, name: str, shape: Sequence[int | None], dtype: str) -> ir.Value:
        dtype = "float32" if dtype == "bfloat16" else dtype
        kind = np.dtype(dtype).kind
        sizes = [f"{name}:{axis}" if size is None else size for axis, size in enumerate(shape)]
        held_as = ir.DataType.FLOAT if kind in "fc" else ir.DataType.from_numpy(np.dtype(dtype))
        value = ir.val(name, held_as, [*sizes, 2] if kind == "c" else sizes)
        if kind == "c":
            mark_complex(value)
        self.graph.names.claim(name)
        self.inputs[value] = port_of(value, np.dtype(dtype).name, batched=bool(shape))
        return value

    def add_output(self, name: str, value: ir.Value, ref: TensorRef) -> None:
        dtype = "complex64" if is_complex(value) else _dtype_name(value, self.layers[ref.layer])
        self.graph.layer = ref.layer
        output = self._publish(value, name)
        port, batch = port_of(output, dtype), next(iter(self.inputs.values())).shape
        batched = bool(port.shape and batch and port.shape[0] in (batch[0], None))
        self.outputs[output] = dataclasses.replace(port, batched=batched)

    def _publish(self, value: ir.Value, name: str) -> ir.Value:
        value = own_value(self.graph, value, self.outputs)
        value.name = self.graph.names.claim(name)
        return value

    def finish(self, name: str) -> tuple[ir.Model, Interface]:
        states = self.converter.states
        updates = [self._publish(self.graph.op("Identity", last), f"{key}:next") for key, (_, last) in states.items()]
        firsts = [first for first, _ in states.values()]
        model = self.graph.finish(name, [*self.inputs, *firsts], [*self.outputs, *updates])
        if self.options.inputs or self.options.outputs:
            for value in [value for value in self.inputs if not value.uses()]:
                model.graph.inputs.remove(value)
                del self.inputs[value]
        carried = tuple(State(str(first.name), str(last.name)) for first, last in zip(firsts, updates, strict=True))
        return model, Interface(tuple(self.inputs.values()), tuple(self.outputs.values()), carried)


def _dtype_name(value: ir.Value, layer: KerasLayer) -> str:
    """The graph computes in float32, but the user's model may give another width."""
    if value.dtype is not None and value.dtype != ir.DataType.FLOAT:
        return value.dtype.numpy().name
    policy = layer.config.get("dtype")
    while isinstance(policy, dict):
        policy = policy.get("config", policy.get("name"))
    return {"float64": "float64", "float16": "float16", "mixed_float16": "float16"}.get(str(policy), "float32")
