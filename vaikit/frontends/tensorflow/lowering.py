"""The table of operators that vaikit converts itself, and what their handlers are given."""

from collections.abc import Callable
from dataclasses import dataclass, field

from vaikit.frontends.tensorflow.builder import Builder, Tensor
from vaikit.frontends.tensorflow.nodes import Node
from vaikit.frontends.tensorflow.plain import PlainOperators
from vaikit.frontends.tensorflow.values import Value


@dataclass
class Conversion:
    """The state of one walk over a program."""

    builder: Builder
    plain: PlainOperators
    bindings: dict[Node, str]
    variables: dict[str, Value] = field(default_factory=dict)
    unrounded: dict[Node, None] = field(default_factory=dict)
    """FakeQuant nodes that only clip."""

    def tensors(self, *values: Value) -> list[Tensor]:
        return [self.builder.tensor(value) for value in values]


# Called with the conversion, the node and its inputs. Gives one value, or a list with one for each output.
Handler = Callable[..., Value]

HANDLERS: dict[str, Handler] = {}
# These apply in place of the others when a complex number goes in or comes out.
COMPLEX_HANDLERS: dict[str, Handler] = {}


def lowers(*ops: str, table: dict[str, Handler] = HANDLERS) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(ops, handler))
        return handler

    return register
