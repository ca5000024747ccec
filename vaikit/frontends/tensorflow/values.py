"""These classes stand for the user's tensors during conversion, and carry them through loops and conditionals.

Besides the classes here, it can be a NumPy array (a constant) or a tensor of the builder's graph.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.tensorflow.graph_def import narrowed
from vaikit.frontends.tensorflow.raw_graph import DType, RawGraph, Shape, Spec, Tensor, assume_shape, size_of

Value = Any


@dataclass(frozen=True, eq=False)
class Complex:
    real: Tensor
    imag: Tensor

    @property
    def shape(self) -> Shape:
        return self.real.shape


@dataclass(frozen=True, eq=False)
class TensorList:
    """A TensorList or TensorArray is held as its elements, stacked."""

    items: Tensor
    sizes: Tensor | None = None
    """Where elements may differ in shape, they are padded to the largest, and this has each one's own shape."""
    blank: bool = False
    """Nothing was written yet, so the elements' shape is unknown, and `items` tells only their type and number."""


@dataclass(frozen=True)
class Variable:
    name: str


@dataclass(frozen=True, eq=False)
class Recording:
    """This input was a WAV file, or the name of one, and is now its samples."""

    samples: Tensor
    rate: int


def is_complex(value: Value) -> bool:
    return isinstance(value, Complex) or (isinstance(value, np.ndarray) and value.dtype.kind == "c")


def as_complex(builder: RawGraph, value: Value) -> Complex:
    if isinstance(value, Complex):
        return value
    return Complex(builder.tensor(np.array(value.real)), builder.tensor(np.array(value.imag)))


def from_pairs(pairs: Tensor) -> Complex:
    """Splits a tensor whose last axis holds the real and the imaginary part."""
    return Complex(*(tf.gather(pairs, part, axis=pairs.shape.rank - 1) for part in (0, 1)))


def to_pairs(value: Complex) -> Tensor:
    return tf.stack([value.real, value.imag], axis=-1)


def shaped(builder: RawGraph, tensors: TensorList, element: Shape) -> TensorList:
    """Returns a blank list, filled with zeros of this shape. They are empty along unknown dimensions."""
    if not tensors.blank:
        return tensors
    if element.rank is None:
        raise UnsupportedError("the rank of the list's elements is unknown; give the TensorArray an element_shape")
    unknown = builder.batch_size if builder.is_open_in_batch(element) else 0
    sizes = [size_of(tensors.items, 0), *(unknown if size is None else size for size in element)]
    return TensorList(tf.fill(sizes, tf.zeros([], tensors.items.dtype)))


def element_sizes(tensors: TensorList) -> Tensor:
    if tensors.sizes is not None:
        return tensors.sizes
    sizes = tf.tile(tf.shape(tensors.items)[None, 1:], [size_of(tensors.items, 0), 1])
    return assume_shape(sizes, [tensors.items.shape[0], tensors.items.shape.rank - 1])


@dataclass(frozen=True)
class CarriedType:
    """This much is known of a value whichever branch or iteration made it."""

    kind: Literal["tensor", "complex", "blank", "list", "ragged"]
    dtype: DType
    shape: Shape

    @staticmethod
    def of(value: Value) -> "CarriedType":
        if isinstance(value, TensorList):
            kind = "blank" if value.blank else "list" if value.sizes is None else "ragged"
            return CarriedType(kind, value.items.dtype, value.items.shape)  # type: ignore[arg-type]
        if is_complex(value):
            return CarriedType("complex", tf.float32, tf.TensorShape(value.shape))
        if not (isinstance(value, np.ndarray) or tf.is_tensor(value)):
            raise UnsupportedError("it chooses between variables or other resources")
        return CarriedType("tensor", narrowed(value.dtype), tf.TensorShape(value.shape))

    def joined(self, other: "CarriedType") -> "CarriedType":
        if self.kind == "blank" and other.kind != "blank":
            return other.joined(self)
        shape = other.shape.concatenate(self.shape[1:]) if other.kind == "blank" else other.shape
        kind = "ragged" if other.kind == "ragged" else self.kind
        return CarriedType(kind, self.dtype, self.shape.most_specific_compatible_shape(shape))

    def within(self, declared: Shape) -> "CarriedType":
        """Keeps only as much as the graph itself promises of a tensor."""
        if self.kind not in ("tensor", "complex"):
            return self
        promised = declared if declared.rank is not None else tf.TensorShape([None] * (self.shape.rank or 0))
        return replace(self, shape=self.shape.most_specific_compatible_shape(promised))

    @property
    def specs(self) -> list[Spec]:
        if self.kind == "ragged":
            return [(self.dtype, self.shape), (tf.int32, tf.TensorShape([self.shape[0], self.shape.rank - 1]))]
        return [(self.dtype, self.shape)] * (2 if self.kind == "complex" else 1)

    def split(self, builder: RawGraph, value: Value) -> list[Tensor]:
        """Returns a value of this form, as one tensor for each of the specs."""
        if self.kind == "tensor":
            return [builder.tensor(value)]
        if self.kind == "complex":
            value = as_complex(builder, value)
            return [value.real, value.imag]
        if self.kind != "blank":
            value = shaped(builder, value, self.shape[1:])
        return [value.items, element_sizes(value)] if self.kind == "ragged" else [value.items]

    def value(self, tensors: list[Tensor]) -> Value:
        if self.kind == "tensor":
            return tensors[0]
        if self.kind == "complex":
            return Complex(*tensors)
        return TensorList(tensors[0], tensors[1] if self.kind == "ragged" else None, self.kind == "blank")
