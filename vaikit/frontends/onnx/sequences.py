"""Removes sequences that only carry the parts of a split or a concatenation, so that each part has its own shape."""

import onnx_ir as ir

from vaikit.frontends.onnx.source_node import SourceNode, converts
from vaikit.ir.builder import integers


def _maker(call: SourceNode) -> ir.Node | None:
    sequence = call.inputs[0]
    node = sequence.producer() if isinstance(sequence, ir.Value) else None
    return node if node is not None and not node.domain else None


@converts("SequenceAt")
def _sequence_at(call: SourceNode) -> ir.Value | None:
    maker, place = _maker(call), call.fact(1).constant
    if maker is None or place is None:
        return None
    if maker.op_type == "SequenceConstruct":
        return call.op("Identity", maker.inputs[place.item()])
    if maker.op_type != "SplitToSequence" or place.item() < 0:
        return None
    whole, axis, index = maker.inputs[0], maker.attributes.get_int("axis", 0), place.item()
    if len(maker.inputs) == 1:
        kept = maker.attributes.get_int("keepdims", 1)
        return call.op("Gather", whole, integers([index] if kept else index), axis=axis)
    sizes = call.builder.facts[maker.inputs[1]].constant
    if sizes is None:
        return None
    start, size = (sizes[:index].sum(), sizes[index]) if sizes.ndim else (index * sizes, sizes)
    return call.op("Slice", whole, integers([start]), integers([start + size]), integers([axis]))


@converts("ConcatFromSequence")
def _concat_from_sequence(call: SourceNode) -> ir.Value | None:
    maker, axis = _maker(call), call.get("axis")
    if maker is None or maker.op_type != "SequenceConstruct":
        return None
    stacks = call.get("new_axis")
    parts = [call.op("Unsqueeze", part, integers([axis])) if stacks else part for part in maker.inputs]
    return call.op("Concat", *parts, axis=axis)
