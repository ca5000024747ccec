"""Moves depthwise work from the ALU to the conv engine, where that evens out the two engines' loads."""

from collections.abc import Sequence

from vaikit.codegen.operations import EngineOp, Kind
from vaikit.codegen.planning.layouts import OpGraph, can_stack_rows
from vaikit.isa import Engine

WEIGHT_ROOM = 0.9
"""Work is moved only while all of a cascade's weights fit in this share of the banks, and so are loaded once."""

_SLOWEST_TWIN = 2.2


def twin_of(op: EngineOp, graph: OpGraph) -> EngineOp | None:
    """Returns the same depthwise convolution for the conv engine, unless it would be far slower there."""
    if op.kind != Kind.ALU or not op.parameters:
        return None
    twin = op.on_conv_engine(Kind.DIAGONAL_CONV)
    fits = twin.fits_engine and twin.rows_at_once and can_stack_rows(twin, graph.output[op].layout.rows_per_bank)
    return twin if fits and twin.cycles < _SLOWEST_TWIN * op.cycles else None


def twin_shares(ops: Sequence[EngineOp], twins: dict[EngineOp, EngineOp], strips: int) -> dict[EngineOp, float]:
    """Returns the share of each operation's stripes that its twin computes.

    Whole operations move, those first that lose least by it, so that few twins need their weights loaded.
    """
    cycles = {op: op.cycles_in_strips(strips) for op in ops}
    added = {op: twins[op].cycles_in_strips(strips) for op in ops if op in twins}
    excess: float = sum(cycles[op] if op.engine == Engine.MISC else -cycles[op] for op in ops)
    room = WEIGHT_ROOM * ops[0].target.bank_depth - sum(op.weight_lines * op.groups for op in ops)
    shares = {}
    for op in sorted(added, key=lambda op: added[op] / cycles[op]):
        lines = twins[op].weight_lines * op.groups
        if excess > 0 and lines <= room:
            shares[op] = min(1, excess / (added[op] + cycles[op]))
            excess -= added[op] + cycles[op]
            room -= lines
    return shares
