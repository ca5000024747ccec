"""Walks a program, and builds each node that matters from real-valued tensors."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from vaikit.errors import ModelError
from vaikit.frontends.tensorflow import control_flow, graph_def, operators
from vaikit.frontends.tensorflow.lowering import COMPLEX_HANDLERS, HANDLERS, Conversion
from vaikit.frontends.tensorflow.naming import title
from vaikit.frontends.tensorflow.nodes import CHOICE, LOOP, Body, Node, Ref
from vaikit.frontends.tensorflow.plain import fold
from vaikit.frontends.tensorflow.program import WRITES, is_invariant, written_variables
from vaikit.frontends.tensorflow.values import UnsupportedError, Value, Variable, as_complex, is_complex

_FAILURES = (UnsupportedError, ValueError, TypeError, IndexError, KeyError, AttributeError, tf.errors.OpError)


class NodeError(UnsupportedError):
    def __init__(self, node: Node, error: Exception) -> None:
        self.node = node
        self.cause = error


def first_line(error: BaseException) -> str:
    """TensorFlow's reason, without the dump of the node that follows it."""
    lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines() if line.strip()]
    if lines and lines[0].startswith("Graph execution error"):
        lines = [line for line in lines if not line.startswith(("Graph exec", "Detected at", "Node:", "File "))]
    return (lines[0] if lines else type(error).__name__).partition(" for '{{node")[0].rstrip(".")


class Interpreter:
    def __init__(self, conversion: Conversion, inputs: dict[str, Value]) -> None:
        self._conversion = conversion
        self._builder = conversion.builder
        self._inputs = inputs
        self._values: dict[Node, Sequence[Value] | dict[int, Value]] = {}

    def run(self, main: Body) -> list[Value]:
        try:
            return [self._read(value) for value in self._run(main, range(len(main.results)))]
        except NodeError as failure:
            node, cause = failure.node, failure.cause
            remedy = "" if isinstance(cause, UnsupportedError) else " If you gave --shape, check that the model takes it."
            raise ModelError(f"Cannot convert {title(node)!r} ({node.op.strip('<>')}): {first_line(cause)}.{remedy}") from cause

    def _get(self, ref: Ref) -> Value:
        return self._values[ref.node][ref.output]

    def _read(self, value: Value) -> Value:
        return self._conversion.variables[value.name] if isinstance(value, Variable) else value

    def _run(self, body: Body, results: Sequence[int]) -> list[Value]:
        for node in body.nodes:
            if node.used is not None:
                with self._builder.at(node=node):
                    try:
                        self._values[node] = self._convert(node)
                    except NodeError:
                        raise
                    except _FAILURES as error:
                        raise NodeError(node, error) from error
        return [self._get(body.results[index]) for index in results]

    def _convert(self, node: Node) -> Sequence[Value] | dict[int, Value]:
        if node.op == LOOP:
            return self._loop(node)
        if node.op == CHOICE:
            return self._choice(node)
        if node.op == "Placeholder":
            return [self._inputs[node.name]]
        inputs = [self._get(ref) for ref in node.inputs]
        target = 1 if node.op in WRITES else 0
        inputs[target:] = map(self._read, inputs[target:])
        results = fold(node, inputs) if node.op not in operators.NEVER_FOLDED else None
        if results is None:
            results = self._lower(node, inputs)
        results = results if isinstance(results, list) else [results]
        _use_stored_ranks(node, results)
        return results

    def _lower(self, node: Node, inputs: list[Value]) -> Value:
        gives_complex = any(tf.as_dtype(dtype).is_complex for dtype in graph_def.output_types(node.definition))
        if (gives_complex or any(map(is_complex, inputs))) and node.op not in operators.ANY_TYPE:
            if node.op not in COMPLEX_HANDLERS:
                raise UnsupportedError("vaikit has no form of it for complex numbers; apply it to their real parts")
            inputs = [as_complex(self._builder, value) if is_complex(value) else value for value in inputs]
            return COMPLEX_HANDLERS[node.op](self._conversion, node, *inputs)
        if node.op in HANDLERS:
            return HANDLERS[node.op](self._conversion, node, *inputs)
        return self._conversion.plain.apply(node, inputs)

    def _loop(self, node: Node) -> dict[int, Value]:
        assert node.used is not None and node.parameters is not None
        parameters, variables = node.parameters, self._conversion.variables
        first = {index: self._get(node.inputs[index]) for index in sorted(node.used)}
        changing = [index for index in first if not is_invariant(node, index)]
        written = written_variables(node.bodies)

        def enter(values: list[Value]) -> None:
            self._values[parameters] = first | dict(zip(changing, values, strict=False))
            variables.update(zip(written, values[len(changing) :], strict=True))

        def test(values: list[Value]) -> Value:
            enter(values)
            return self._run(node.bodies[0], [0])[0]

        def step(values: list[Value]) -> list[Value]:
            enter(values)
            return [*map(self._read, self._run(node.bodies[1], changing)), *(variables[name] for name in written)]

        if written_variables(node.bodies[:1]):
            raise UnsupportedError("its condition changes a variable; do that in its body")
        shapes = node.attribute("output_shapes").list.shape if node.definition else []
        declared = [tf.TensorShape(shapes[index] if index < len(shapes) else None) for index in changing]
        start = [*(self._read(first[index]) for index in changing), *(variables[name] for name in written)]
        last = control_flow.loop(self._builder, start, test, step, declared)
        enter(last)
        return first | dict(zip(changing, last, strict=False))

    def _choice(self, node: Node) -> dict[int, Value]:
        assert node.used is not None
        used, variables = sorted(node.used), self._conversion.variables
        selector = self._read(self._get(node.inputs[0]))
        before = {name: variables[name] for name in written_variables(node.bodies)}
        is_index = tf.as_dtype(selector.dtype) != tf.bool and not (node.definition and node.definition.op.endswith("If"))

        def take(branch: int) -> list[Value]:
            variables.update(before)
            return [*map(self._read, self._run(node.bodies[branch], used)), *(variables[name] for name in before)]

        def from_branch(branch: int) -> list[Value]:
            """An index that is out of range picks the last branch."""
            if branch == len(node.bodies) - 1:
                return take(branch)
            chosen = np.asarray(selector == branch) if isinstance(selector, np.ndarray) else tf.equal(selector, branch)
            return control_flow.choose(self._builder, chosen, lambda: take(branch), lambda: from_branch(branch + 1))

        if is_index:
            results = from_branch(0)
        else:
            results = control_flow.choose(self._builder, selector, lambda: take(1), lambda: take(0))
        variables.update(zip(before, results[len(used) :], strict=True))
        return dict(zip(used, results, strict=False))


def _use_stored_ranks(node: Node, results: list[Value]) -> None:
    """The file may know a rank that inference does not, from a set_shape in the user's code."""
    if "_output_shapes" in node.definition.attr:
        for result, shape in zip(results, node.attribute("_output_shapes").list.shape, strict=False):
            if tf.is_tensor(result) and result.shape.rank is None:
                result.set_shape(graph_def.dims_of(shape))
