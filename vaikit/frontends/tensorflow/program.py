"""Makes one tree of a graph, with functions inlined, one form of control flow, and dead work marked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from vaikit.frontends.tensorflow import switches
from vaikit.frontends.tensorflow.graph_def import GraphDef, NodeDef
from vaikit.frontends.tensorflow.nodes import (
    CHOICE,
    LOOP,
    PARAMETERS,
    Body,
    Endpoint,
    Linker,
    TfNode,
    damaged,
    structure_checked,
)
from vaikit.ir.limits import check_nesting, check_node_count

CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
WHILES = {"While", "StatelessWhile"}
_IFS = {"If", "StatelessIf"}
_CASES = {"Case", "StatelessCase"}
ASSERTIONS = {"Assert", "CheckNumerics", "CheckNumericsV2"}
# Every output of these is their first input.
_TRANSPARENT = (
    {"Identity", "RefIdentity", "StopGradient", "PreventGradient", "Snapshot", "DeepCopy", "GuaranteeConst"}
    | {"PlaceholderWithDefault", "DebugGradientIdentity", "Print", "CheckNumerics", "CheckNumericsV2"}
    | switches.OPERATORS - {"ControlTrigger"}
)
STRUCTURAL = _TRANSPARENT | CALLS | WHILES | _IFS | _CASES | {"IdentityN", "NoOp", "ControlTrigger", LOOP, CHOICE}
VARIABLES = {"VarHandleOp", "VariableV2", "Variable"}
WRITES = {
    *("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceScatterUpdate"),
    *("ResourceScatterNdUpdate", "Assign", "AssignAdd", "AssignSub"),
}


@dataclass(frozen=True)
class Program:
    main: Body
    assertions: list[TfNode]
    """These were dropped."""

    def live_nodes(self) -> list[TfNode]:
        return [node for node in self.main.walk() if node.used is not None]


def build_program(graph: GraphDef, outputs: Sequence[str], targets: Sequence[str] = ()) -> Program:
    """`targets` are nodes that run for their effect alone."""
    inliner = _Inliner(graph)
    with structure_checked():
        _, body = _linked(graph.node, [], outputs, targets)
        main = inliner.copy(body, {}, "", 0)
        _mark_used(main)
    return Program(main, inliner.assertions)


def _linked(
    definitions: Iterable[NodeDef], arguments: Iterable[str], results: Iterable[str], targets: Iterable[str]
) -> tuple[TfNode, Body]:
    """Returns the parameters and the body of a graph or a function."""
    linker = Linker(definitions, arguments)
    flow = switches.ControlFlow(linker.nodes.values())
    body, _ = flow.region([linker.ref(name) for name in results], [linker.ref(name).node for name in targets])
    return linker.parameters, body


def is_invariant(loop: TfNode, index: int) -> bool:
    return loop.bodies[1].results[index] == (loop.parameters, index)


def origin(ref: Endpoint) -> Endpoint:
    """Returns where a value that loops only pass on comes from."""
    while ref.node.loop is not None and is_invariant(ref.node.loop, ref.output):
        ref = ref.node.loop.inputs[ref.output]
    return ref


def written_variables(bodies: Iterable[Body]) -> list[str]:
    writes = (node for body in bodies for node in body.walk() if node.op in WRITES)
    return list(dict.fromkeys(origin(node.inputs[0]).node.name for node in writes))


# What a node's outputs have become: a new node's, one value for them all, or one value each.
_Copies = dict[TfNode, TfNode | Endpoint | list[Endpoint]]


def _resolve(ref: Endpoint, copies: _Copies) -> Endpoint:
    copy = copies[ref.node]
    if isinstance(copy, TfNode):
        return Endpoint(copy, ref.output)
    return copy if isinstance(copy, Endpoint) else copy[ref.output]


class _Inliner:
    def __init__(self, graph: GraphDef) -> None:
        self.assertions: list[TfNode] = []
        self._library = {function.signature.name: function for function in graph.library.function}
        self._functions: dict[str, tuple[TfNode, Body]] = {}
        self._count = 0

    def copy(self, body: Body, copies: _Copies, prefix: str, depth: int) -> Body:
        nodes: list[TfNode] = []
        for node in body.nodes:
            self._count += 1
            check_node_count(self._count)
            inputs = [_resolve(ref, copies) for ref in node.inputs]
            new = TfNode(prefix + node.name, node.op, node.definition, inputs)
            if node.op in ASSERTIONS:
                self.assertions.append(new)
            if node.op in _TRANSPARENT:
                copies[node] = inputs[0]
            elif node.op == "IdentityN":
                copies[node] = inputs
            elif node.op in CALLS or node.op in self._library:
                name = node.attribute("f").func.name if node.op in CALLS else node.op
                called = self._call(name, inputs, _call_prefix(new), depth)
                nodes += called.nodes
                copies[node] = called.results
            else:
                self._copy_bodies(node, new, copies, prefix, depth)
                nodes.append(new)
                copies[node] = _loop_outputs(new) if new.op == LOOP else new
        return Body(nodes, [_resolve(ref, copies) for ref in body.results])

    def _copy_bodies(self, node: TfNode, new: TfNode, copies: _Copies, prefix: str, depth: int) -> None:
        if node.op in WHILES or node.op == LOOP:
            new.op, new.parameters = LOOP, TfNode(new.name, PARAMETERS, loop=new)
            variables = [Endpoint(new.parameters, index) for index in range(len(new.inputs))]
            if node.parameters:
                copies[node.parameters] = variables
            else:
                names = [node.attribute(role).func.name for role in ("cond", "body")]
                new.bodies = [self._call(name, variables, f"{new.name}/", depth) for name in names]
        elif node.op in _IFS | _CASES:
            if node.op in _IFS:
                functions = [node.attribute(role).func for role in ("else_branch", "then_branch")]
            else:
                functions = node.attribute("branches").list.func
            new.bodies = [self._call(function.name, new.inputs[1:], f"{new.name}/", depth) for function in functions]
            new.op, new.inputs = CHOICE, new.inputs[:1]
        new.bodies += [self.copy(body, copies, prefix, depth + 1) for body in node.bodies]

    def _call(self, name: str, arguments: list[Endpoint], prefix: str, depth: int) -> Body:
        check_nesting(depth + 1)
        if name not in self._library:
            raise damaged(f"it calls the function {name!r}, which it does not hold")
        if name not in self._functions:
            function = self._library[name]
            names = [argument.name for argument in function.signature.input_arg]
            results = [function.ret[argument.name] for argument in function.signature.output_arg]
            targets = [target for _, target in sorted(function.control_ret.items())]
            self._functions[name] = _linked(function.node_def, names, results, targets)
        parameters, body = self._functions[name]
        return self.copy(body, {parameters: arguments}, prefix, depth + 1)


def _call_prefix(call: TfNode) -> str:
    """Returns the call's scope. The call's own name says nothing unless the user chose it."""
    scope, slash, name = call.name.rpartition("/")
    return scope + slash if "PartitionedCall" in name else f"{call.name}/"


def _loop_outputs(loop: TfNode) -> list[Endpoint]:
    return [first if is_invariant(loop, index) else Endpoint(loop, index) for index, first in enumerate(loop.inputs)]


def _mark_used(main: Body) -> None:
    """Loops traced for training carry whole lists that only gradients read, so use is followed output by output."""
    waiting = list(main.results)
    effect = -1  # This stands for an output of a node that must run for what it writes.
    for node in main.walk():
        if node.op in WRITES or written_variables(node.bodies):
            waiting.append(Endpoint(node, effect))
    while waiting:
        node, index = waiting.pop()
        node = node.loop or node
        if node.used is None:
            node.used = set()
            waiting += node.bodies[0].results if node.op == LOOP else node.inputs
        if index in node.used or index == effect:
            continue
        node.used.add(index)
        if node.op == LOOP:
            waiting += [node.inputs[index], node.bodies[1].results[index]]
        elif node.op == CHOICE:
            waiting += [body.results[index] for body in node.bodies]
