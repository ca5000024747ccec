"""Finds the forms in a program that AMD's simulator runs, but that AMD's compiler is not known to emit."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from vaikit.arch import Target, UnprovenForm
from vaikit.isa import AluMode, Instruction, Listing, select
from vaikit.sim.footprint import Runs, bank_footprint
from vaikit.sim.geometry import lines_for
from vaikit.sim.program import ResolvedProgram
from vaikit.sim.races import collisions

MAX_DDR_STRIDE = 624
MAX_COLUMN_STRIDE = 3
HAZARD_CYCLES = 32
UNSEEN_MASKS = (
    ("CONV", "dpdon", 0b1110),
    ("SAVE", "dpdon", 0b1110),
    ("ALU", "dpdon", 0b1111),
    ("LOAD", "dpdby", 0b1101),
    ("ELEW", "dpdby", 0b1101),
    ("SAVE", "dpdby", 0b1111),
)

_Found = Iterator[tuple[UnprovenForm, np.ndarray]]


def forms_used(
    instructions: Sequence[Instruction] | Listing, target: Target, constant_regions: Collection[int] = (0,)
) -> dict[UnprovenForm, str]:
    """Returns each unproven form that a program has, with the name of an instruction that has it."""
    code = ResolvedProgram(instructions, target)
    loads = code.loads
    is_weights = (target.conv_weight_bank <= loads["bank_id"]) & (loads["bank_id"] < target.alu_weight_bank)
    computed = loads["index"][is_weights & ~np.isin(loads["reg_id"], list(constant_regions))]
    found = (*_low_risks(code), *_pitches(code), *_neighbours(code), (UnprovenForm.COMPUTED_CONV_WEIGHTS, computed))
    return {form: code.listing.describe(indices.min()) for form, indices in found if len(indices)}


def _low_risks(code: ResolvedProgram) -> _Found:
    for name, field, mask in UNSEEN_MASKS:
        kind = code.listing.columns[name]
        yield UnprovenForm.TOKEN_MASKS, kind["index"][kind[field] == mask]
    for kind, jump in ((code.loads, "jump_read"), (code.saves, "jump_write")):
        is_far = (kind["length"] > 1) & (kind[jump] > np.maximum(kind["channel"], MAX_DDR_STRIDE))
        yield UnprovenForm.FAR_DDR_STRIDE, kind["index"][is_far]
    yield UnprovenForm.WIDE_CONV_STRIDE, code.convs["index"][code.convs["stride_w"] > MAX_COLUMN_STRIDE]
    for kind in code.operands:
        yield UnprovenForm.ELEW_BANK_JUMP, kind["index"][kind["jump_bank"] > 1]
    pools = select(code.alus, code.alus["exec_mode"] == AluMode.MAX_POOL)
    yield UnprovenForm.FAST_MAX_POOL, pools["index"][pools["taps"] < pools["valid_pixel_parallel"]]
    yield UnprovenForm.MAX_POOL_ROW_OFFSET, pools["index"][pools["stride_offset_in"] > 0]


def _pitches(code: ResolvedProgram) -> _Found:
    for form, kind, jump in (
        (UnprovenForm.WIDE_LOAD_PITCH, code.loads, "jump_write"),
        (UnprovenForm.WIDE_SAVE_PITCH, code.saves, "jump_read"),
    ):
        yield form, kind["index"][kind[jump] > lines_for(kind["channel"], code.target)]
    for form, kind, jumps in (
        (UnprovenForm.WIDE_CONV_PITCH, code.convs, ("jump_read",)),
        (UnprovenForm.WIDE_ALU_PITCH, code.alus, ("jump_read", "jump_write", "jump_read_weights")),
    ):
        yield from ((form, kind["index"][kind[jump] > kind["channel_group"]]) for jump in jumps)
    first, second = code.operands[:2]
    yield UnprovenForm.MIXED_ELEW_PITCH, second["index"][first["jump_read"][first["num"] > 1] != second["jump_read"]]


def _neighbours(code: ResolvedProgram) -> _Found:
    """Finds instructions that meet the previous one of their own engine in a bank line."""
    banks, depth = bank_footprint(code), code.target.bank_depth

    def spans(earlier: np.ndarray, later: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns, for each instruction, two indices between which lies only the one to compare it with."""
        before, after = np.zeros(code.listing.count, np.int64), np.ones(code.listing.count, np.int64)
        before[earlier], after[earlier] = later - 1, later + 1
        return before, after

    loads = code.loads["index"]
    loaded = banks.writes.take(np.isin(banks.writes.instruction, loads))
    repeated = collisions(loaded, loaded, spans(loads[:-1], loads[1:]), depth)
    yield UnprovenForm.REPEATED_LOAD, np.array([found.other for found in repeated])

    cycles = np.zeros(code.listing.count, np.int64)  # An engine takes at least a cycle for each line that it reads.
    for kind, reads in ((code.alus, code.alus["taps"]), (code.elews, code.elews["num"])):
        cycles[kind["index"]] = kind["length"] * kind["channel_group"] * reads
    misc = np.flatnonzero(cycles)
    is_elew = np.isin(misc, code.elews["index"])
    for from_elew in (False, True):
        turns = np.flatnonzero((is_elew[:-1] == from_elew) & (is_elew[1:] != from_elew))
        if not len(turns):
            continue
        cases = [(banks.reads, banks.writes), (banks.writes, banks.writes)]
        # AMD's code does have an ELEW that reads at once what an ALU wrote.
        for ones, others in [*cases, (banks.writes, banks.reads)] if from_elew else cases:
            met = collisions(ones, others, spans(misc[turns], misc[turns + 1]), depth)
            close = [each.other for each in met if _cycles_apart(each.runs, cycles) < HAZARD_CYCLES]
            yield UnprovenForm.MISC_HAZARD, np.array(close)


def _cycles_apart(runs: tuple[Runs, Runs], cycles: np.ndarray) -> float:
    """Returns the least time between two instructions' visits to a line, if each sweeps its run at an even pace."""
    one, other = runs
    shared = np.array([max(one.start, other.start), min(one.end, other.end) - 1])
    left = cycles[one.instruction] * (one.end - 1 - shared) / (one.end - one.start)
    done = cycles[other.instruction] * (shared - other.start) / (other.end - other.start)
    return float((left + done).min())
