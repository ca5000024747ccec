"""Follows `arange(batch)` where it only makes each sample index its own row, as in `x[arange(batch), picked]`.

PyTorch's exporters write that for attention masks and for assignments to a slice: as the first column of GatherND's
or ScatterND's indices, or as an offset into the flattened tensor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from vaikit.ir.analysis.axes import NotFollowed, Operands, SampleAxis
from vaikit.ir.analysis.batch_sizes import Multiple, product
from vaikit.ir.analysis.facts import Dims
from vaikit.ir.matching import VIEWS

_KEEP_VALUES = (*VIEWS, "Cast", "Expand", "Slice")


@dataclass(frozen=True)
class SampleNumbers:
    """Each element is the number of its sample, times `stride`."""

    samples: SampleAxis
    stride: Dims = ()
    has_offset: bool = False
    """Something has been added that depends on that sample alone."""
    is_first_column: bool = False
    """Only index 0 of the last axis holds the numbers."""


def numbered_range(x: Operands, states: Sequence[Any]) -> SampleNumbers:
    start, limit, step = states
    is_plain = start is None and step is None and (x.elements(0), x.elements(2)) == ([0], [1])
    if not is_plain or not isinstance(limit, np.ndarray) or limit.item() != Multiple(()):
        raise NotFollowed
    return SampleNumbers(SampleAxis(0))


def follow_numbers(x: Operands, states: Sequence[Any], follow: Callable[[list], Sequence[Any]]) -> Any:
    """Gives the state of a node that reads the numbers. `follow` gives it for inputs in other states."""
    ((index, numbers),) = ((index, state) for index, state in enumerate(states) if isinstance(state, SampleNumbers))
    name, samples = "" if x.node.domain else x.node.op_type, numbers.samples
    plain = [samples if state is numbers else state for state in states]
    if name in ("Shape", "Size"):
        return follow(plain)[0]
    if numbers.is_first_column:
        if index == 1 and plain[0] == SampleAxis(0) and name == "GatherND" and not x.get("batch_dims"):
            return samples
        if index == 1 and plain[0] == SampleAxis(0) and name == "ScatterND" and plain[2] == samples:
            return plain[0]
    elif name == "Gather" and index == 1:
        axis = x.get("axis", 0) % x.rank()
        if plain[0] == SampleAxis(axis, (), numbers.stride) and (numbers.stride or not numbers.has_offset):
            return replace(samples, axis=samples.axis + axis)
    elif name == "Add" or (name in _KEEP_VALUES and index == 0):
        return replace(numbers, samples=follow(plain)[0], has_offset=numbers.has_offset or name == "Add")
    elif name == "Mul" and plain[1 - index] is None and not numbers.has_offset:
        (factor,) = x.elements(1 - index)
        return SampleNumbers(follow(plain)[0], product((*numbers.stride, factor)))
    elif name == "Concat" and index == 0 and numbers == SampleNumbers(samples) and _joins_columns(x):
        return SampleNumbers(follow(plain)[0], is_first_column=True)
    elif name == "Max":  # Exporters take it only for its broadcast shape. No axis has this stride, so it indexes none.
        return SampleNumbers(follow(plain)[0], product([None]), has_offset=True)
    raise NotFollowed


def _joins_columns(x: Operands) -> bool:
    return x.get("axis") % x.rank() == x.rank() - 1 and (x.facts[x.node.inputs[0]].dims or ())[-1] == 1
