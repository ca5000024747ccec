"""A fact is what is known about a value before the model runs."""

import math
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

# A size, or the name of an unknown one. Equal names mean equal sizes; None is unknown and unnamed.
Dim = int | str | None
Dims = tuple[Dim, ...]


@dataclass(frozen=True, eq=False)
class Fact:
    type: ir.TypeProtocol | None = None
    dims: Dims | None = None
    constant: np.ndarray | None = None
    partial: np.ndarray | None = None
    """This object array of Dims is the content of a small tensor that is computed from shapes, known in part."""

    @staticmethod
    def of(array: np.ndarray) -> "Fact":
        """Returns the fact of a constant."""
        array = np.asarray(array)
        return Fact(ir.TensorType(ir.DataType.from_numpy(array.dtype)), array.shape, array)

    @staticmethod
    def from_proto(proto: onnx.TypeProto) -> "Fact":
        """Returns what a type says. The dimensions of a sequence are those of its elements."""
        shape = ir.serde.deserialize_type_proto_for_shape(proto)
        return stated_fact(ir.Value(type=ir.serde.deserialize_type_proto_for_type(proto), shape=shape))

    @property
    def dtype(self) -> ir.DataType | None:
        return None if self.type is None else self.type.dtype

    @property
    def size(self) -> int | None:
        """Returns the number of elements of a tensor."""
        if self.dims is None or not isinstance(self.type, ir.TensorType):
            return None
        sizes = [size for size in self.dims if isinstance(size, int)]
        return math.prod(sizes) if len(sizes) == len(self.dims) else None

    @property
    def elements(self) -> list[Dim] | None:
        """Returns the flat content of a shape-like tensor, as far as it is known."""
        if self.constant is not None:
            return self.constant.ravel().tolist()
        if self.partial is not None:
            return self.partial.ravel().tolist()
        return [None] * self.size if self.size is not None and self.size <= SHAPE_LIKE_SIZE else None

    @property
    def sizes(self) -> np.ndarray | None:
        """Returns the `elements` of a shape-like tensor in its own shape, as an object array."""
        is_small = self.size is not None and self.size <= SHAPE_LIKE_SIZE
        return np.array(self.elements, object).reshape(self.dims) if is_small else None  # type: ignore[arg-type]

    def join(self, other: "Fact") -> "Fact":
        """Returns what holds of a value that may be either of two."""
        if self.dims is None or other.dims is None or len(self.dims) != len(other.dims):
            return Fact(self.type or other.type)
        pairs = zip(self.dims, other.dims, strict=True)
        return Fact(self.type or other.type, tuple(one if one == another else None for one, another in pairs))

    def type_proto(self) -> onnx.TypeProto:
        assert self.type is not None
        if isinstance(self.type, ir.TensorType):
            return onnx.helper.make_tensor_type_proto(self.type.dtype, self.dims)
        proto = ir.serde.serialize_type(self.type)
        if self.dims is not None:
            ir.serde.serialize_shape_into(proto, ir.Shape(self.dims))
        return proto


UNKNOWN = Fact()
SHAPE_LIKE_SIZE = 64
# Shapes follow from small constants, such as axes and sizes, and never from weights.
LARGEST_SETTING = 256


def stated_fact(value: ir.Value | None) -> Fact:
    """Returns what the value says of itself."""
    if value is None:
        return UNKNOWN
    tensor = value.const_value
    if tensor is not None:
        content = None if tensor.dtype == ir.DataType.STRING else tensor.numpy()
        return Fact(ir.TensorType(tensor.dtype), tuple(tensor.shape.numpy()), content)
    if value.shape is None:
        return Fact(value.type)
    dims = (size.value if isinstance(size, ir.SymbolicDim) else size if size >= 0 else None for size in value.shape)
    return Fact(value.type, tuple(dims))


def state_fact(value: ir.Value, fact: Fact, unnamed: Container[Dim] = ()) -> None:
    """Writes a fact's type and shape on its value, leaving out the names of sizes that are `unnamed`."""
    if isinstance(fact.type, ir.TensorType):
        value.type = ir.TensorType(fact.type.dtype)  # Types are mutable, so values do not share them.
    elif fact.type is not None:
        value.type = fact.type
    dims = fact.dims
    value.shape = None if dims is None else ir.Shape(None if size in unnamed else size for size in dims)


def filled_dims(found: Dims | None, hint: Dims | None) -> Dims | None:
    """Returns `found`, with its unknown sizes taken from `hint`."""
    if found is None or hint is None or len(found) != len(hint):
        return hint if found is None else found
    return tuple(
        other if one is None or (isinstance(other, int) and not isinstance(one, int)) else one
        for one, other in zip(found, hint, strict=True)
    )


def quotient(whole: Sequence[Dim], part: Sequence[Dim]) -> Dims | None:
    """Divides the product of `whole` by that of `part`, or gives None if that may leave a remainder.

    The result has one spelling: a number unless it is 1, and then names in order.
    """
    if None in whole or None in part:
        return None
    top, bottom = (math.prod(size for size in dims if isinstance(size, int)) for dims in (whole, part))
    above, below = (Counter(size for size in dims if isinstance(size, str)) for dims in (whole, part))
    if bottom == 0 or top % bottom or below - above:
        return None
    return (*[top // bottom] * (top != bottom), *sorted((above - below).elements()))


def slice_cuts(node: ir.Node, inputs: Sequence[Fact]) -> list[tuple] | None:
    """Returns the axis, the start, the end and the step of each cut that a Slice makes, as far as they are known."""
    settings: list = [fact.elements if value else [] for value, fact in zip(node.inputs[1:], inputs[1:], strict=True)]
    if None in settings:
        return None
    starts, ends, axes, steps, *_ = [*settings, (), ()]
    return list(zip(axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=False))


def static_only(dims: Dims | None) -> tuple[int | None, ...] | None:
    return None if dims is None else tuple(size if isinstance(size, int) else None for size in dims)
