"""Turns scheduled tasks into a program: file order, tokens, pairs of saves, and no INIT that changes nothing."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vaikit.codegen.scheduling.tasks import Task, Tasks
from vaikit.isa import Engine, Instruction

MAX_PENDING_TOKENS = 32


class _Line(NamedTuple):
    time: float
    instruction: Instruction
    step: int


def write_program(tasks: Tasks) -> tuple[list[Instruction], list[int]]:
    """Returns the instructions in file order, and the step that each serves."""
    working = sorted((task for task in tasks if task.engine is not None), key=lambda task: task.start)
    settings: dict[Engine, Instruction] = {}
    lines: list[_Line] = []
    ends: dict[Task, tuple[Instruction, Instruction]] = {}
    for task in working:
        instructions = [each for each in task.emit() if not _repeats_setting(each, settings)]
        _set_own_bits(instructions)
        pace = task.cycles / (len(instructions) or 1)
        lines += (_Line(task.start + pace * index, each, task.step) for index, each in enumerate(instructions))
        if instructions:
            ends[task] = next(each for each in instructions if not each.name.endswith("INIT")), instructions[-1]
    lines.sort(key=lambda line: line.time)
    position = {id(line.instruction): index for index, line in enumerate(lines)}
    spans = {task: (position[id(first)], position[id(last)]) for task, (first, last) in ends.items()}
    program = [line.instruction for line in lines]
    for (source, sink), waits in _waits(tasks, spans).items():
        for post, take in _tokens(waits):
            program[post].fields["dpdby"] |= 1 << sink
            program[take].fields["dpdon"] |= 1 << source
    end = Instruction("END", {})
    _set_own_bits([end])
    return [*program, end], [*(line.step for line in lines), lines[-1].step]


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


def _waits(tasks: Tasks, spans: dict[Task, tuple[int, int]]) -> dict[tuple[Engine, Engine], list[tuple[int, int]]]:
    """Returns, for each pair of engines, the place of each waiting instruction and of the last that it awaits."""
    waits: dict[tuple[Engine, Engine], list[tuple[int, int]]] = defaultdict(list)
    stands_for: dict[Task, dict[Engine, int]] = {}
    for task in tasks:
        latest: dict[Engine, int] = {}
        for earlier in task.after:
            for engine, position in stands_for[earlier].items():
                if position > latest.get(engine, -1):
                    latest[engine] = position
        if task.engine is None or task not in spans:
            stands_for[task] = latest
            continue
        first, last = spans[task]
        stands_for[task] = {task.engine: last}
        for engine, position in latest.items():
            if engine != task.engine:
                waits[engine, task.engine].append((first, position))
    return waits


def _tokens(waits: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Yields the posts and takes of one pair of engines.

    Engines work in order, so most waits need no token of their own.
    """
    posts: list[int] = []
    takes: list[int] = []
    for take, post in sorted(waits):
        if posts and post <= posts[-1]:
            continue
        if len(takes) - bisect_right(takes, post) < MAX_PENDING_TOKENS:
            posts.append(post)
            takes.append(take)
        else:
            # The sink is far behind, so its last wait can just as well cover this one too.
            posts[-1] = post
    return zip(posts, takes, strict=True)
