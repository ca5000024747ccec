"""Transposes the height and width of flat maps, so that their long axis fills the engines' rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from vaikit.codegen.geometry import transfer_cycles
from vaikit.codegen.operations import Dataflow, EngineOp, KernelWindow, Parameters
from vaikit.codegen.views import ImageView

# Transposed rows are scattered in DDR, so transposing has to be clearly faster.
_HANDICAP = 1.15


def transpose_flat_maps(ops: Sequence[EngineOp]) -> list[EngineOp]:
    """Chooses for each operation whether to transpose it, as the shortest path through a trellis of two states.

    Neighbours that lie differently can meet only in DDR. Changing state therefore costs a save and a load, and whole
    runs of operations are transposed together.
    """
    flow = Dataflow(ops)
    transposed_parameters: dict[Parameters, Parameters] = {}
    totals = [0.0, 0.0]  # The cheapest path so far that ends upright, and the cheapest that ends transposed.
    trellis: list[list[tuple[EngineOp, int]]] = []  # In each state: the operation, and the best state before it.
    for op in ops:
        transposed, is_computed = _transposed(op, transposed_parameters), list(map(bool, flow.sources[op]))
        own = [_cycles(each, is_computed, bool(flow.readers[op])) for each in (op, transposed)]
        can_transpose = all(map(_is_plain, (*op.inputs, *op.writes))) and transposed.fits_banks
        own[1] = own[1] * _HANDICAP if can_transpose else math.inf
        change = 2 * sum(transfer_cycles(view, op.target) for view in compress(transposed.inputs, is_computed))
        best = [min((totals[before] + change * (before != state), before) for before in (0, 1)) for state in (0, 1)]
        totals = [total + cycles for (total, _), cycles in zip(best, own, strict=True)]
        trellis.append([(op, best[0][1]), (transposed, best[1][1])])
    chosen, state = [], totals.index(min(totals))
    for states in reversed(trellis):
        op, state = states[state]
        chosen.append(op)
    return chosen[::-1]


def _cycles(op: EngineOp, is_computed: list[bool], is_read: bool) -> float:
    """Returns the time for computing, and for moving the graph's own inputs and outputs."""
    moved = [view for view, computed in zip(op.inputs, is_computed, strict=False) if not computed]
    moved += () if is_read else op.writes
    return op.cycles + sum(transfer_cycles(view, op.target) for view in moved)


def _is_plain(view: ImageView) -> bool:
    """It is not ragged, and no two of its pixels overlap in DDR."""
    strides = ((view.rows, view.row_stride), (view.columns, view.column_stride))
    return not (
        view.bounds or view.row_bounds or any(count > 1 and stride < view.channels for count, stride in strides)
    )


def _transposed(op: EngineOp, known: dict[Parameters, Parameters]) -> EngineOp:
    kernel, strides, top, left = op.window
    window = KernelWindow(kernel[::-1], strides[::-1], left, top)
    parameters = op.parameters and known.setdefault(op.parameters, op.parameters.swapped())
    return replace(op.with_images(ImageView.swapped), window=window, parameters=parameters)
