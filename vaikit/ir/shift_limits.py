"""The form in which an operator states what the DPU's shifters demand of its tensors' positions."""

from collections.abc import Sequence
from dataclasses import dataclass

# Positions stay this near to zero, so that float32 holds every step. AMD's quantizer goes far out for dead layers.
FARTHEST = 120
# AMD's own programs shift a convolution's sums right, and its bias left, by at most this much.
MAX_CUT = MAX_BIAS_SHIFT = 16
# The element-wise engine shifts this far in both directions.
EITHER_WAY = (-15, 15)

# A limit names a tensor by its index in (*inputs, sums, output). The sums are a convolution's, before they are cut.
SUMS, OUTPUT = -2, -1


@dataclass(frozen=True)
class ShiftLimit:
    """The positions of the tensors in `plus`, less those in `minus`, must add up to between `low` and `high`."""

    what: str
    plus: tuple[int, ...]
    minus: tuple[int, ...]
    low: int
    high: int
    if_coarsest: int | None = None
    """The hardware has this limit only where that input has the lowest position. The quantizer always keeps it."""

    def __str__(self) -> str:
        return f"{self.what} must be {self.low}" + (f" to {self.high}" if self.high > self.low else "")

    def violation(self, inputs: Sequence[int], output: int) -> str | None:
        """Returns a sentence if these positions break the limit."""
        if self.if_coarsest is not None and inputs[self.if_coarsest] > min(inputs):
            return None
        positions = (*inputs, sum(inputs[:2]), output)
        found = sum(positions[index] for index in self.plus) - sum(positions[index] for index in self.minus)
        return None if self.low <= found <= self.high else f"{self}, but is {found}."
