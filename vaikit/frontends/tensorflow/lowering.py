"""Handlers rewrite an operator that has no emitter into ones that do. This module has their tables and context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vaikit.frontends.tensorflow.graph_def import narrowed
from vaikit.frontends.tensorflow.nodes import TfNode
from vaikit.frontends.tensorflow.raw_graph import DType, RawGraph, Tensor
from vaikit.frontends.tensorflow.raw_operators import RawOperators
from vaikit.frontends.tensorflow.values import Value

# Called with the context and the node's inputs. Gives one value, or a list with one for each output.
Handler = Callable[..., Value]
# The types that each bound node takes and gives, in the user's graph.
Signatures = dict[TfNode, tuple[list[DType], list[DType]]]

HANDLERS: dict[str, Handler] = {}
# These apply in place of the others when a complex number goes in or comes out.
COMPLEX_HANDLERS: dict[str, Handler] = {}
# These take whatever they are given, and are never left to TensorFlow to fold.
GENERIC_HANDLERS: dict[str, Handler] = {}


@dataclass
class Context:
    """A handler finds here the node that it is to lower, and what the walk over the program has gathered."""

    builder: RawGraph
    raw: RawOperators
    variables: dict[str, Value] = field(default_factory=dict)
    signatures: Signatures = field(default_factory=dict)
    spectral: set[TfNode] = field(default_factory=set)
    """These are nodes that compute on complex numbers, or on spectra that they make themselves."""
    list_reads: dict[str, tuple[Tensor, Value]] = field(default_factory=dict)
    """The named tensor is read from a list that was made before its loop: from these elements, at this index."""
    interleaved: dict[str, tuple[Value, list[int], Value]] = field(default_factory=dict)
    """SpaceToBatchND made the named tensor from this input, block and paddings."""

    @property
    def node(self) -> TfNode:
        return self.builder.source

    @property
    def op(self) -> str:
        return self.node.op

    def attribute(self, name: str) -> Any:
        return self.node.attribute(name)

    def dtype(self, attribute: str) -> DType:
        """Returns the type that vaikit computes in, for the one that an attribute names."""
        return narrowed(self.attribute(attribute).type)

    def tensors(self, *values: Value) -> list[Tensor]:
        return [self.builder.tensor(value) for value in values]

    def apply(self, inputs: Sequence[Value]) -> list[Value]:
        """Applies the node's operator, on real inputs."""
        if self.op not in HANDLERS:
            return self.raw.apply(self.node, inputs)
        return as_list(HANDLERS[self.op](self, *inputs))


def as_list(results: Value) -> list[Value]:
    return results if isinstance(results, list) else [results]


def lowers(*ops: str, table: dict[str, Handler] = HANDLERS) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(ops, handler))
        return handler

    return register
