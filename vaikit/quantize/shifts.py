"""A solver that chooses positions within all the operators' shift limits at once."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from vaikit.errors import ModelError
from vaikit.ir import ops
from vaikit.ir.shift_limits import FARTHEST, ShiftLimit


@dataclass(frozen=True)
class Limit:
    """An operator's shift limit is bound here to the tensors of one node."""

    node: str
    rule: ShiftLimit
    factors: Mapping[Hashable, int]
    """Each position counts this many times in the sum that the rule bounds."""


def limits_of(node: str, op: ops.DpuOp, inputs: Sequence[Hashable], output: Hashable) -> Iterator[Limit]:
    """A convolution's sums get a position of their own, so that its other limits are differences of two."""
    keys = (*inputs, ("sums", output), output)
    for rule in op.shift_limits(len(inputs)):
        factors = Counter(keys[index] for index in rule.plus)
        factors.subtract(keys[index] for index in rule.minus)
        yield Limit(node, rule, factors)


class Solver:
    """The solver keeps, for every position, the interval that the limits and all earlier choices leave it."""

    def __init__(self, limits: Iterable[Limit], pinned: Mapping[Hashable, int]) -> None:
        self._intervals: dict[Hashable, tuple[int, int]] = defaultdict(lambda: (-FARTHEST, FARTHEST))
        self._intervals.update({key: (position, position) for key, position in pinned.items()})
        self._limits_on: dict[Hashable, list[Limit]] = defaultdict(list)
        limits = list(limits)
        for limit in limits:
            for key in limit.factors:
                self._limits_on[key].append(limit)
        self._propagate(limits)

    def interval(self, key: Hashable) -> tuple[int, int]:
        return self._intervals[key]

    def cap(self, key: Hashable, wanted: int) -> None:
        """Rules out positions finer than `wanted`, which would clip, unless the limits leave no other choice."""
        low, high = self._intervals[key]
        if wanted < high:
            self._intervals[key] = (low, max(low, wanted))
            self._propagate(self._limits_on[key])

    def fix(self, key: Hashable) -> int:
        """Takes the finest position that is left."""
        low, high = self._intervals[key]
        if low < high:
            self._intervals[key] = (high, high)
            self._propagate(self._limits_on[key])
        return high

    def _propagate(self, limits: Iterable[Limit]) -> None:
        waiting = deque(limits)
        while waiting:
            for key in self._narrow(waiting.popleft()):
                waiting.extend(self._limits_on[key])

    def _narrow(self, limit: Limit) -> Iterator[Hashable]:
        """Shrinks each interval to what the limit's other terms leave it, and yields the keys that changed."""
        factors = limit.factors
        terms = {key: sorted(factor * end for end in self._intervals[key]) for key, factor in factors.items() if factor}
        least, most = (sum(term[end] for term in terms.values()) for end in (0, 1))
        for key, (own_least, own_most) in terms.items():
            ends = (limit.rule.low - (most - own_most), limit.rule.high - (least - own_least))
            floor, ceiling = sorted(end / factors[key] for end in ends)
            low, high = self._intervals[key]
            narrowed = (max(low, math.ceil(floor)), min(high, math.floor(ceiling)))
            if narrowed[0] > narrowed[1]:
                raise ModelError(
                    f"The model's own quantization asks for shifts that the DPU does not have. In positions, at "
                    f"{limit.node}: {limit.rule}. Quantize that layer anew, or keep it off the DPU with --cpu."
                )
            if narrowed != (low, high):
                self._intervals[key] = narrowed
                yield key
