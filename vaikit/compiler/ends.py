"""This module finds what users' own VART programs need to know of the model around the DPU's subgraphs."""

import itertools
import math
from collections.abc import Sequence

import onnx_ir as ir

from vaikit.compiler.variant import Variant
from vaikit.ir.matching import VIEWS, only_local_reader, source_behind, transpose_order
from vaikit.ir.metadata import is_on_dpu
from vaikit.ir.nodes import known_shape, static_shape
from vaikit.ir.subgraphs import subgraphs
from vaikit.xmodel.assemble import ModelEnds


def model_ends(variants: Sequence[Variant]) -> ModelEnds:
    """A DPU tensor that is an input or an output of the model, in another layout, takes that one's name."""
    names, finals = {}, {}
    for variant in variants:
        for subgraph in (each for each in subgraphs(variant.model) if each.device == "DPU"):
            for value in subgraph.inputs:
                if (source := source_behind(value, _is_cpu_view)).is_graph_input():
                    names[subgraph.name, str(value.name)] = str(source.name)
            for value in subgraph.outputs:
                views = _views_after(value)
                if views[-1].is_graph_output():
                    names[subgraph.name, str(value.name)] = str(views[-1].name)
                elif final := _final_operator(views):
                    finals[subgraph.name, str(value.name)] = final
        names |= variant.xmodel_names
    return ModelEnds(names, finals)


def _is_cpu_view(node: ir.Node) -> bool:
    """The DPU's own Reshape and Identity count too, where they are placed on the CPU."""
    return node.op_type in VIEWS and not is_on_dpu(node)


def _views_after(value: ir.Value) -> list[ir.Value]:
    """Returns the value, and each of the views that follow it and that nothing else reads."""
    views = [value]
    while (node := only_local_reader(views[-1])) and _is_cpu_view(node):
        views.append(node.outputs[0])
    return views


def _final_operator(views: Sequence[ir.Value]) -> tuple[str, str] | None:
    """Returns the XIR type and the name of a last Sigmoid, or of a last Softmax over the DPU's channels."""
    node = only_local_reader(views[-1])
    if node is None or node.op_type not in ("Sigmoid", "Softmax"):
        return None
    result = _views_after(node.outputs[0])[-1]
    if not result.is_graph_output():
        return None
    if node.op_type == "Softmax" and not _is_channel_axis(views, node.attributes.get_int("axis", -1)):
        return None
    return node.op_type.lower(), str(result.name)


def _is_channel_axis(views: Sequence[ir.Value], axis: int) -> bool:
    """Follows the channels of the DPU's tensor through its views, and tells whether they end up on `axis`."""
    channels, place = known_shape(views[0])[-1], len(known_shape(views[0])) - 1
    for before, after in itertools.pairwise(views):
        node, shape = after.producer(), static_shape(after)
        if node is None or shape is None:
            return False
        if node.op_type == "Transpose":
            place = transpose_order(node).index(place)
            continue
        # A reshape keeps the channels whole if one of its axes has their number and their stride.
        stride = math.prod(known_shape(before)[place + 1 :])
        places = [k for k, size in enumerate(shape) if (size, math.prod(shape[k + 1 :])) == (channels, stride)]
        if not places:
            return False
        place = places[0]
    return axis % len(known_shape(views[-1])) == place
