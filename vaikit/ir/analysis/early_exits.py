"""Proves that a decoder which stops once all its samples have finished still treats each sample alone.

In a batch, a sample goes through further iterations after it has finished. Its results are the same if:

1. each sample has a flag, which stays as it is once it says "finished";
2. the samples affect the loop's condition only through "have all finished?". Until a sample has finished, the answer is
   no in every batch, so the loop runs at least as long for it as it would alone, whatever the condition makes of that;
3. a result no longer changes once the flag is set, or only grows by a constant with which it is padded anyway.
"""

from dataclasses import dataclass

import onnx_ir as ir

from vaikit.ir.analysis.axes import Dependence
from vaikit.ir.analysis.facts import slice_cuts
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.matching import RESTATING, carried_values, made_by, optional_operand
from vaikit.ir.nodes import bodies_of, values_read

_BOOL = ir.DataType.BOOL


@dataclass(frozen=True)
class FinishedFlag:
    """This is a loop's carried flag of each sample. It has the value `done` once the sample has finished."""

    values: tuple[ir.Value | None, ...]
    """These are its initial value, and what the body takes and gives."""
    done: bool

    def says(self, value: ir.Value | None) -> bool | None:
        """Returns what a value is for a finished sample, if it is only this flag or its negation."""
        truth = self.done
        while value not in self.values and (node := made_by(value, "Not", *RESTATING)):
            value, truth = node.inputs[0], truth != (node.op_type == "Not")
        return truth if value in self.values else None


class EarlyExit:
    def __init__(self, loop: ir.Node, facts: ShapeAnalysis, dependence: Dependence) -> None:
        self._loop, self._facts = loop, facts
        self._is_shared, self._is_by_sample = dependence.is_shared, dependence.is_by_sample
        (self._body,) = bodies_of(loop)
        self._carried = carried_values(loop)

    def settled_outputs(self) -> set[int]:
        """Returns the places of the loop's outputs that further iterations cannot change for a finished sample."""
        for values in self._carried:
            update = made_by(values[2], "Or", "And")
            if update is not None and values[1] in update.inputs and self._is_by_sample(values[1]):
                flag = FinishedFlag(values, done=update.op_type == "Or")
                if self._only_flag_ends_it(flag):
                    return {place for place in range(len(self._carried)) if self._is_settled(place, flag)}
        return set()

    def _only_flag_ends_it(self, flag: FinishedFlag) -> bool:
        """Walks back from the loop's bound and conditions, through the carried values too."""
        sources = {taken: (initial, given) for initial, taken, given in self._carried}
        pending, seen = [*self._loop.inputs[:2], self._body.outputs[0]], set()
        while pending:
            value = pending.pop()
            if value is None or value in seen or self._is_shared(value) or self._asks_if_all_finished(value, flag):
                continue
            seen.add(value)
            node = value.producer()
            if value in sources and not self._is_by_sample(value):
                pending += sources[value]
            elif node is not None and not self._is_by_sample(value):
                pending += values_read(node)
            else:
                return False
        return True

    def _asks_if_all_finished(self, value: ir.Value, flag: FinishedFlag) -> bool:
        # A count of the unfinished samples says more than that, unless it is only compared with zero.
        test = made_by(value, "Cast", "Equal", "Greater")
        if test and (self._number(test.inputs[1]) == 0 if test.inputs[1:] else test.attributes.get_int("to") == _BOOL):
            count = made_by(test.inputs[0], "ReduceSum")
            if count and self._facts[value].size == 1 and flag.says(count.inputs[0]) is False:
                return True
        extreme = made_by(value, "ReduceMin", "ReduceMax")
        if extreme is None or self._facts[value].size != 1:
            return False
        return flag.says(extreme.inputs[0]) is (extreme.op_type == "ReduceMin")

    def _is_settled(self, place: int, flag: FinishedFlag) -> bool:
        initial, taken, given = self._carried[place]
        if not self._is_by_sample(taken):
            return False
        if given in flag.values or _once_finished(given, flag) is taken:
            return True
        joined = made_by(given, "Concat")
        if joined is None or len(joined.inputs) != 2 or joined.inputs[0] is not taken:
            return False
        filler, dims = self._number(_once_finished(joined.inputs[1], flag)), self._facts[initial].dims
        if filler is None or not dims:
            return False
        axis, result = joined.attributes.get_int("axis", 0) % len(dims), self._loop.outputs[place]
        shortest = length if isinstance(length := dims[axis], int) else 0
        readers = result.consumers()
        return not result.is_graph_output() and all(self._hides_length(r, axis, filler, shortest) for r in readers)

    def _hides_length(self, pad: ir.Node, axis: int, filler: float, shortest: int) -> bool:
        """Says whether a node pads a sequence with its own filler, only for a fixed part of it to be cut out."""
        if pad.op_type != "Pad" or pad.attributes.get_string("mode", "constant") != "constant":
            return False
        pads = self._facts[pad.inputs[1]].constant
        padding = self._number(pad.inputs[2]) if optional_operand(pad, 2) else 0
        if pads is None or padding != filler or pad.outputs[0].is_graph_output():
            return False
        rank = len(pads) // 2
        length = shortest + pads[axis] + pads[rank + axis]
        return all(self._cuts_within(reader, axis, rank, length) for reader in pad.outputs[0].consumers())

    def _cuts_within(self, node: ir.Node, axis: int, rank: int, length: int) -> bool:
        cuts = slice_cuts(node, [self._facts[value] for value in node.inputs]) if node.op_type == "Slice" else None
        if cuts is None or not all(isinstance(number, int) for cut in cuts for number in cut):
            return False
        return any(each % rank == axis and 0 <= start <= end <= length and step > 0 for each, start, end, step in cuts)

    def _number(self, value: ir.Value | None) -> float | None:
        array = self._facts[value].constant
        return array.item() if array is not None and array.size == 1 else None


def _once_finished(value: ir.Value | None, flag: FinishedFlag) -> ir.Value | None:
    """Returns what a choice by the flag gives for a finished sample."""
    choice = made_by(value, "Where")
    truth = None if choice is None else flag.says(choice.inputs[0])
    return None if choice is None or truth is None else choice.inputs[1 if truth else 2]
