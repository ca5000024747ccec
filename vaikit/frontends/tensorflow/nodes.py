"""These classes hold a TensorFlow graph as linked nodes, whose loops and conditionals hold their bodies."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from graphlib import CycleError
from typing import Any, NamedTuple

from vaikit.errors import ModelError
from vaikit.frontends.tensorflow.graph_def import NodeDef, argument_types, is_well_formed, node_name, op_def

# Inputs are the first values of the loop's variables. Bodies are the test and the step.
LOOP = "<loop>"
# The input is a bool or an index, which picks one of the bodies; false picks the first.
CHOICE = "<choice>"
# Its outputs are the variables of a loop, or the arguments of a function.
PARAMETERS = "<parameters>"


class Endpoint(NamedTuple):
    node: "TfNode"
    output: int


@dataclass(eq=False, repr=False)
class TfNode:
    name: str
    op: str
    definition: NodeDef = None
    inputs: list[Endpoint] = field(default_factory=list)
    controls: list["TfNode"] = field(default_factory=list)
    bodies: list["Body"] = field(default_factory=list)
    parameters: "TfNode | None" = None
    """These are a loop's variables."""
    loop: "TfNode | None" = None
    """This is the loop whose variables the node stands for."""
    used: set[int] | None = None
    """These outputs matter. It is None if the node need not run at all."""
    layer: str = ""
    """This is the user's layer. A node that need not run has none."""
    binding: str | None = None
    """This NumPy function stands in for the node, written as for --bind."""

    @property
    def sources(self) -> list["TfNode"]:
        return [ref.node for ref in self.inputs] + self.controls

    def attribute(self, name: str) -> Any:
        return self.definition.attr[name]


@dataclass(eq=False, repr=False)
class Body:
    """A body holds nodes in an order in which they can run. They may read the nodes of enclosing bodies."""

    nodes: list[TfNode]
    results: list[Endpoint]

    def walk(self) -> Iterator[TfNode]:
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


def damaged(what: str) -> ModelError:
    return ModelError(f"The graph is damaged: {what}. Save it again, as a SavedModel if you can.")


@contextlib.contextmanager
def structure_checked() -> Iterator[None]:
    try:
        yield
    except CycleError as error:
        raise damaged(f"{error.args[0].name!r} depends on itself") from error
    except (LookupError, ValueError) as error:
        raise damaged("the inputs of its nodes, loops or functions do not fit together") from error


class Linker:
    """Makes Nodes of the NodeDefs of one graph or function."""

    def __init__(self, definitions: Iterable[NodeDef], arguments: Iterable[str] = ()) -> None:
        self.parameters = TfNode("arguments", PARAMETERS)
        self._arguments = {name: index for index, name in enumerate(arguments)}
        self.nodes = {definition.name: TfNode(definition.name, definition.op, definition) for definition in definitions}
        for node in self.nodes.values():
            if not is_well_formed(node.definition):
                raise damaged(f"{node.name!r} lacks the inputs or attributes of a {node.op}")
            for reference in node.definition.input:
                if reference.startswith("^"):
                    node.controls.append(self.ref(reference[1:]).node)
                else:
                    node.inputs.append(self.ref(reference))

    def ref(self, reference: str) -> Endpoint:
        """A graph writes "node:index", and a function "node:argument:index"."""
        name, *rest = reference.split(":")
        if name in self._arguments:
            return Endpoint(self.parameters, self._arguments[name])
        if name not in self.nodes or len(rest) > 2 or (rest and not rest[-1].isdecimal()):
            raise damaged(f"it refers to {node_name(reference)!r}, which it does not hold")
        node = self.nodes[name]
        index = int(rest[-1]) if rest else 0
        if len(rest) == 2 and (definition := op_def(node.op)):
            for argument in definition.output_arg:
                if argument.name == rest[0]:
                    break
                index += len(argument_types(node.definition, argument))
        return Endpoint(node, index)
