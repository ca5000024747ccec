"""Keeps apart neighbouring instructions of one engine that meet in a bank line, where AMD's code never lets them.

No token orders two instructions of one engine, and its pipeline may let them overlap. A spacer is a short instruction
between them, on a line that nothing else uses. Schedules seldom need one.
"""

import numpy as np

from vaikit.arch import Target, UnprovenForm
from vaikit.codegen.scheduling.ddr import Constants
from vaikit.codegen.scheduling.tasks import Task
from vaikit.codegen.scheduling.transfers import row_loads
from vaikit.codegen.views import ceil_div
from vaikit.isa import AluMode, Engine, Instruction

_POOL_SIDE = 7


class Spacers:
    """It is shown every task in its engine's order."""

    def __init__(self, constants: Constants, target: Target) -> None:
        self._constants, self._target = constants, target
        self._previous: dict[Engine | None, tuple[Task, Instruction]] = {}

    def before(self, task: Task, instructions: list[Instruction]) -> list[Instruction]:
        """Returns what has to run between the engine's previous task and this one."""
        previous = self._previous.get(task.engine)
        self._previous[task.engine] = task, instructions[-1]
        if not previous:
            return []
        earlier, last = previous
        unlocked = self._target.unlocked
        if task.engine == Engine.LOAD and UnprovenForm.REPEATED_LOAD not in unlocked:
            return self._load() if self._load_same_lines(last.fields, instructions[0].fields) else []
        if task.engine == Engine.MISC and UnprovenForm.MISC_HAZARD not in unlocked:
            return self._pool() if last.name != instructions[-1].name and _meet(earlier, task) else []
        return []

    def _load_same_lines(self, one: dict[str, int], other: dict[str, int]) -> bool:
        def starts_within(inner: dict[str, int], outer: dict[str, int]) -> bool:
            lines = (outer["length"] - 1) * outer["jump_write"] + ceil_div(outer["channel"], target.channel_parallel)
            return (inner["bank_addr"] - outer["bank_addr"]) % target.bank_depth < lines

        target = self._target
        return one["bank_id"] == other["bank_id"] and (starts_within(one, other) or starts_within(other, one))

    def _load(self) -> list[Instruction]:
        """Loads one byte to the bias bank's last line."""
        target, source = self._target, self._constants.address("spacer", lambda: np.zeros(1))
        return row_loads(source, 1, 1, 1, target.bias_bank, target.bank_depth - 1, 1, target)

    def _pool(self) -> list[Instruction]:
        """Pools one padded pixel in the last line of the last bank group, which takes a cycle for each tap."""
        target, line = self._target, self._target.bank_depth - 1
        init = {"exec_mode": AluMode.MAX_POOL, "kernel_h": _POOL_SIDE, "kernel_w": _POOL_SIDE}
        pads = dict.fromkeys(("pad_top", "pad_left", "pad_bottom", "pad_right"), _POOL_SIDE // 2)
        # The window starts on padding, so its one real pixel lies some banks and some lines further on.
        group = target.conv_weight_bank - target.pixel_parallel
        bases = dict.fromkeys(("bank_addr_in", "bank_addr_in_1"), line - _POOL_SIDE // 2)
        places = {"bank_id_in": group, "bank_id_out": group, "bank_addr_out": line}
        return [Instruction("ALUINIT", init), Instruction("ALU", pads | bases | places)]


def _meet(one: Task, other: Task) -> bool:
    """Returns whether one of two compute tasks may write a line that the other reads or writes."""
    return any(
        writer.writes.overlaps(lines)
        for writer, user in ((one, other), (other, one))
        for lines in (*user.reads, user.writes)
    )
