"""A plan removes enough noise for the least time, by widening convolutions and by moving layers to the CPU.

It is a greedy cover: each step takes the change that removes the most of the excess noise for each millisecond.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

import onnx_ir as ir

from vaikit.cost.estimate import RunTimes
from vaikit.cost.macs import macs_of, size_of
from vaikit.ir.matching import operand
from vaikit.ir.metadata import is_on_dpu, is_read_off_dpu
from vaikit.ir.nodes import computed_inputs
from vaikit.ir.steps import LOW_BITS
from vaikit.precision.sensitivity import Grids, Rounding
from vaikit.precision.widening import INPUT_BITS, Widening, Widths, can_widen, input_of, lost_bits

_MOST_COPIES = 4
# The smaller copy of a wide input's or wide weights' input is rounded too, which leaves this much more noise.
_IMPERFECTION = 2
# A wide input, and each further copy of a result, take the CPU this many reads and writes of the tensor.
_WIDE_INPUT_STREAMS = 6
_SUM_STREAMS = 3

Group = tuple[ir.Node, ...]


@dataclass(frozen=True)
class PrecisionPlan:
    widths: Mapping[Group, Widths] = field(default_factory=dict)
    moved: frozenset[ir.Node] = frozenset()


@dataclass(frozen=True)
class _Ends:
    """These are the nodes on the DPU that make and read a value, and what it costs to carry it across."""

    maker: ir.Node | None
    readers: frozenset[ir.Node]
    is_read_on_cpu: bool
    entering_ms: float
    leaving_ms: float

    def crossing_ms(self, moved: frozenset[ir.Node]) -> float:
        if self.maker is None or self.maker in moved:
            return 0 if self.readers <= moved else self.entering_ms
        return self.leaving_ms if self.is_read_on_cpu or not self.readers.isdisjoint(moved) else 0


class Planner:
    def __init__(self, times: RunTimes, harms: Mapping[Rounding, float], grids: Grids) -> None:
        self._times, self._harms, self._grids = times, harms, grids
        self._can_widen = cache(lambda group, widths, moved: can_widen(group, widths, times.target, moved))
        # The search prices the same few changes again and again.
        self._widening_ms, self._lost_bits = cache(self._price_widening), cache(self._count_lost_bits)
        self._moving_ms, self._ends = lru_cache(16)(self._price_moves), cache(self._find_ends)
        self._values_of = cache(lambda node: (*computed_inputs(node), *node.outputs))
        groups = [_makers(each) for each in harms if not each.layers]
        self._groups = [group for group in groups if group and can_widen(group, Widths(), times.target)]
        by_node: dict[ir.Node | None, Group] = {node: group for group in self._groups for node in group}
        by_input: dict[tuple[ir.Value, ...], Group] = {(input_of(group[0]),): group for group in self._groups}
        # A rounding is lessened by widening the convolutions that make its value or, from the CPU, those that read it.
        self._making = {each: by_node.get(each.values[0].producer(), ()) for each in harms}
        self._reading = {each: by_input.get(each.values, ()) for each in harms}
        self._rounders = {each: self._nodes_that_round(each) for each in harms}

    def _nodes_that_round(self, rounding: Rounding) -> frozenset[ir.Node]:
        """A value stays rounded while any node that makes or reads it is on the DPU."""
        readers = () if rounding.layers else (node for value in rounding.values for node in value.consumers())
        return frozenset((*_makers(rounding), *filter(is_on_dpu, readers)))

    def noise(self, plan: PrecisionPlan) -> float:
        return sum(harm * self._share_left(each, plan) for each, harm in self._harms.items())

    def _share_left(self, rounding: Rounding, plan: PrecisionPlan) -> float:
        if self._rounders[rounding] <= plan.moved:
            return 0
        maker = rounding.values[0].producer()
        is_entry = not is_on_dpu(maker) or maker in plan.moved
        group = (self._reading if is_entry and not rounding.layers else self._making)[rounding]
        if (widths := plan.widths.get(group)) is None or not self._can_widen(group, widths, plan.moved):
            return 1
        if rounding.layers:
            return _IMPERFECTION / 4**LOW_BITS if widths.wide_weights else 1
        if is_entry:
            return _IMPERFECTION / 4**INPUT_BITS if widths.wide_input else 1
        if widths.copies == 1:
            return 1
        return 4 ** self._lost_bits(group) / widths.copies**2

    def _count_lost_bits(self, group: Group) -> int:
        return max(lost_bits(node, self._position(node.outputs[0])) for node in group)

    def _position(self, value: ir.Value) -> int:
        """Beside the CPU, a value loses the scales that its channels had between two layers, and must still fit."""
        return (self._grids.position(value) or 0) + math.floor(math.log2(self._grids.scales(value).min()))

    def added_ms(self, plan: PrecisionPlan) -> float:
        return self._moving_ms(plan.moved) + math.fsum(self._widening_ms(*each) for each in plan.widths.items())

    def _price_moves(self, moved: frozenset[ir.Node]) -> float:
        times = [self._times.on_cpu[node] - self._times.placed[node] for node in moved]
        for value in {value for node in moved for value in self._values_of(node)}:
            ends = self._ends(value)
            times.append(ends.crossing_ms(moved) - ends.crossing_ms(frozenset()))
        return math.fsum(times)

    def _find_ends(self, value: ir.Value) -> _Ends:
        """A subgraph has a value that enters and one that leaves, so each is charged half of a call."""
        rates, readers = self._times.target.costs.host, frozenset(filter(is_on_dpu, value.consumers()))
        entering_ms, leaving_ms = (
            (size_of(value) * rate + rates.step_ns / 2) / 1e6 + rates.call_ms / 2
            for rate in (rates.entering_ns, rates.leaving_ns)
        )
        maker = value.producer()
        return _Ends(maker if is_on_dpu(maker) else None, readers, is_read_off_dpu(value), entering_ms, leaving_ms)

    def _price_widening(self, group: Group, widths: Widths) -> float:
        rates = self._times.target.costs.host
        dpu_ms = (widths.depth * widths.copies - 1) * math.fsum(self._times.placed[node] for node in group)
        entering = _WIDE_INPUT_STREAMS * rates.stream_ns + rates.entering_ns
        leaving = (widths.copies - 1) * (rates.leaving_ns + _SUM_STREAMS * rates.stream_ns)
        results = sum(size_of(node.outputs[0]) for node in group)
        return dpu_ms + (widths.wide_input * size_of(operand(group[0])) * entering + results * leaving) / 1e6

    def widest(self, allowed_noise: float, most_ms: float = math.inf) -> PrecisionPlan:
        """Returns a plan that only widens: until it leaves no more noise, or as far as the time allows."""
        return self._greedy(allowed_noise, [self._widenings], most_ms)

    def cheapest(self, allowed_noise: float, *, may_widen: bool, may_empty: bool) -> PrecisionPlan:
        """Returns the fastest plan found that leaves no more noise, or else the most accurate.

        Unless it `may_empty` the DPU, a plan leaves some of the MACs there.
        """
        working = {node for node in self._times.model.graph if is_on_dpu(node) and macs_of(node)}

        def moves(plan: PrecisionPlan) -> Iterator[PrecisionPlan]:
            return (each for each in self._moves(plan) if may_empty or not working <= each.moved)

        # One move can remove so much that the greedy search takes it before widenings that together cost less.
        kinds = [[moves], [self._widenings], [self._widenings, moves]] if may_widen else [[moves]]
        plans = [self._greedy(allowed_noise, each, math.inf) for each in kinds]
        return min(plans, key=lambda plan: (max(self.noise(plan), allowed_noise), self.added_ms(plan)))

    def _greedy(
        self, allowed_noise: float, kinds: Sequence[Callable[[PrecisionPlan], Iterator[PrecisionPlan]]], most_ms: float
    ) -> PrecisionPlan:
        plan, steps = PrecisionPlan(), []
        while (excess := (noise := self.noise(plan)) - allowed_noise) > 0:
            spent, best, best_worth = self.added_ms(plan), None, 0.0
            for other in (each for kind in kinds for each in kind(plan)):
                cost = self.added_ms(other)
                worth = min(noise - self.noise(other), excess) / max(cost - spent, 1e-4)
                if cost <= most_ms and worth > best_worth:
                    best, best_worth = other, worth
            if best is None:
                break
            steps.append((plan, best))
            plan = best
        # An early, cheap step may have become needless beside a later, larger one.
        for before, after in reversed(steps):
            other = _undone(plan, before, after)
            if self.noise(other) <= allowed_noise and self.added_ms(other) < self.added_ms(plan):
                plan = other
        return plan

    def _widenings(self, plan: PrecisionPlan) -> Iterator[PrecisionPlan]:
        for group in self._groups:
            now = plan.widths.get(group, Widths())
            options = [replace(now, wide_input=True), replace(now, wide_weights=True)]
            options += [replace(now, copies=copies) for copies in (2, _MOST_COPIES) if copies > now.copies]
            for widths in options:
                if widths != now and plan.moved.isdisjoint(group) and self._can_widen(group, widths, plan.moved):
                    yield replace(plan, widths={**plan.widths, group: widths})

    def _moves(self, plan: PrecisionPlan) -> Iterator[PrecisionPlan]:
        for nodes in dict.fromkeys(self._rounders.values()):
            if not nodes <= plan.moved:
                kept = {group: widths for group, widths in plan.widths.items() if nodes.isdisjoint(group)}
                yield PrecisionPlan(kept, plan.moved | nodes)

    def widenings(self, plan: PrecisionPlan) -> list[Widening]:
        return [
            Widening(
                group,
                widths,
                self._position(input_of(group[0])),
                [self._position(node.outputs[0]) for node in group],
            )
            for group, widths in plan.widths.items()
        ]


def _undone(plan: PrecisionPlan, before: PrecisionPlan, after: PrecisionPlan) -> PrecisionPlan:
    """Returns the plan without the step that led from `before` to `after`."""
    changed = [group for group, widths in after.widths.items() if widths != before.widths.get(group)]
    widths = {group: before.widths.get(group) if group in changed else each for group, each in plan.widths.items()}
    return PrecisionPlan(
        {group: each for group, each in widths.items() if each}, plan.moved - (after.moved - before.moved)
    )


def _makers(rounding: Rounding) -> Group:
    """Returns the nodes that make the rounded values on the DPU. There are none for a value that enters it."""
    return tuple(filter(is_on_dpu, (value.producer() for value in rounding.values)))
