"""This module estimates one whole run of a partitioned model: the DPU, its calls, conversions and the CPU."""

from collections.abc import Mapping

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.fallbacks import hands_on, is_in_softmax_table, is_mere_view
from vaikit.cost.cpu import node_ms
from vaikit.cost.dpu import milliseconds, operator_cycles, transfer_cycles
from vaikit.cost.loops import iterations, runs_of_nodes
from vaikit.cost.macs import size_of
from vaikit.ir import ops
from vaikit.ir.matching import VIEWS, is_op, readers_beyond, source_behind
from vaikit.ir.metadata import is_on_dpu
from vaikit.ir.nodes import bodies_of, is_python, static_shape
from vaikit.ir.subgraphs import Subgraph, all_subgraphs, subgraphs
from vaikit.records import Estimate, SubgraphTime

# The runtime's own Python takes as long, in each run, as starting this many nodes.
_NODES_FOR_A_RUN = 100
# Decoding and suppressing a detector's few candidates takes about as long as this many.
_NODES_FOR_DECODING = 500


def cpu_only_ms(model: ir.Model, target: Target) -> float:
    """Returns the time of a model, at any stage, with no DPU."""
    runs = runs_of_nodes(model.graph)
    nodes = sum(count * node_ms(node, target) for node, count in runs.items())
    # A Python node is a step, and starts a session after it. In a body it also brings the iteration and its first one.
    steps = 1 + sum(count * (2 if node.graph is model.graph else 4) for node, count in runs.items() if is_python(node))
    return nodes + steps * target.costs.host.step_ns / 1e6 + _runtime_ms(model, target)


def _runtime_ms(model: ir.Model, target: Target) -> float:
    """The runtime reads each input twice, for its least and its greatest value, and copies each output."""
    rates, values = target.costs.host, sum(map(size_of, (*model.graph.inputs, *model.graph.outputs)))
    return (_NODES_FOR_A_RUN * rates.node_ns + 2 * values * rates.stream_ns) / 1e6


