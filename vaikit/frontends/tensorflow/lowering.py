"""Handlers rewrite an operator that has no emitter into ones that do. This module has their tables and context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from vaikit.frontends.tensorflow.nodes import TfNode
from vaikit.frontends.tensorflow.raw_graph import DType, RawGraph, Tensor
from vaikit.frontends.tensorflow.raw_operators import RawOperators
from vaikit.frontends.tensorflow.values import Value

# Called with the conversion, the node and its inputs. Gives one value, or a list with one for each output.
Handler = Callable[..., Value]

HANDLERS: dict[str, Handler] = {}
# These apply in place of the others when a complex number goes in or comes out.
COMPLEX_HANDLERS: dict[str, Handler] = {}
# These take whatever they are given, and are never left to TensorFlow to fold.
GENERIC_HANDLERS: dict[str, Handler] = {}


@dataclass
class Conversion:
    """This is the context of one walk over a program."""

    builder: RawGraph
    raw: RawOperators
    bindings: dict[TfNode, str]
    variables: dict[str, Value] = field(default_factory=dict)
    signatures: dict[TfNode, tuple[list[DType], list[DType]]] = field(default_factory=dict)
    """These are the types that each bound node takes and gives, in the user's graph."""
    spectral: set[TfNode] = field(default_factory=set)
    """These are nodes that compute on complex numbers, or on spectra that they make themselves."""
    list_reads: dict[str, tuple[Tensor, Value]] = field(default_factory=dict)
    """The named tensor is read from a list that was made before its loop: from these elements, at this index."""
    interleaved: dict[str, tuple[Value, list[int], Value]] = field(default_factory=dict)
    """SpaceToBatchND made the named tensor from this input, block and paddings."""

    def tensors(self, *values: Value) -> list[Tensor]:
        return [self.builder.tensor(value) for value in values]

    def apply(self, node: TfNode, inputs: Sequence[Value]) -> list[Value]:
        """Applies the node's operator, on real inputs."""
        if node.op not in HANDLERS:
            return self.raw.apply(node, inputs)
        return as_list(HANDLERS[node.op](self, node, *inputs))


def as_list(results: Value) -> list[Value]:
    return results if isinstance(results, list) else [results]


def lowers(*ops: str, table: dict[str, Handler] = HANDLERS) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(ops, handler))
        return handler

    return register
