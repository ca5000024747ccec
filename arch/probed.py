"""This module reads board.json, in which `vaikit probe` recorded what a real board does and how fast."""

import dataclasses
import math
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from vaikit.arch.boards import BOARDS
from vaikit.arch.costs import CostModel, DpuCosts
from vaikit.arch.forms import UnprovenForm
from vaikit.arch.host_costs import HostCosts
from vaikit.arch.target import Target
from vaikit.errors import TargetError

PRODUCER = "vaikit probe"
_REMEDY = "Mend the file, or run the probe again."
_MOST_CYCLES = 10**6

Costs = TypeVar("Costs", DpuCosts, HostCosts)


class BoardFile(msgspec.Struct):
    """Whatever the file leaves out keeps its default. That of a cost is the named board's."""

    format: Literal[1]
    board: str | None = None
    cores: Annotated[int, msgspec.Meta(ge=1, le=64)] = 1
    clock_mhz: Annotated[int, msgspec.Meta(ge=1, le=10_000)] | None = None
    forms: dict[UnprovenForm, Literal["passed", "wrong", "crashed", "hung"]] = {}
    dpu_costs: dict[str, Any] = {}
    host_costs: dict[str, Any] = {}


def has_findings(document: dict[str, Any]) -> bool:
    """Recognizes a board.json even without its mark, so that a form that failed is never forgotten."""
    return document.get("producer") == PRODUCER or bool(document.keys() & {"forms", "dpu_costs", "host_costs"})


def with_findings(target: Target, document: dict[str, Any]) -> Target:
    """Returns the target with the cores, clock, costs and forms that a board.json gives."""
    try:
        found = msgspec.convert(document, BoardFile, strict=False)
        usual = next((board.target for board in BOARDS if board.spec == found.board), target).costs
        costs = CostModel(_costs(usual.dpu, found.dpu_costs), _costs(usual.host, found.host_costs))
    except msgspec.ValidationError as error:
        raise TargetError(f"The probe's findings cannot be read: {error}. {_REMEDY}") from None
    passed = frozenset(form for form, verdict in found.forms.items() if verdict == "passed")
    return dataclasses.replace(
        target,
        board=found.board,
        cores=found.cores,
        clock_mhz=found.clock_mhz or target.clock_mhz,
        costs=costs,
        unlocked=passed,
        failed=frozenset(found.forms) - passed,
    )


def _costs(usual: Costs, given: dict[str, Any]) -> Costs:
    costs = msgspec.convert(dataclasses.asdict(usual) | given, type(usual), strict=False)
    known = dataclasses.asdict(costs)
    for name in given:
        if name not in known:
            raise TargetError(f"The cost model has no constant {name!r}. It has: {', '.join(known)}. {_REMEDY}")
        least = 1 if name == "fetch_depth" else 0.01 if name == "ddr_bytes_per_cycle" else 0
        if not least <= known[name] < (_MOST_CYCLES if isinstance(usual, DpuCosts) else math.inf):
            raise TargetError(f"{name} cannot be {known[name]}. {_REMEDY}")
    return costs
