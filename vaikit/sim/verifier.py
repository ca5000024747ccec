"""The verifier: with no board to try other forms on, generated code keeps to what AMD's own programs do."""

from collections.abc import Collection, Iterator

import numpy as np

from vaikit.arch import UnprovenForm
from vaikit.errors import MachineCodeError
from vaikit.isa import Activation, Columns, Engine, Listing, decode_listing, token_channels
from vaikit.sim.geometry import has_masks
from vaikit.sim.limits import find_broken_limits, find_stray_accesses
from vaikit.sim.program import Offence, ResolvedProgram, at_most, one_of
from vaikit.sim.races import find_races
from vaikit.sim.unproven import forms_used
from vaikit.xmodel import DpuProgram, RegionKind

MAX_CONV_SHIFT_CUT = 16
MAX_CONV_SHIFT_BIAS = 17
MAX_PENDING_TOKENS = 32


def check_program(program: DpuProgram, unlocked: Collection[UnprovenForm] = ()) -> list[str]:
    """Returns a line for each race, broken limit, unproven form and stray access. Sound code has none.

    A form of low risk passes, and so does any that is `unlocked`.
    """
    try:
        code = ResolvedProgram(decode_listing(program.code), program.target)
        # The race check can only follow code that is within the limits.
        problems = find_broken_limits(code) or [*find_races(code), *_locked_forms(program, unlocked)]
    except MachineCodeError as error:
        return [str(error)]
    return [*problems, *find_unproven_forms(code), *find_stray_accesses(code, program)]


def forms_of(program: DpuProgram) -> dict[UnprovenForm, str]:
    """Returns the unproven forms in a sound program, each with an instruction that has it."""
    constants = [number for number, region in program.regions.items() if region.kind == RegionKind.CONST]
    return forms_used(decode_listing(program.code), program.target, constants)


def risky_forms(program: DpuProgram) -> dict[UnprovenForm, str]:
    """Returns those of its forms that need to be unlocked."""
    return {form: instruction for form, instruction in forms_of(program).items() if form.risk != "low"}


def _locked_forms(program: DpuProgram, unlocked: Collection[UnprovenForm]) -> Iterator[str]:
    for form, instruction in risky_forms(program).items():
        if form not in unlocked:
            yield f"{instruction}: AMD's code never has {form.description}"


def find_unproven_forms(code: ResolvedProgram) -> list[str]:
    """Returns one line for each proven form that the program departs from."""
    rules = (_fields, _augmentation, _wrapping, _own_bits, _fresh_settings)
    offences = (*(offence for rule in rules for offence in rule(code)), *_save_pairs(code.saves))
    return [*code.report(offences), *_token_problems(code.listing), *_ending(code.listing)]


def _fields(code: ResolvedProgram) -> Iterator[Offence]:
    yield at_most(code.convs, "shift_cut", MAX_CONV_SHIFT_CUT)
    yield at_most(code.convs, "shift_bias", MAX_CONV_SHIFT_BIAS)
    yield one_of(code.alus, "act_type", (Activation.NONE, Activation.RELU, Activation.RELU6))
    yield at_most(code.elews, "num", 2)
    for kind, fields in (
        (code.loads, ("const_value",)),
        (code.saves, ("const_value",)),
        (code.alus, ("shift_prelu_n", "shift_prelu_p", "stride_offset_out")),
    ):
        yield from (one_of(kind, field, [0]) for field in fields)


def _augmentation(code: ResolvedProgram) -> Iterator[Offence]:
    loads, target = code.loads, code.target
    masked = (loads["pad_start"] > 0) | (loads["pad_end"] > 0) | (loads["pad_idx"] > 1)
    augmenting = masked | ((loads["jump_read"] < loads["channel"]) & (loads["length"] > 1))
    shown = ("jump_read", "channel")
    if not target.channel_augmentation:
        yield Offence("this DPU has no channel augmentation", loads, augmenting, shown)
    limit = 2 * target.channel_parallel
    too_wide = augmenting & (loads["channel"] > limit)
    yield Offence(f"channel augmentation takes at most {limit} bytes a pixel", loads, too_wide, shown)
    yield Offence("masks have no effect on this load", loads, masked & ~has_masks(loads), shown)


