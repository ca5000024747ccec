"""Walks a network from its outputs, and turns each call of a layer into ONNX nodes."""

import contextlib
from collections.abc import Callable
from graphlib import CycleError
from typing import Any

import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.keras import traced_fallback
from vaikit.frontends.keras.call import LayerBuilder, LayerCall, OtherClassError, is_complex, with_mask
from vaikit.frontends.keras.files import MALFORMED
from vaikit.frontends.keras.layers import HANDLERS
from vaikit.frontends.keras.network import Dialect, KerasLayer, LayerGraph, TensorRef, leaves, map_leaves, refs
from vaikit.frontends.keras.raw_nodes import unpack_node
from vaikit.frontends.keras.user_code import UserCode
from vaikit.frontends.options import ReadOptions
from vaikit.ir.limits import check_node_count
from vaikit.ir.traversal import in_order
from vaikit.records import Note

Key = tuple[str, int]


class _SkippedError(Exception):
    """A layer has no output, for a reason that is already on the list of problems."""


class ModelConverter:
    """This is the ConversionContext that handlers see. It also gathers the problems of all layers."""

    def __init__(self, options: ReadOptions, user_code: UserCode) -> None:
        self.options = options
        self.user_code = user_code
        self.graph = LayerBuilder()
        self.notes: list[Note] = []
        self.states: dict[str, tuple[ir.Value, ir.Value]] = {}
        self.training = False
        self._problems: dict[str, str] = {}
        self._calls = 0

    def note(self, text: str, warning: bool = False) -> None:
        if (note := Note(text, "warning" if warning else "info")) not in self.notes:
            self.notes.append(note)

    def run(
        self,
        network: LayerGraph,
        results: dict[Key, Any],
        wanted: Any,
        intercept: Callable[[KerasLayer, Any], Any] = lambda layer, result: result,
    ) -> Any:
        """Returns the values of `wanted`, given the `results` of some calls.

        It goes on past a bad layer, to find them all.
        """
        for key in _needed_steps(network, results, wanted):
            step, results[key] = network.steps[key], None
            try:
                args, kwargs = _resolve([step.args, step.kwargs], results)
            except _SkippedError:
                self._screen(step.layer)
                continue
            with contextlib.suppress(_SkippedError):
                results[key] = intercept(step.layer, self.apply(step.layer, args, kwargs))
        return _resolve(wanted, results)

    def run_model(self, *arguments: Any) -> Any:
        """Works as `run` does, for the whole model, whose problems become one error."""
        try:
            return self.run(*arguments)
        except _SkippedError:
            lines = [f"  {problem}" for problem in self._problems.values()]
            count = "1 layer" if len(lines) == 1 else f"{len(lines)} layers"
            raise ModelError("\n".join([f"Cannot read {count} of this Keras model:", *lines])) from None

    def apply(self, layer: KerasLayer, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self._calls += 1
        check_node_count(self._calls)
        outer = self.graph.layer, self.training
        self.graph.layer = layer.label
        # Keras 3's predict overrides a recorded `training`.
        self.training = layer.generation < 3 and kwargs.get("training", self.training) is True
        try:
            return self._convert(LayerCall(self, layer, args, kwargs))
        except (UnsupportedError, ModelError) as error:
            self._report(layer, str(error))
        except MALFORMED as error:
            cause = f"{error}" if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
            self._report(layer, f"{cause}. Check --shape, and that Keras itself can load and run this model")
        finally:
            self.graph.layer, self.training = outer
        raise _SkippedError

    def _convert(self, call: LayerCall) -> Any:
        layer = call.layer
        self.graph.may_hold_batch_size |= layer.dialect is not Dialect.LAYER
        # A quantizing wrapper keeps its roundings, and hands the binding to its layer.
        if layer.label in self.options.bindings and "QuantizeWrapper" not in layer.kind:
            return traced_fallback.call_binding(call, self.options.bindings[layer.label])
        if layer.network is not None:
            return self._run_nested(layer.network, call)
        if layer.dialect is Dialect.TF_NODE:
            unpack_node(call)
        elif layer.dialect is Dialect.TF_FUNCTION:
            call.ignore("function")  # It is the layer's kind.
        if not self._has_handler(layer) or any(map(is_complex, call.tensors)):
            return traced_fallback.trace_layer(call)
        try:
            result = HANDLERS[layer.kind](call)
            call.check_all_used()
        except OtherClassError:
            layer.custom = True
            return traced_fallback.trace_layer(call)
        except UnsupportedError as unsupported:
            return traced_fallback.trace_layer(call, str(unsupported))
        return result

    def _run_nested(self, network: LayerGraph, call: LayerCall) -> Any:
        given = call.argument(0, "inputs")
        ports = refs(network.inputs)
        if isinstance(given, dict) and not isinstance(network.inputs, dict):
            given = [given[port.layer] for port in ports]
        masks = leaves(call.keyword("mask"))
        if any(mask is not None for mask in masks):
            given = [with_mask(self.graph, *pair) for pair in zip(leaves(given), masks, strict=True)]
        values = [given] if len(ports) == 1 and len(leaves(given)) > 1 else leaves(given)
        results = {(port.layer, port.call): value for port, value in zip(ports, values, strict=True)}
        outputs = self.run(network, results, network.outputs)
        return outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs

    def _has_handler(self, layer: KerasLayer) -> bool:
        is_own_name = layer.dialect in (Dialect.LAYER, Dialect.KERAS_OP) and self.user_code.defines(layer.symbol)
        is_keras_own = not layer.custom and not is_own_name
        return layer.kind in HANDLERS and is_keras_own and not layer.config.get("lora_rank")

    def _screen(self, layer: KerasLayer) -> None:
        """Reports what is wrong with a layer whose inputs are unknown, as far as that can be told without them."""
        if layer.label in self.options.bindings:
            return
        if layer.network is not None or self._has_handler(layer):
            for part in layer.parts():
                self._screen(part)
        elif layer.kind != "InputLayer" and (obstacle := traced_fallback.obstacle(layer, self.user_code)):
            self._report(layer, obstacle)

    def _report(self, layer: KerasLayer, problem: str) -> None:
        self._problems.setdefault(layer.label, f"{layer.label!r} ({layer.kind}): {problem.rstrip('.')}.")


def _resolve(nest: Any, results: dict[Key, Any]) -> Any:
    def value(ref: TensorRef) -> Any:
        result = results[ref.layer, ref.call]
        if result is None:
            raise _SkippedError
        return result if ref.output == -1 else leaves(result)[ref.output]

    return map_leaves(value, nest, TensorRef)


def _needed_steps(network: LayerGraph, results: dict[Key, Any], wanted: Any) -> list[Key]:
    """Returns the calls that `wanted` needs and `results` lacks, in an order that runs."""

    def missing(nest: Any) -> list[Key]:
        return [(ref.layer, ref.call) for ref in refs(nest) if (ref.layer, ref.call) not in results]

    def sources(key: Key) -> list[Key]:
        if key not in network.steps:
            raise ModelError(
                f"The outputs need layer {key[0]!r}, which is neither called nor an input. "
                "Check --inputs and --outputs; without those, the file is damaged."
            )
        return missing([network.steps[key].args, network.steps[key].kwargs])

    try:
        return in_order(missing(wanted), sources)
    except CycleError as error:
        name = error.args[0][0]
        raise ModelError(f"Layer {name!r} depends on its own output. The file is damaged: save it again.") from error
