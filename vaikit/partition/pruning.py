"""Pruning finds the lowered operators that would only add a call or a crossing."""

from collections.abc import Collection

import onnx_ir as ir

from vaikit.constraints.fallbacks import Fallback
from vaikit.ir import ops
from vaikit.ir.matching import is_op
from vaikit.ir.metadata import layers_of, position_of
from vaikit.ir.nodes import dpu_op, known_shape
from vaikit.partition.schedule import Flow, Phases, clusters

Fallbacks = dict[ir.Node, Fallback]


def final_concats(flow: Flow, on_dpu: Collection[ir.Node]) -> Fallbacks:
    """Finds the Concats of different layers' results, such as class and box heads, that only leave the DPU."""
    moving = {node for node in on_dpu if _moves(node)}
    feeds_arithmetic: set[ir.Node] = set()
    for node in reversed(flow.nodes):
        if node in on_dpu and (node not in moving or not feeds_arithmetic.isdisjoint(flow.consumers(node))):
            feeds_arithmetic.add(node)

    # Moving a tensor keeps its scale, so each moved value is traced to the tensor whose scale it has.
    scale_of: dict[ir.Value, ir.Value] = {}
    chosen = {}
    for node in flow.nodes:
        if node not in moving:
            continue
        scales = {scale_of.get(value, value) for value in flow.inputs[node]}
        if len(scales) == 1:
            scale_of[node.outputs[0]] = scales.pop()
        elif node not in feeds_arithmetic and not _is_pinned(node) and not _joins_one_layer(node, scales):
            chosen[node] = Fallback.SCALES
    return chosen


def _joins_one_layer(concat: ir.Node, parts: Collection[ir.Value]) -> bool:
    """A rewrite may have split one layer, such as a grouped convolution. The user's model has one tensor there."""
    layers = set(layers_of(concat))
    for part in parts:
        producer = part.producer()
        layers &= set(layers_of(producer)) if producer else set()
    return bool(layers)


def joins_of_cpu_values(flow: Flow, on_dpu: Collection[ir.Node]) -> Fallbacks:
    """Finds the nodes whose inputs are all on the CPU anyway, such as the product in x * sigmoid(x)."""
    chosen: Fallbacks = {}
    read_on_cpu = {value for node in flow.nodes if node not in on_dpu for value in flow.inputs[node]}
    for node in flow.nodes:
        inputs = flow.inputs[node]
        if node not in on_dpu or len(inputs) < 2 or _is_pinned(node) or _is_heavy(node):
            continue
        producers = {value: value.producer() for value in inputs}
        made_on_cpu = {value for value, each in producers.items() if each and (each not in on_dpu or each in chosen)}
        # An input that another DPU node reads has to cross anyway, so nothing would be saved.
        is_shared = any(reader is not node and reader in on_dpu for value in inputs for reader in flow.readers[value])
        if made_on_cpu and not is_shared and all(value in made_on_cpu or value in read_on_cpu for value in inputs):
            chosen[node] = Fallback.OPERANDS
    return chosen


def idle_clusters(flow: Flow, phases: Phases) -> Fallbacks:
    """Finds the clusters with no convolution or pool. A model that is element-wise throughout stays on the DPU."""
    groups = clusters(flow, phases)
    heavy = [any(map(_is_heavy, group)) for group in groups]
    has_heavy_work = any(heavy)
    chosen: Fallbacks = {}
    for group, is_heavy in zip(groups, heavy, strict=True):
        if is_heavy or (any(map(_is_pinned, group)) and not all(is_op(node, ops.Reshape) for node in group)):
            continue
        if all(map(_moves, group)):
            chosen.update(dict.fromkeys(group, Fallback.MOVEMENT))
        elif has_heavy_work or any(not group.issuperset(flow.producers[node]) for node in group):
            chosen.update(dict.fromkeys(group, Fallback.ELEMENTWISE))
    return chosen


def _moves(node: ir.Node) -> bool:
    op = dpu_op(node)
    return isinstance(op, ops.Movement) and op.fused_activation == "none"


def _is_heavy(node: ir.Node) -> bool:
    op = dpu_op(node)
    if isinstance(op, ops.DepthwiseConv):  # With one tap, it is how the DPU scales and shifts.
        return known_shape(node.inputs[1])[1:3] != (1, 1)
    return isinstance(op, ops.Convolution | ops.BatchMatMul | ops.Pool)


def _is_pinned(node: ir.Node) -> bool:
    """A quantized source model has prescribed how this node's result is rounded."""
    return position_of(node.outputs[0]) is not None