class RunTimes:
    """These are the times of a model's nodes and subgraphs in one run, with all their iterations and calls."""

    def __init__(
        self,
        model: ir.Model,
        target: Target,
        cycles: Mapping[str, int] | None = None,
        cpu_ms: Mapping[str, float] | None = None,
    ) -> None:
        """`cycles` has one call's time for each DPU subgraph that has machine code.

        `cpu_ms` has, by name, the CPU's time for those nodes whose form before lowering is known.
        """
        self.model, self.target, self._cycles = model, target, cycles or {}
        self.runs = runs_of_nodes(model.graph)
        known = cpu_ms or {}
        self.on_cpu = {
            node: known.get(node.name or "", runs * node_ms(node, target)) for node, runs in self.runs.items()
        }
        """Each node would take this long on the CPU."""
        self.placed = dict(self.on_cpu)
        """Each node takes this long on its own device."""
        self.parts = all_subgraphs(model)
        self.subgraphs = {part.name: (self._dpu if part.device == "DPU" else self._cpu)(part) for part in self.parts}

    def estimate(self, cpu_only: float | None = None) -> Estimate:
        """Without the time of the original model on the CPU, that of this rewritten one stands in."""
        dpu, cpu = (
            [self.subgraphs[part.name] for part in self.parts if part.device == each] for each in ("DPU", "CPU")
        )
        loops = [node for node in self.runs if is_op(node, "Loop", "Scan") and iterations(node) is None]
        return Estimate(
            dpu_ms=sum(time.own_ms for time in dpu),
            calls_ms=sum(time.calls_ms for time in dpu),
            conversions_ms=sum(time.conversions_ms for time in dpu),
            operators_ms=sum(time.own_ms for time in cpu) + _runtime_ms(self.model, self.target),
            cpu_only_ms=cpu_only_ms(self.model, self.target) if cpu_only is None else cpu_only,
            is_rough=bool(dpu) and not self._cycles,
            has_open_sizes=any(static_shape(node.outputs[0]) is None for node in self.runs),
            unbounded_loops=tuple(node.name or "" for node in loops),
            subgraphs=self.subgraphs,
        )

    def _dpu(self, part: Subgraph) -> SubgraphTime:
        rates, runs = self.target.costs.host, self.runs[part.nodes[0]]
        cycles = {node: operator_cycles(node, self.target) for node in part.nodes}
        rough = sum(cycles.values()) + sum(
            transfer_cycles(value, self.target) for value in (*part.inputs, *part.outputs)
        )
        own_ms = runs * part.calls * milliseconds(self._cycles.get(part.name, rough), self.target)
        total = sum(cycles.values()) or 1
        self.placed |= {node: own_ms * share / total for node, share in cycles.items()}
        moved = sum(map(size_of, (*part.inputs, *part.outputs))) // part.calls
        # What passes from one DPU subgraph to another stays int8.
        entering = sum(size_of(value) for value in part.inputs if not _works_on_int8(value.producer()))
        leaving = sum(size_of(value) for value in part.outputs if _is_needed_in_float(value))
        # Handing the tensors over is one more step of the runtime's, however small they are.
        conversions_ms = runs * (rates.step_ns + entering * rates.quantize_ns + leaving * rates.dequantize_ns) / 1e6
        on_cpu_ms = sum(self.on_cpu[node] for node in part.nodes)
        return SubgraphTime(own_ms, runs * part.calls * rates.call_milliseconds(moved), conversions_ms, on_cpu_ms)

    def _cpu(self, part: Subgraph) -> SubgraphTime:
        rates, first = self.target.costs.host, part.nodes[0]
        if part.bodies:  # Python steps through this loop, and its body's subgraphs are counted on their own.
            self.placed[first] = self.runs[first] * (iterations(first) or 1) * rates.step_ns / 1e6
            return SubgraphTime(self.placed[first], 0, 0, self.on_cpu[first])
        for node in part.nodes:
            if is_op(node, ops.Convolution, ops.Pool):  # onnxruntime wants their channels first.
                moved = size_of(node.inputs[0]) + size_of(node.outputs[0])
                self.placed[node] += self.runs[node] * moved * rates.transpose_ns / 1e6
        inner = [each for node in part.nodes for body in bodies_of(node) for each in body.all_nodes()]
        own_ms = sum(self.placed[node] for node in (*part.nodes, *inner)) + self.runs[first] * rates.step_ns / 1e6
        return SubgraphTime(own_ms, 0, 0, own_ms)


def predict_ms(estimate: Estimate, model: ir.Model, target: Target, *, entry: bool, decoder: bool) -> float:
    """Returns the time of `predict`, whose shortcuts replace the CPU's work before the DPU or after it.

    The entry's table costs about what the conversion to int8 did. Resizing the frame is not counted.
    """
    parts, rates = subgraphs(model), target.costs.host
    on_dpu = [index for index, part in enumerate(parts) if part.device == "DPU"]
    skipped = [*(parts[: on_dpu[0]] if entry else ()), *(parts[on_dpu[-1] + 1 :] if decoder else ())]
    total = estimate.total_ms - entry * decoder * _runtime_ms(model, target)
    total -= sum(estimate.subgraphs[part.name].own_ms for part in skipped)
    if decoder:
        unconverted = sum(map(size_of, parts[on_dpu[-1]].outputs))
        total += (_NODES_FOR_DECODING * rates.node_ns - unconverted * rates.dequantize_ns) / 1e6
    return total


def _works_on_int8(node: ir.Node | None) -> bool:
    if is_op(node, *VIEWS):
        return hands_on(source_behind(node.outputs[0], is_mere_view).producer())
    return is_on_dpu(node) or is_in_softmax_table(node)


def _is_needed_in_float(value: ir.Value) -> bool:
    readers = value.consumers()
    if any(map(hands_on, readers_beyond(value, is_mere_view))):
        readers = readers_beyond(value, lambda node: is_op(node, *VIEWS))
    return value.is_graph_output() or not all(map(_works_on_int8, readers))
