"""From a graph's operators to layers that fit the engines and keep them full. Every change here is exact."""

from vaikit.arch import Target
from vaikit.codegen.layers import Layer
from vaikit.codegen.lowering.folding import fold_sequences
from vaikit.codegen.lowering.operators import lower_operators
from vaikit.codegen.lowering.ordering import depth_first, without_unread
from vaikit.codegen.lowering.packing import pack_thin_channels
from vaikit.codegen.lowering.splitting import split_oversized
from vaikit.codegen.lowering.subsampling import drop_unread_pixels
from vaikit.codegen.lowering.turning import turn_flat_maps
from vaikit.codegen.views import Buffer
from vaikit.ir.dpu_graph import DpuGraph


def lower(graph: DpuGraph, target: Target) -> tuple[list[Layer], dict[str, Buffer]]:
    """The layers in running order, and the buffers of the graph's inputs and outputs by name."""
    layers, ports = lower_operators(graph, target)
    layers = drop_unread_pixels(depth_first(layers))
    layers = fold_sequences(layers, target)
    layers = pack_thin_channels(layers, target)
    layers = turn_flat_maps(layers, target)
    return without_unread(split_oversized(layers, graph.steps, target)), ports
