"""Walks a program, and builds each node that matters from real-valued tensors."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.explanations import NONSENSE
from vaikit.frontends.tensorflow import bound, control_flow, graph_def, operators  # noqa: F401  It fills the tables.
from vaikit.frontends.tensorflow.failures import first_line, missing_form, refusal
from vaikit.frontends.tensorflow.lowering import COMPLEX_HANDLERS, GENERIC_HANDLERS, Context, as_list
from vaikit.frontends.tensorflow.nodes import CHOICE, LOOP, Body, Endpoint, TfNode
from vaikit.frontends.tensorflow.program import WRITES, is_invariant, written_variables
from vaikit.frontends.tensorflow.raw_operators import fold
from vaikit.frontends.tensorflow.values import Value, Variable, as_complex, is_complex

_FAILURES = (*NONSENSE, UnsupportedError, tf.errors.OpError)


class _NodeError(UnsupportedError):
    def __init__(self, node: TfNode, cause: Exception) -> None:
        self.node, self.cause = node, cause


class _MissingInputError(UnsupportedError):
    """A node reads what an earlier one failed to make."""


class Interpreter:
    def __init__(self, context: Context, inputs: dict[str, Value]) -> None:
        self._context = context
        self._builder = context.builder
        self._inputs = inputs
        self._values: dict[TfNode, Sequence[Value] | dict[int, Value]] = {}

    def run(self, main: Body) -> list[Value]:
        """Goes on after a failure, so that the refusal can name the others too."""
        failures: dict[TfNode, str] = {}
        skipped: list[TfNode] = []
        for node in main.nodes:
            try:
                self._run_node(node)
            except _NodeError as failure:
                skipped += [each for each in Body([node], []).walk() if each.used is not None and not each.binding]
                if not isinstance(failure.cause, _MissingInputError):
                    failures[failure.node] = _explained(failure.cause)
        if failures:
            raise refusal(failures | {node: reason for node in skipped if (reason := missing_form(node))})
        return [self._read(self._get(ref)) for ref in main.results]

    def _get(self, ref: Endpoint) -> Value:
        if ref.node not in self._values:
            raise _MissingInputError
        return self._values[ref.node][ref.output]

    def _read(self, value: Value) -> Value:
        return self._context.variables[value.name] if isinstance(value, Variable) else value

    def _run(self, body: Body, results: Sequence[int]) -> list[Value]:
        for node in body.nodes:
            self._run_node(node)
        return [self._get(body.results[index]) for index in results]

    def _run_node(self, node: TfNode) -> None:
        if node.used is None:
            return
        with self._builder.at(node=node):
            try:
                self._values[node] = self._convert(node)
            except _NodeError:
                raise
            except _FAILURES as error:
                raise _NodeError(node, error) from error

    def _convert(self, node: TfNode) -> Sequence[Value] | dict[int, Value]:
        if node.op == LOOP:
            return self._loop(node)
        if node.op == CHOICE:
            return self._choice(node)
        if node.op == "Placeholder":
            return [self._inputs[node.name]]
        inputs = [self._get(ref) for ref in node.inputs]
        target = 1 if node.op in WRITES else 0
        inputs[target:] = map(self._read, inputs[target:])
        results = self._apply(node, inputs)
        if max(node.used or [-1]) >= len(results):
            raise UnsupportedError(f"its output {max(node.used or [])} is read, and vaikit does not compute that one")
        _use_stored_ranks(node, results)
        return results

    def _apply(self, node: TfNode, inputs: list[Value]) -> list[Value]:
        if node.binding is not None:
            return bound.call_bound(self._context, node.binding, inputs)
        if node.op in GENERIC_HANDLERS:
            return as_list(GENERIC_HANDLERS[node.op](self._context, *inputs))
        if (folded := fold(node, inputs)) is not None:
            return folded
        if reason := missing_form(node):
            raise UnsupportedError(reason)
        inputs = [self._narrowed(value) for value in inputs]
        if graph_def.is_complex(node.definition):
            self._context.spectral.add(node)
            return as_list(COMPLEX_HANDLERS[node.op](self._context, *inputs))
        return self._context.apply(inputs)

    def _narrowed(self, value: Value) -> Value:
        if is_complex(value):
            return as_complex(self._builder, value)
        if isinstance(value, np.ndarray):
            return value.astype(graph_def.narrowed(value.dtype).as_numpy_dtype, copy=False)
        return value

    def _loop(self, node: TfNode) -> dict[int, Value]:
        assert node.used is not None and node.parameters is not None
        parameters, variables = node.parameters, self._context.variables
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

    def _choice(self, node: TfNode) -> dict[int, Value]:
        assert node.used is not None
        used, variables = sorted(node.used), self._context.variables
        selector = self._read(self._get(node.inputs[0]))
        before = {name: variables[name] for name in written_variables(node.bodies)}
        # An If takes a number for a truth value, where a Case and the old _SwitchN take it for an index.
        is_if = node.definition is not None and node.definition.op.endswith("If")

        def take(branch: int) -> list[Value]:
            variables.update(before)
            return [*map(self._read, self._run(node.bodies[branch], used)), *(variables[name] for name in before)]

        def from_branch(branch: int) -> list[Value]:
            """An index that is out of range picks the last branch."""
            if branch == len(node.bodies) - 1:
                return take(branch)
            chosen = np.asarray(selector == branch) if isinstance(selector, np.ndarray) else tf.equal(selector, branch)
            return control_flow.choose(self._builder, chosen, lambda: take(branch), lambda: from_branch(branch + 1))

        if is_if or tf.as_dtype(selector.dtype) == tf.bool:
            results = control_flow.choose(self._builder, selector, lambda: take(1), lambda: take(0))
        else:
            results = from_branch(0)
        variables.update(zip(before, results[len(used) :], strict=True))
        return dict(zip(used, results, strict=False))


def _explained(error: Exception) -> str:
    if isinstance(error, UnsupportedError):
        return str(error)
    return f"it does not fit its inputs ({first_line(error)}); check the shapes, and any --shape"


def _use_stored_ranks(node: TfNode, results: list[Value]) -> None:
    """The file may know a rank that inference does not, from a set_shape in the user's code."""
    if "_output_shapes" in node.definition.attr:
        for result, shape in zip(results, node.attribute("_output_shapes").list.shape, strict=False):
            if tf.is_tensor(result) and result.shape.rank is None:
                result.set_shape(graph_def.dims_of(shape))
