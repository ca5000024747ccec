"""Chooses which images stay in the banks from one cascade to a later one."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from vaikit.arch import Target
from vaikit.codegen.planning.cascades import Cascade
from vaikit.codegen.planning.frames import Frame

Stays = dict[tuple[Frame, int], range]
"""For each frame and each cascade that uses it, the cascades through which it stays in the banks."""

_LONGEST_STAY = 64


def choose_stays(cascades: Sequence[Cascade], squeeze: Sequence[float], target: Target) -> Stays:
    """The shortest stays come first, since they save the most traffic for the room that they take."""
    held = [cascade.span.held(cascade.batch) for cascade in cascades]
    users: dict[Frame, list[int]] = defaultdict(list)
    free = []
    for index, cascade in enumerate(cascades):
        room = cascade.room * squeeze[cascade.span.first] * target.image_groups * target.bank_depth
        free.append(room - sum(blocks * frame.block_lines for frame, blocks in held[index].items()) / cascade.strips)
        for frame in held[index]:
            users[frame].append(index)
    links = [(frame, *pair) for frame, indices in users.items() for pair in pairwise(indices)]
    linked = set()
    for frame, first, last in sorted(links, key=lambda link: (link[2] - link[1], link[0].lines)):
        if cascades[first].strips > 1 or cascades[last].strips > 1 or last - first > _LONGEST_STAY:
            continue
        is_straddled = any(cascades[index].span.frames[frame].blocks(frame) > 1 for index in (first, last))
        if is_straddled and frame.lines > target.bank_depth:
            continue
        needs = {index: frame.lines - held[index].get(frame, 0) * frame.block_lines for index in range(first, last + 1)}
        if all(lines <= free[index] for index, lines in needs.items()):
            linked.add((frame, first))
            for index, lines in needs.items():
                free[index] -= lines
                held[index][frame] = frame.blocks
    stays: Stays = {}
    for frame, indices in users.items():
        run: list[int] = []
        for index in indices:
            run.append(index)
            if (frame, index) not in linked:
                stays.update({(frame, user): range(run[0], index + 1) for user in run})
                run = []
    return stays
