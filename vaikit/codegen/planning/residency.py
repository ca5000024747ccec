"""Chooses which images stay in the banks from one cascade to a later one."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from vaikit.arch import Target
from vaikit.codegen.planning.cascades import Cascade
from vaikit.codegen.planning.layouts import BankLayout

Residency = dict[tuple[BankLayout, int], range]
"""For each layout and each cascade that uses it, the cascades through which it stays in the banks."""

_LONGEST_LIVE_RANGE = 64


def choose_residency(cascades: Sequence[Cascade], squeeze: Sequence[float], target: Target) -> Residency:
    """The shortest live ranges come first, since they save the most traffic for the room that they take."""
    held = [dict(cascade.candidate.needs(cascade.batch).held) for cascade in cascades]
    users: dict[BankLayout, list[int]] = defaultdict(list)
    free = []
    for index, cascade in enumerate(cascades):
        room = cascade.room * squeeze[cascade.candidate.first] * target.image_groups * target.bank_depth
        free.append(room - sum(blocks * layout.block_lines for layout, blocks in held[index].items()) / cascade.strips)
        for layout in held[index]:
            users[layout].append(index)
    links = [(layout, *pair) for layout, indices in users.items() for pair in pairwise(indices)]
    linked = set()
    for layout, first, last in sorted(links, key=lambda link: (link[2] - link[1], link[0].lines)):
        if cascades[first].strips > 1 or cascades[last].strips > 1 or last - first > _LONGEST_LIVE_RANGE:
            continue
        is_straddled = any(cascades[index].candidate.layouts[layout].blocks(layout) > 1 for index in (first, last))
        if is_straddled and layout.lines > target.bank_depth:
            continue
        needs = {
            index: layout.lines - held[index].get(layout, 0) * layout.block_lines for index in range(first, last + 1)
        }
        if all(lines <= free[index] for index, lines in needs.items()):
            linked.add((layout, first))
            for index, lines in needs.items():
                free[index] -= lines
                held[index][layout] = layout.blocks
    live_ranges: Residency = {}
    for layout, indices in users.items():
        run: list[int] = []
        for index in indices:
            run.append(index)
            if (layout, index) not in linked:
                live_ranges.update({(layout, user): range(run[0], index + 1) for user in run})
                run = []
    return live_ranges