def _wrapping(code: ResolvedProgram) -> Iterator[Offence]:
    banks = code.target.pixel_parallel
    for kind in (code.convs, code.alus, code.elews):
        steps = (kind["valid_pixel_parallel"] - 1 + kind["stride_offset_out"]) // kind["stride_out"]
        wraps = kind["bank_id_out"] % banks + steps >= banks
        yield Offence("its output rows wrap round their bank group", kind, wraps, ("bank_id_out",))
    for kind in code.operands:
        wraps = kind["bank_id_in"] % banks + (kind["valid_pixel_parallel"] - 1) * kind["jump_bank"] >= banks
        yield Offence("an operand's rows wrap round their bank group", kind, wraps, ("bank_id_in",))


def _own_bits(code: ResolvedProgram) -> Iterator[Offence]:
    for name, kind in code.listing.columns.items():
        own = 1 << code.listing.engines[kind["index"]]
        shown = ("dpdon", "dpdby")
        if name.endswith("INIT") or name == "END":
            others = (kind["dpdon"] != own) | (kind["dpdby"] != own)
            yield Offence("dpdon and dpdby must hold its own engine's bit and no other", kind, others, shown)
        elif name != "SAVE":
            lacking = kind["dpdon"] & kind["dpdby"] & own == 0
            yield Offence("dpdon and dpdby must hold its own engine's bit", kind, lacking, shown)


def _fresh_settings(code: ResolvedProgram) -> Iterator[Offence]:
    """AMD's simulator queues ELEWINITs, and each ELEW takes its own from the queue."""
    inits, alu_inits, elews = code.listing.columns["ELEWINIT"], code.listing.columns["ALUINIT"]["index"], code.elews
    is_next = inits["id"] == _since_last_elew(inits["index"], elews["index"], inits["index"])
    yield Offence("the ELEWINITs of an ELEW must count up from 0", inits, ~is_next, ("id",))
    counts = np.diff(np.searchsorted(inits["index"], elews["index"]), prepend=0)
    yield Offence("it needs a new ELEWINIT for each operand", elews, counts != elews["num"], ("num",))
    is_stale = _since_last_elew(code.alus["index"], elews["index"], alu_inits) == 0
    yield Offence("after an ELEW it needs a new ALUINIT", code.alus, is_stale)


def _since_last_elew(indices: np.ndarray, elews: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Returns, for each instruction, how many of `counted` lie between it and the last ELEW before it."""
    last_elew = np.append(0, elews)[np.searchsorted(elews, indices)]
    return np.searchsorted(counted, indices) - np.searchsorted(counted, last_elew)


def _save_pairs(saves: Columns) -> Iterator[Offence]:
    own = 1 << Engine.SAVE
    opens = (saves["hp_id"] == 0) & (saves["dpdon"] & own > 0)
    is_lone = opens & (saves["dpdby"] & own > 0)
    is_first = opens & (saves["dpdby"] == 0)
    is_second = (saves["hp_id"] == 1) & (saves["dpdon"] == 0) & (saves["dpdby"] & own > 0)
    starts_pair = is_first & np.append(is_second[1:], False)
    proper = is_lone | starts_pair | np.roll(starts_pair, 1)
    rule = "a SAVE is alone on port 0, or in a pair where port 0 only waits and then port 1 only posts"
    yield Offence(rule, saves, ~proper, ("hp_id", "dpdon", "dpdby"))


def _token_problems(listing: Listing) -> Iterator[str]:
    for channel in token_channels(listing):
        if not len(channel.posts):
            continue
        if (channel.source, channel.sink) == (Engine.LOAD, Engine.SAVE):
            yield f"{listing.describe(channel.posts[0])}: no token may pass from load to save"
        pending = np.arange(1, len(channel.posts) + 1) - np.searchsorted(channel.takes, channel.posts)
        if pending.max() > MAX_PENDING_TOKENS:
            yield (
                f"{listing.describe(channel.posts[pending.argmax()])}: {pending.max()} tokens for the "
                f"{channel.sink.name.lower()} engine are pending, and at most {MAX_PENDING_TOKENS} may be"
            )


def _ending(listing: Listing) -> Iterator[str]:
    if listing.columns["END"]["index"].tolist() != [listing.count - 1]:
        yield "the program must have one END, as its last instruction"
