"""Runs the user's graph in TensorFlow, as the standard that a conversion is held to.

The graph is code from a file, so it runs only if every node that is left is one that cannot reach outside it.
"""

import contextlib
import functools
import io
import wave
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from vaikit.frontends.bindings import load_function
from vaikit.frontends.tensorflow import freezing, graph_def
from vaikit.frontends.tensorflow.failures import first_line, is_known
from vaikit.frontends.tensorflow.graph_def import AttrValue, GraphDef, NodeDef
from vaikit.frontends.tensorflow.inputs import TfInput
from vaikit.frontends.tensorflow.lowering import Signatures
from vaikit.frontends.tensorflow.program import CALLS
from vaikit.frontends.tensorflow.source import PrunedGraph
from vaikit.runtime.functions import call_function

Arrays = dict[str, np.ndarray]
WAV_STEPS = 2**15

_HARMLESS = {"Placeholder", "AsString", "StringFormat", "StringJoin", "TensorArrayCloseV3", "FakeParam"}
_HARMLESS_FAMILIES = ("Optional", "Random", "TensorList", "TruncatedNormal")
_PASSED_THROUGH = {"ReadFile", "Print", "CheckNumerics", "CheckNumericsV2"}


class InvalidGraphError(Exception):
    """TensorFlow refuses the graph itself, whatever its inputs."""


class NoAnswerError(Exception):
    """TensorFlow gave no outputs for these inputs."""


class TimeLimitError(NoAnswerError):
    pass


class TensorFlowReference(contextlib.AbstractContextManager):
    def __init__(self, source: PrunedGraph, inputs: Sequence[TfInput], bindings: Signatures, seconds: float) -> None:
        self._source, self._inputs = source, inputs
        self._options = tf.compat.v1.RunOptions(timeout_in_ms=int(1000 * seconds))
        self._graph = tf.Graph()
        with self._graph.as_default():
            definition = _made_safe(source, bindings)
            try:
                tf.import_graph_def(definition, name="")
            except (ValueError, TypeError, tf.errors.OpError) as error:
                raise InvalidGraphError(first_line(error)) from error
            self._loaders = {name: self._loader(name) for name in source.variables}
        self._session = tf.compat.v1.Session(graph=self._graph, config=_plain_config())

    def __exit__(self, *exception: object) -> None:
        self._session.close()

    @functools.cached_property
    def _is_broken(self) -> bool:
        return freezing.is_broken(self._source)

    def _loader(self, name: str) -> tuple[Any, Any]:
        """Returns the operation that gives a variable its stored value, and the placeholder for that."""
        variable = self._graph.get_operation_by_name(name)
        value = tf.raw_ops.Placeholder(dtype=variable.get_attr("dtype"))
        if variable.type == "VarHandleOp":
            return tf.raw_ops.AssignVariableOp(resource=variable.outputs[0], value=value), value
        return tf.raw_ops.Assign(ref=variable.outputs[0], value=value, validate_shape=False).op, value

    def run(self, feeds: Arrays, calls: int = 1) -> Arrays:
        """Returns the outputs of the last of several calls, the first of which starts from the stored variables."""
        fed = {f"{each.placeholder}:0": _fed(each, feeds[each.name]) for each in self._inputs}
        try:
            stored = {value: self._source.variables[name] for name, (_, value) in self._loaders.items()}
            self._session.run([loader for loader, _ in self._loaders.values()], stored)
            for _ in range(calls):
                outputs, _ = self._session.run([self._source.outputs, self._source.targets], fed, self._options)
        except tf.errors.DeadlineExceededError as error:
            raise TimeLimitError(f"it did not finish in {self._options.timeout_in_ms // 1000} s") from error
        except (ValueError, TypeError, tf.errors.OpError) as error:
            # TensorFlow raises the same type for a broken graph as for inputs that do not suit a sound one.
            raise (InvalidGraphError if self._is_broken else NoAnswerError)(first_line(error)) from error
        return {name: np.asarray(array) for name, array in outputs.items()}


def _plain_config() -> Any:
    """The optimizer is off: it takes longer than the probes, and fuses operators into forms that the CPU cannot run."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config


def _fed(port: TfInput, array: np.ndarray) -> Any:
    if port.sample_rate is None:
        return array
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((array.shape[-1], 2, port.sample_rate, 0, "NONE", ""))
        file.writeframes((array * WAV_STEPS).astype("<i2").tobytes())
    return content.getvalue()


def _made_safe(source: PrunedGraph, bindings: Signatures) -> GraphDef:
    """Copies the graph without assertions, which probes may break, and with the bound functions in place."""
    graph = freezing.mended(source.graph)
    bound = {node.definition.SerializeToString(deterministic=True): node for node in bindings}
    names = {node.definition.name for node in bindings}
    functions = {function.signature.name for function in graph.library.function}
    for nodes, returns in [(graph.node, None), *((each.node_def, each.ret) for each in graph.library.function)]:
        for node in nodes:
            before = node.op
            if node.name in names and (found := bound.get(node.SerializeToString(deterministic=True))):
                _call_python(node, str(found.binding), *bindings[found])
            elif node.op in _PASSED_THROUGH:
                _replace(node, "Identity", node.input[:1], T=AttrValue(type=graph_def.output_types(node)[0]))
            elif node.op in ("Assert", "PrintV2"):
                _replace(node, "NoOp", [f"^{graph_def.node_name(node.input[0])}"])
            elif node.op in CALLS:
                node.attr["config_proto"].s = _plain_config().SerializeToString()
            elif node.op == "VarHandleOp":
                node.attr["shared_name"].s = node.name.encode()
            elif not (node.op in functions or _is_safe(node)):
                raise NoAnswerError(f"vaikit lets it run no {node.op} from a file")
            if node.op != before and returns:
                _rename_outputs(node.name, before, nodes, returns)
    return graph


def _is_safe(node: NodeDef) -> bool:
    return (
        is_known(node.op) or node.op in _HARMLESS or node.op.startswith(_HARMLESS_FAMILIES) or graph_def.is_pure(node)
    )


def _replace(node: NodeDef, op: str, inputs: Iterable[str], **attributes: Any) -> None:
    """Redefines a node, which keeps its control inputs."""
    controls = [name for name in node.input if name[0] == "^"]
    graph_def.redefine(node, op, dict.fromkeys([*inputs, *controls]), **attributes)


def _rename_outputs(name: str, op: str, nodes: Iterable[NodeDef], returns: Any) -> None:
    """In a function, a tensor goes by its operator's name for it. The stand-ins call all theirs "output"."""
    definition = graph_def.op_def(op)
    arguments = [argument.name for argument in definition.output_arg] if definition else []

    def renamed(reference: str) -> str:
        node, *rest = reference.split(":")
        if node != name or len(rest) != 2:
            return reference
        return f"{name}:output:{int(rest[1]) + (arguments.index(rest[0]) if rest[0] in arguments else 0)}"

    for node in nodes:
        node.input[:] = list(map(renamed, node.input))
    for key in list(returns):
        returns[key] = renamed(returns[key])


def _call_python(definition: NodeDef, spec: str, taken: list[Any], given: list[Any]) -> None:
    """The default graph keeps the function alive under its token."""
    function: Callable[..., Any] = load_function(spec)

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        return call_function(function, arrays, [dtype.as_numpy_dtype for dtype in given])

    with tf.name_scope("vaikit_binding"):
        model = tf.numpy_function(call, [tf.raw_ops.Placeholder(dtype=dtype) for dtype in taken], given)[0].op
    graph_def.redefine(definition, model.type, definition.input, **model.node_def.attr)
