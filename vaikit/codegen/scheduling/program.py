"""Turns scheduled tasks into a program: file order, tokens, pairs of saves, and no INIT that changes nothing."""

from collections.abc import Sequence

from vaikit.arch import Target, UnprovenForm
from vaikit.codegen.scheduling.ddr import Constants
from vaikit.codegen.scheduling.spacers import Spacers
from vaikit.codegen.scheduling.tasks import Task, Tasks
from vaikit.codegen.scheduling.tokens import Line, set_tokens
from vaikit.ir.dpu_graph import Step
from vaikit.isa import Engine, Instruction


def write_program(tasks: Tasks, constants: Constants, target: Target) -> tuple[list[Instruction], list[Step]]:
    """Returns the instructions in file order, and the step that each serves."""
    spacers = Spacers(constants, target)
    settings: dict[Engine, Instruction] = {}
    lines: list[Line] = []
    ends: dict[Task, tuple[Instruction, Instruction]] = {}
    for task in sorted(tasks, key=lambda task: task.start):
        if not task.step or not (own := task.emit()):
            continue
        instructions = [each for each in (*spacers.before(task, own), *own) if not _repeats_setting(each, settings)]
        _set_own_bits(instructions)
        # The file follows start times, so that no engine's full queue holds up the fetching for another.
        pace = (task.cycles - task.overlap) / len(instructions)
        for index, each in enumerate(instructions):
            start = task.start + pace * index
            lines.append(Line(start, start + pace + task.overlap, each, task.step))
        ends[task] = next(each for each in own if not each.name.endswith("INIT")), own[-1]
    lines.sort(key=lambda line: line.start)
    place = {id(line.instruction): index for index, line in enumerate(lines)}
    places = {task: (place[id(first)], place[id(last)]) for task, (first, last) in ends.items()}
    set_tokens(lines, tasks, places, any_mask=UnprovenForm.TOKEN_MASKS in target.unlocked)
    end = Instruction("END", {})
    _set_own_bits([end])
    return [*(line.instruction for line in lines), end], [*(line.step for line in lines), lines[-1].step]


def _repeats_setting(instruction: Instruction, settings: dict[Engine, Instruction]) -> bool:
    """An engine keeps its last INIT, except that an ELEW uses its ELEWINITs up."""
    if not instruction.name.endswith("INIT"):
        return False
    previous = settings.get(instruction.engine)
    settings[instruction.engine] = Instruction(instruction.name, dict(instruction.fields))
    return instruction.name != "ELEWINIT" and previous == instruction


def _set_own_bits(instructions: Sequence[Instruction]) -> None:
    """Two like saves from different banks become a pair, one for each memory port."""
    alone: dict[str, int] | None = None
    for instruction in instructions:
        fields = instruction.fields
        fields["dpdon"] = fields["dpdby"] = 1 << instruction.engine
        if instruction.name != "SAVE":
            continue
        if alone and alone["length"] == fields["length"] and alone["bank_id"] != fields["bank_id"]:
            alone["dpdby"], fields["dpdon"], fields["hp_id"] = 0, 0, 1
            alone = None
        else:
            alone = fields
