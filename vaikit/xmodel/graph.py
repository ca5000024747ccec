"""These classes hold the contents of an xmodel, as plain data."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from graphlib import CycleError, TopologicalSorter
from typing import Any

from vaikit.errors import ModelError
from vaikit.xmodel.attributes import Attributes


class DataType(IntEnum):
    """These are the element types. XINT is fixed point."""

    INT = 0
    UINT = 1
    XINT = 2
    XUINT = 3
    FLOAT = 4
    BFLOAT = 5


@dataclass(kw_only=True)
class Element:
    """Every part of the file has these fields."""

    attributes: Attributes = field(default_factory=dict)
    other_fields: bytes = field(default=b"", repr=False)
    """Fields that vaikit does not interpret, such as the operator definitions, are written back unchanged."""

    def get(self, name: str, default: Any = None) -> Any:
        """Returns the value of an attribute."""
        attribute = self.attributes.get(name)
        return default if attribute is None else attribute.value


@dataclass
class XirTensor(Element):
    name: str
    shape: tuple[int, ...]
    data_type: int = DataType.XINT
    bit_width: int = 8


@dataclass
class Op(Element):
    name: str
    type: str
    output: XirTensor
    arguments: dict[str, list[str]] = field(default_factory=dict)
    """Each argument lists the names of the ops, not of the tensors, that feed it."""

    @property
    def inputs(self) -> list[str]:
        """Names the ops that feed any argument."""
        return [name for names in self.arguments.values() for name in names]


@dataclass
class XirSubgraph(Element):
    """A leaf lists ops; any other subgraph lists children."""

    name: str
    op_names: list[str] = field(default_factory=list)
    children: list[XirSubgraph] = field(default_factory=list)

    def walk(self) -> Iterator[XirSubgraph]:
        yield self
        for child in self.children:
            yield from child.walk()

    def all_op_names(self) -> list[str]:
        return [name for subgraph in self.walk() for name in subgraph.op_names]


@dataclass
class Graph(Element):
    name: str
    ops: list[Op] = field(default_factory=list)
    root: XirSubgraph | None = None

    def ops_by_name(self) -> dict[str, Op]:
        return {op.name: op for op in self.ops}

    def sorted_ops(self) -> list[Op]:
        """Returns the ops, each after those that feed it, and otherwise in file order."""
        places = {op.name: place for place, op in enumerate(self.ops)}
        needs = [{places[name] for name in op.inputs} for op in self.ops]
        return [self.ops[place] for place in _topological_order(needs, "operators")]

    def sorted_subgraphs(self) -> list[XirSubgraph]:
        """Returns the root's children, each after those that feed it, and otherwise in file order."""
        children = self.root.children if self.root else []
        ops = self.ops_by_name()
        places = {name: place for place, child in enumerate(children) for name in child.all_op_names()}
        needs: list[set[int]] = [set() for _ in children]
        for name, place in places.items():
            needs[place] |= {places.get(source, place) for source in ops[name].inputs} - {place}
        return [children[place] for place in _topological_order(needs, "subgraphs")]

    def structure_problems(self) -> Iterator[str]:
        """Reports names that repeat or refer to nothing. The other methods assume that there are none."""
        ops = Counter(op.name for op in self.ops)
        yield from (f"two operators are named {name!r}" for name, count in ops.items() if count > 1)
        for op in self.ops:
            yield from (f"operator {op.name!r} reads the missing operator {n!r}" for n in op.inputs if n not in ops)
        for name in self.root.all_op_names() if self.root else ():
            if name not in ops:
                yield f"a subgraph lists the missing operator {name!r}"


def _topological_order(needs: list[set[int]], what: str) -> Iterator[int]:
    """Yields the lowest place whose needs have all been yielded, again and again."""
    sorter, ready = TopologicalSorter(dict(enumerate(needs))), list[int]()
    try:
        sorter.prepare()
    except CycleError:
        message = f"The xmodel's {what} feed each other in a cycle. The file is damaged; compile it again."
        raise ModelError(message) from None
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        yield ready[0]
        sorter.done(heapq.heappop(ready))
