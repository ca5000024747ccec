"""Runs every check of one program's machine code."""

from vaikit.errors import MachineCodeError
from vaikit.isa import decode_listing
from vaikit.sim.limits import find_stray_accesses
from vaikit.sim.program import ResolvedProgram
from vaikit.sim.races import find_races
from vaikit.sim.verifier import find_unproven_forms
from vaikit.xmodel import DpuProgram


def check_program(program: DpuProgram) -> list[str]:
    """Returns races, unproven forms and accesses outside the declared regions; empty if the code is sound."""
    try:
        code = ResolvedProgram(decode_listing(program.code), program.target)
    except MachineCodeError as error:
        return [str(error)]
    problems = (
        *find_races(code.listing, code.target),
        *find_unproven_forms(code.listing, code.target),
        *find_stray_accesses(code, program.regions),
    )
    return list(dict.fromkeys(problems))
