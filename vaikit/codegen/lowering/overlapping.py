"""Gives an idle compute engine something to do while the other works, where tiling by rows cannot."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vaikit.codegen.geometry import channels_of, even_pieces
from vaikit.codegen.operations import Dataflow, EngineOp, Kind, Parameters
from vaikit.codegen.views import Buffer
from vaikit.ir.dpu_graph import WORKSPACE_REGION
from vaikit.ir.shift_limits import MAX_CUT

# A part of a pool should take about this long, so that its start-up and its own save hardly show.
_POOL_PART_CYCLES = 1000
_MOST_PARTS = 8
_LARGEST_WEIGHT_SHIFT = 6


def pipeline_global_pools(ops: Sequence[EngineOp]) -> list[EngineOp]:
    """Cuts a convolution and the pool of its whole output by channels, so that the pool can start before the end."""
    flow = Dataflow(ops)
    replaced: dict[EngineOp, list[EngineOp]] = {}
    for conv in ops:
        if conv.kind != Kind.CONV or not (pool := _sole_reader(conv, flow)) or pool.kind != Kind.ALU:
            continue
        count = min(pool.cycles // _POOL_PART_CYCLES, pool.groups, _MOST_PARTS)
        if pool.output.pixels == 1 and count > 1:
            replaced[conv], replaced[pool] = [], []
            for part in even_pieces(range(pool.groups), count):
                channels = channels_of(part, pool.output, pool.target)
                replaced[pool] += (conv.with_channels(channels), pool.with_channels(channels))
    return [part for op in ops for part in replaced.get(op, [op])]


def move_sums_to_conv_engine(ops: Sequence[EngineOp]) -> list[EngineOp]:
    """Makes sums into 1x1 convolutions over both operands, for as long as the misc engine is by far the busier."""
    flow = Dataflow(ops)
    # Whatever has weights can go to the conv engine later, when cascades are planned.
    excess = sum(op.cycles * (-1 if op.parameters else 1) for op in ops)
    replaced: dict[EngineOp, EngineOp] = {}
    for op in ops:
        sources = [found[0] for found in flow.sources[op] if len(found) == 1 and _sole_reader(found[0], flow)]
        if op.kind != Kind.ELEW or len(sources) != 2 or excess < 2 * op.cycles:
            continue
        if rewritten := _sum_as_convolution(op, [replaced.get(source, source) for source in sources]):
            replaced.update(zip((*sources, op), rewritten, strict=True))
            excess -= 2 * op.cycles
    return [replaced.get(op, op) for op in ops]


def _sole_reader(op: EngineOp, flow: Dataflow) -> EngineOp | None:
    """Returns the only operation that needs this one's result, if it takes the whole result as an image."""
    if len(flow.readers[op]) != 1 or op.mirrors or op.output.buffer.region != WORKSPACE_REGION:
        return None
    (reading,) = flow.readers[op]
    return reading.op if reading.image == op.output else None


def _sum_as_convolution(op: EngineOp, sources: Sequence[EngineOp]) -> list[EngineOp] | None:
    """Returns the two sources, writing side by side in one pixel, and a convolution that adds its two halves."""
    rows, columns, channels = op.output.shape
    # Reading both halves is free only while writing takes longer.
    if channels % op.target.channel_parallel or 2 * op.groups > op.target.pixel_parallel or op.output.bounds:
        return None
    finest, stored = max(op.read_shifts), op.arithmetic["shift_write"]
    left = stored if stored < 16 else 16 - stored
    scale = max(finest, left)
    # An ELEW keeps two fraction bits of each operand, which shows in the result only if that is shifted far left.
    if (
        op.arithmetic["elew_type"]
        or scale > _LARGEST_WEIGHT_SHIFT
        or scale - left > MAX_CUT
        or (finest > 2 and left > 1)
    ):
        return None
    if any(source.kind == Kind.ALU and not (source.parameters and source.is_pointwise) for source in sources):
        return None
    both = Buffer((rows, columns, 2 * channels)).view
    halves = [
        replace(
            source.on_conv_engine(Kind.DIAGONAL_CONV) if source.kind == Kind.ALU else source,
            output=both.part(channels=range(half * channels, (half + 1) * channels)),
        )
        for half, source in enumerate(sources)
    ]
    weights = np.hstack([np.eye(channels, dtype=np.int8) << (scale - shift) for shift in op.read_shifts])
    fields = {"act_type": op.arithmetic["act_type"], "shift_cut": scale - left, "shift_bias": 0}
    parameters = Parameters(weights[:, None, None], np.zeros(channels, np.int8))
    return [*halves, replace(op, kind=Kind.CONV, inputs=(both,), arithmetic=fields, parameters=parameters)]
