"""These helpers keep names apart, sort them, and help with mistyped ones."""

import difflib
import re
import shlex
from collections.abc import Iterable

import onnx_ir as ir

from vaikit.ir.nodes import all_values


class UniqueNames:
    """Hands out each name once, adding a number to repeats."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._repeats = dict.fromkeys(taken, 0)

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._repeats:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted]}"
        self._repeats[name] = 0
        return name


def natural_key(name: str) -> str:
    """Sorts output_10 after output_9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)


def as_typed(flag: str, value: object) -> str:
    """Returns a flag and its value as they are typed in a shell. A layer's name may hold spaces or semicolons."""
    return shlex.join([flag, str(value)])


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns a sentence, with a leading space, that offers the nearest known names; or nothing."""
    candidates = list(dict.fromkeys(known))
    containing = [candidate for candidate in candidates if name and name.lower() in candidate.lower()]
    nearest = list(dict.fromkeys([*difflib.get_close_matches(name, candidates), *containing]))[:3]
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def make_names_unique(graph: ir.Graph) -> None:
    """Renames repeats, across all nested graphs. The graph's inputs and outputs keep their names."""
    # An empty name marks an optional output that is left out.
    present = (value for value in all_values(graph) if value.name != "" or value.producer() is None)
    values = dict.fromkeys([*graph.inputs, *graph.outputs, *present])
    nodes = [node for scope in (graph, *graph.subgraphs()) for node in scope]
    for items in (values, nodes):
        names = UniqueNames(item.name for item in items if item.name)
        seen = set()
        for item in items:
            if not item.name or item.name in seen:
                item.name = names.claim(item.name or getattr(item, "op_type", "value"))
            seen.add(item.name)
