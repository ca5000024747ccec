"""Orders layers so that each branch is finished before the next is begun, and drops those that no output needs."""

from collections.abc import Sequence

from vaikit.codegen.layers import Layer, producers_of
from vaikit.ir.dpu_graph import OUTPUT_REGION


def depth_first(layers: Sequence[Layer]) -> list[Layer]:
    """The longest branch goes first, so that the result of a short one need not be kept waiting."""
    rank = {layer: index for index, layer in enumerate(layers)}
    sources = {layer: {source for group in found for source in group} for layer, found in producers_of(layers).items()}
    depth: dict[Layer, int] = {}
    for layer in layers:
        depth[layer] = 1 + max((depth[source] for source in sources[layer]), default=0)
    ordered: dict[Layer, None] = {}
    stack = [(layer, False) for layer in reversed(layers) if layer.output.buffer.region == OUTPUT_REGION]
    while stack:
        layer, ready = stack.pop()
        if ready:
            ordered[layer] = None
        elif layer not in ordered:
            stack.append((layer, True))
            stack += (
                (source, False) for source in sorted(sources[layer], key=lambda source: (depth[source], -rank[source]))
            )
    return list(ordered)


def without_unread(layers: Sequence[Layer]) -> list[Layer]:
    needed = set(depth_first(layers))
    return [layer for layer in layers if layer in needed]
