"""Orders operations so that each branch is finished before the next is begun, and drops those that no output needs."""

from collections.abc import Sequence

from vaikit.codegen.operations import EngineOp, producers_of
from vaikit.ir.dpu_graph import OUTPUT_REGION
from vaikit.ir.traversal import in_order


def depth_first(ops: Sequence[EngineOp]) -> list[EngineOp]:
    """The longest branch goes first, so that the result of a short one need not be kept waiting."""
    rank = {op: index for index, op in enumerate(ops)}
    sources = {op: {source for group in found for source in group} for op, found in producers_of(ops).items()}
    depth: dict[EngineOp, int] = {}
    for op in ops:
        depth[op] = 1 + max((depth[source] for source in sources[op]), default=0)
    ends = (op for op in ops if op.output.buffer.region == OUTPUT_REGION)
    return in_order(ends, lambda op: sorted(sources[op], key=lambda source: (-depth[source], rank[source])))


def without_unread(ops: Sequence[EngineOp]) -> list[EngineOp]:
    needed = set(depth_first(ops))
    return [op for op in ops if op in needed]
