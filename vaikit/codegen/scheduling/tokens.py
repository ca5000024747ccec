"""Derives tokens from the tasks' waits. Instructions are known here by their places in the file."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from vaikit.codegen.scheduling.tasks import Task, Tasks
from vaikit.ir.dpu_graph import Step
from vaikit.isa import Engine, Instruction

MAX_PENDING_TOKENS = 32

# Each bit of these masks is proven, but AMD's code never has them together.
_UNSEEN_WAITS = {"CONV": 0b1110, "ALU": 0b1111}
_UNSEEN_POSTS = {"LOAD": 0b1101, "ELEW": 0b1101}

Clock = list[int]
"""A clock has, for each engine, the place of an instruction that is known to have ended, or else -1."""
Places = dict[Task, tuple[int, int]]
"""These are the places of each task's first working instruction, and of its last."""


class Line(NamedTuple):
    start: float
    end: float
    instruction: Instruction
    step: Step


@dataclass(slots=True)
class _Token:
    source: int
    sink: int
    post: int
    take: int


def set_tokens(lines: Sequence[Line], tasks: Tasks, places: Places, *, any_mask: bool) -> None:
    """Sets the bits in `dpdon` and `dpdby`."""
    tokens = [token for pair, waits in _waits(tasks, places, any_mask).items() for token in _tokens(*pair, waits)]
    _toggle(lines, *tokens)
    if not any_mask:
        _avoid_unseen_masks(lines, tokens)


def _toggle(lines: Sequence[Line], *tokens: _Token) -> None:
    for token in tokens:
        lines[token.post].instruction.fields["dpdby"] ^= 1 << token.sink
        lines[token.take].instruction.fields["dpdon"] ^= 1 << token.source


def _needs(tasks: Tasks, places: Places) -> Iterator[tuple[Task, Clock]]:
    """Yields what each task with instructions waits for. Joins and empty tasks pass their own waits on."""
    stands_for: dict[Task, Clock] = {}
    for task in tasks:
        needed = [
            max(column) for column in zip([-1] * len(Engine), *map(stands_for.__getitem__, task.after), strict=True)
        ]
        stands_for[task] = needed
        if task in places:
            stands_for[task] = [places[task][1] if engine == task.engine else -1 for engine in Engine]
            yield task, needed


def _waits(tasks: Tasks, places: Places, keep_implied: bool) -> dict[tuple[int, int], list[tuple[int, int]]]:
    """Returns, for each pair of engines, each waiting instruction and the last one that it awaits.

    Vector clocks find the waits that others imply: by the engine's own order, or through a third engine.
    """
    waits: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    latest: dict[int | None, Clock] = defaultdict(lambda: [-1] * len(Engine))
    at_end: dict[int, Clock] = {}
    for task, needed in sorted(_needs(tasks, places), key=lambda pair: places[pair[0]]):
        assert task.engine is not None
        (first, last), clock = places[task], latest[task.engine].copy()
        for post, source in sorted(zip(needed, Engine, strict=True), reverse=True):
            if source != task.engine and post > clock[source]:
                waits[source, task.engine].append((first, post))
                clock = clock if keep_implied else list(map(max, clock, at_end[post]))
                clock[source] = post
        clock[task.engine] = last
        latest[task.engine] = at_end[last] = clock
    return waits


def _tokens(source: int, sink: int, waits: list[tuple[int, int]]) -> list[_Token]:
    tokens: list[_Token] = []
    for take, post in waits:
        if len(tokens) - bisect_right(tokens, post, key=lambda token: token.take) < MAX_PENDING_TOKENS:
            tokens.append(_Token(source, sink, post, take))
        else:
            # The sink is far behind, so its last wait can just as well cover this one too.
            tokens[-1].post = post
    return tokens


def _avoid_unseen_masks(lines: Sequence[Line], tokens: Sequence[_Token]) -> None:
    """Posts a token one instruction later, or takes it one earlier, if that ends an unseen mask and delays nothing."""
    working = [index for index, line in enumerate(lines) if not line.instruction.name.endswith("INIT")]
    following = dict(pairwise(sorted(working, key=lambda index: lines[index].instruction.engine)))
    preceding = {later: earlier for earlier, later in following.items()}

    def unseen(index: int) -> int:
        name, fields = lines[index].instruction.name, lines[index].instruction.fields
        return (fields["dpdon"] == _UNSEEN_WAITS.get(name)) + (fields["dpdby"] == _UNSEEN_POSTS.get(name))

    for token in tokens:
        for side, neighbours, field, bit in (
            ("post", following, "dpdby", 1 << token.sink),
            ("take", preceding, "dpdon", 1 << token.source),
        ):
            old = getattr(token, side)
            if not unseen(old) or (new := neighbours.get(old)) is None:
                continue
            post, take = (new, token.take) if side == "post" else (token.post, new)
            moved, there = _Token(token.source, token.sink, post, take), lines[new].instruction
            is_free = post < take and lines[post].end <= lines[take].start
            if is_free and there.engine == lines[old].instruction.engine and not there.fields[field] & bit:
                before = unseen(old) + unseen(new)
                _toggle(lines, token, moved)
                if unseen(old) + unseen(new) < before:
                    token.post, token.take = post, take
                else:
                    _toggle(lines, moved, token)
