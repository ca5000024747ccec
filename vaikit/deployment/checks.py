"""Both `compile` and `verify` make these checks of an xmodel."""

from collections.abc import Sequence

import numpy as np

from vaikit import xmodel
from vaikit.records import Check
from vaikit.runtime import Arrays
from vaikit.sim import check_program

_MOST_PROBLEMS = 3
# Wide enough to reach every path, and narrow enough that a calibrated network's outputs do not all saturate.
_NOISE_DEVIATION = 32


def check_of(title: str, problems: Sequence[str], detail: str = "") -> Check:
    more = [f"and {len(problems) - _MOST_PROBLEMS} more"] if len(problems) > _MOST_PROBLEMS else []
    return Check(title, not problems, "; ".join([*problems[:_MOST_PROBLEMS], *more]) or detail)


def static_checks(graph: xmodel.Graph) -> list[Check]:
    loadable = check_of("Runtime checks", xmodel.runtime_problems(graph), "All that VART reads is there.")
    if not loadable.passed:
        return [loadable]
    problems = [f"{each.name}: {problem}" for each in xmodel.dpu_subgraphs(graph) for problem in check_program(each)]
    detail = "Tokens order all memory accesses, and every instruction has a form that AMD's compiler uses."
    return [check_of("No races, only proven forms", problems, detail), loadable]


def noise_inputs(program: xmodel.DpuProgram, seed: int) -> Arrays:
    random = np.random.RandomState(seed)  # Its stream never changes between NumPy versions.
    return {
        port.name: random.normal(0, _NOISE_DEVIATION, port.shape).round().clip(-128, 127).astype(np.int8)
        for port in program.inputs
    }


def differences(subgraph: str, found: Arrays, expected: Arrays) -> list[str]:
    wrong = {name: int(np.count_nonzero(found[name].ravel() != want.ravel())) for name, want in expected.items()}
    return [
        f"{subgraph}: {count:,} of the {expected[name].size:,} bytes of {name!r} differ"
        for name, count in wrong.items()
        if count
    ]


def agreement_check(problems: Sequence[str]) -> Check:
    return check_of("Simulator equals reference", problems, "Every output byte of every DPU subgraph, on seeded noise.")


BOARD_CHECK = Check("Running on a board", None, "No hardware has run this code. Run `python3 run.py --selftest` there.")
