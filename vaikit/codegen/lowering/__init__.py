"""Lowers a graph's operators to operations that fit the engines and keep them full. Every change here is exact."""

from vaikit.arch import Target
from vaikit.codegen.lowering.folding import fold_sequences
from vaikit.codegen.lowering.operators import lower_operators
from vaikit.codegen.lowering.ordering import depth_first, without_unread
from vaikit.codegen.lowering.overlapping import move_sums_to_conv_engine, pipeline_global_pools
from vaikit.codegen.lowering.packing import pack_thin_channels
from vaikit.codegen.lowering.splitting import split_oversized
from vaikit.codegen.lowering.subsampling import drop_unread_pixels
from vaikit.codegen.lowering.transposing import transpose_flat_maps
from vaikit.codegen.operations import EngineOp
from vaikit.codegen.views import Buffer
from vaikit.ir.dpu_graph import DpuGraph


def lower(
    graph: DpuGraph, target: Target, *, folds: bool = True, transposes: bool = True
) -> tuple[list[EngineOp], dict[str, Buffer]]:
    """Returns the operations in running order, and the buffers of the graph's inputs and outputs by name."""
    ops, ports = lower_operators(graph, target)
    ops = drop_unread_pixels(depth_first(ops))
    ops = pack_thin_channels(fold_sequences(ops, target) if folds else ops)
    ops = transpose_flat_maps(ops) if transposes else ops
    ops = without_unread(split_oversized(ops))
    return move_sums_to_conv_engine(pipeline_global_pools(ops)), ports
