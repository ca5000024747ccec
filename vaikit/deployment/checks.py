"""Both `compile` and `verify` make these checks of an xmodel."""

from collections.abc import Collection, Sequence

import numpy as np

from vaikit import xmodel
from vaikit.arch import Target, UnprovenForm
from vaikit.errors import MachineCodeError
from vaikit.records import Check
from vaikit.runtime import Arrays
from vaikit.sim import check_program, forms_of, risky_forms

_MOST_PROBLEMS = 3
# Wide enough to reach every path, and narrow enough that a calibrated network's outputs do not all saturate.
_NOISE_DEVIATION = 32


def check_of(title: str, problems: Sequence[str], detail: str = "") -> Check:
    more = [f"and {len(problems) - _MOST_PROBLEMS} more"] if len(problems) > _MOST_PROBLEMS else []
    return Check(title, not problems, "; ".join([*problems[:_MOST_PROBLEMS], *more]) or detail)


def static_checks(graph: xmodel.Graph, unlocked: Collection[UnprovenForm], clock_mhz: int) -> list[Check]:
    loadable = check_of("Runtime checks", xmodel.runtime_problems(graph, clock_mhz), "All that VART reads is there.")
    if not loadable.passed:
        return [loadable]
    programs = xmodel.dpu_subgraphs(graph)
    problems = [f"{each.name}: {problem}" for each in programs for problem in check_program(each, unlocked)]
    used = {form for each in programs for form in risky_forms(each)} if unlocked and not problems else ()
    if not used:
        detail = "Tokens order all memory accesses, and every instruction has a form that AMD's compiler uses."
        return [check_of("No races, only proven forms", problems, detail), loadable]
    warning = (
        f"AMD's compiler never emits {', or '.join(form.description for form in UnprovenForm if form in used)}. "
        "Unless `vaikit probe` has passed that on your board, rebuild: run `vaikit compile` again, on the model or on "
        "this folder's xmodel, with a board's name as --arch and without --attention dpu."
    )
    return [
        Check("No races", True, "Tokens order all memory accesses."),
        Check("Proven forms", None, warning),
        loadable,
    ]


def refuse_failed_forms(graph: xmodel.Graph, target: Target) -> None:
    """The generator emits forms of low risk unasked, and computed weights for a flag, so either may have failed."""
    for program in xmodel.dpu_subgraphs(graph) if target.failed else ():
        for form in forms_of(program).keys() & target.failed:
            remedy = "`vaikit inspect` lists its layers: keep those that need the form on the CPU with --cpu."
            if form == UnprovenForm.COMPUTED_CONV_WEIGHTS:
                remedy = "Compile the float model without --attention dpu."
            raise MachineCodeError(
                f"{program.name} needs {form.description}, which failed the probe on this board. {remedy}"
            )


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
