"""Gives a program's working instructions, each with the settings of the INIT instructions that govern it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vaikit.arch import Target
from vaikit.isa import ENCODINGS, Columns, Instruction, Listing
from vaikit.sim.geometry import with_window


class Offence(NamedTuple):
    """An offence holds a rule, which instructions of one kind break it, and the fields that show how."""

    rule: str
    kind: Columns
    broken: np.ndarray
    shown: tuple[str, ...] = ()


class ResolvedProgram:
    def __init__(self, instructions: Sequence[Instruction] | Listing, target: Target) -> None:
        self.listing = listing = Listing.of(instructions)
        self.target = target
        self.loads = listing.columns["LOAD"]
        self.saves = listing.columns["SAVE"]
        self.convs = with_window(listing.configured("CONV"))
        self.alus = with_window(listing.configured("ALU"))
        elews = listing.columns["ELEW"]
        ones = np.ones_like(elews["index"])
        self.elews = elews | {"stride_out": ones, "stride_offset_out": ones - 1}
        self.operands = [listing.elew_operand(number) for number in range(ENCODINGS["ELEW"].fields["num"].maximum)]

    def report(self, offences: Iterable[Offence]) -> Iterator[str]:
        """Yields one line for each broken rule, naming the first instruction that breaks it."""
        for rule, kind, broken, shown in offences:
            places = np.flatnonzero(broken)
            if len(places):
                values = ", ".join(f"{name} {kind[name][places[0]]}" for name in shown)
                subject = self.listing.describe(kind["index"][places[0]]) + (f" ({values})" if values else "")
                others = f" and {len(places) - 1} more" if len(places) > 1 else ""
                yield f"{subject}{others}: {rule}"


def at_most(kind: Columns, field: str, limit: int) -> Offence:
    return Offence(f"{field} must be at most {limit}", kind, kind[field] > limit, (field,))


def one_of(kind: Columns, field: str, values: Iterable[int]) -> Offence:
    allowed = sorted(map(int, values))
    return Offence(f"{field} must be {' or '.join(map(str, allowed))}", kind, ~np.isin(kind[field], allowed), (field,))
