"""Follows the batch size through shape arithmetic, element by element.

A model may use its batch size to give a tensor a shape. Any other use makes a sample's result depend on the batch.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.axes import NotFollowed
from vaikit.ir.analysis.evaluate import MOVEMENTS, data_count, move
from vaikit.ir.analysis.facts import Dim, Dims, quotient
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.matching import made_by

_UNKNOWN_FACTORS = (f"unknown factor {number}" for number in itertools.count())


@dataclass(frozen=True)
class Multiple:
    """This stands for the batch size times the product of `factors`."""

    factors: Dims


def product(sizes: Sequence[Dim]) -> Dims:
    """Gives the factors of a product. If one is unknown, the result is a name that equals no other."""
    factors = quotient(sizes, ())
    return (next(_UNKNOWN_FACTORS),) if factors is None else factors


def size_elements(value: ir.Value | None, facts: ShapeAnalysis) -> np.ndarray:
    """Gives the content of a small tensor, as far as it is known, in an array that can also hold a Multiple."""
    if (sizes := facts[value].sizes) is None:
        raise NotFollowed
    return sizes


def compute_sizes(node: ir.Node, given: list[np.ndarray | None], facts: ShapeAnalysis) -> list[np.ndarray]:
    """Computes a node's outputs. `given` has the content of each input that holds a Multiple, and None for others."""
    count = data_count(node)
    if any(array is not None for array in given[count:]):
        raise NotFollowed
    data = [size_elements(node.inputs[at], facts) if array is None else array for at, array in enumerate(given[:count])]
    results = None
    if node.op_type in MOVEMENTS:
        results = move(node, data, [facts[value] for value in node.inputs], [facts[value] for value in node.outputs])
    elif node.op_type in ("Abs", "Ceil", "Floor") or (node.op_type == "Cast" and _holds_sizes(node.outputs[0], facts)):
        results = data
    elif node.op_type == "ReduceProd" and data[0].ndim == 1:
        total = np.frompyfunc(lambda one, other: _combine("Mul", one, other), 2, 1).reduce(data[0])
        results = [np.full(size_elements(node.outputs[0], facts).shape, total, object)]
    elif node.op_type == "Where" and given[0] is None and _tests_for_minus_one(node):
        results = [data[2]]
    elif len(data) == 2:
        results = [np.frompyfunc(lambda one, other: _combine(node.op_type, one, other), 2, 1)(*data)]
    if results is None:
        raise NotFollowed
    return [np.asarray(array, object) for array in results]


def _holds_sizes(value: ir.Value, facts: ShapeAnalysis) -> bool:
    return (facts[value].dtype or ir.DataType.BOOL).itemsize >= 4


def _tests_for_minus_one(where: ir.Node) -> bool:
    """Recognizes PyTorch's `expand`, which replaces each -1 in a shape. No Multiple is -1."""
    test = made_by(where.inputs[0], "Equal")
    return test is not None and test.inputs[0] is where.inputs[2]


def _combine(op_type: str, one: Any, other: Any) -> Any:
    if not isinstance(one, Multiple):
        if not isinstance(other, Multiple):
            is_product = op_type == "Mul" and isinstance(one, int) and isinstance(other, int)
            return one * other if is_product else None
        if op_type not in ("Add", "Equal", "Max", "Mul"):
            raise NotFollowed
        one, other = other, one
    if isinstance(other, float) and other.is_integer():
        other = int(other)
    is_number = isinstance(other, int)
    if (op_type, other) in (("Add", 0), ("Sub", 0), ("Max", 0), ("Max", 1)):
        return one
    if op_type == "Equal" and is_number and other < 1:
        return False
    if op_type == "Mul" and (other > 0 if is_number else not isinstance(other, Multiple | float)):
        return Multiple(product((*one.factors, other)))
    if op_type == "Div" and isinstance(other, int | str) and (factors := quotient(one.factors, (other,))) is not None:
        return Multiple(factors)
    raise NotFollowed
