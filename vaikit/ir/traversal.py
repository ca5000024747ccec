"""These functions walk a graph of any kind of node. None recurses, since chains may be very long."""

from collections.abc import Callable, Iterable
from graphlib import CycleError
from typing import TypeVar

T = TypeVar("T")


def reachable(roots: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> set[T]:
    """Returns the roots and all that they lead to. The graph may have cycles."""
    found, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += neighbours(node)
    return found


def components(nodes: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> list[set[T]]:
    """Returns what each node leads to, unless an earlier one led to it. With two-way edges, these do not overlap."""
    found, seen = [], set[T]()
    for node in nodes:
        if node not in seen:
            found.append(reachable([node], neighbours))
            seen |= found[-1]
    return found


def in_order(roots: Iterable[T], sources: Callable[[T], Iterable[T]]) -> list[T]:
    """Returns the roots and all that they need, depth first, or raises CycleError with a node that needs itself."""
    order: dict[T, None] = {}
    entered = set()
    stack: list[tuple[T | None, Iterable[T]]] = [(None, iter(roots))]
    while stack:
        node, remaining = stack[-1]
        source = next((each for each in remaining if each not in order), None)
        if source is None:
            stack.pop()
            if node is not None:
                order[node] = None
        elif source in entered:
            raise CycleError(source)
        else:
            entered.add(source)
            stack.append((source, iter(sources(source))))
    return list(order)
