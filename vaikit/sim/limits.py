"""Checks what code must keep to before it means anything: the DPU's limits, and the features that vaikit models."""

from collections.abc import Iterator

import numpy as np

from vaikit.isa import Activation, AluMode, Columns
from vaikit.sim.geometry import MAX_LAPS, ddr_end, has_masks, lines_for, unmasked_end
from vaikit.sim.program import Offence, ResolvedProgram, at_most, one_of
from vaikit.xmodel import DpuProgram, RegionKind

MAX_CONV_STRIDE = 8
MAX_SHIFT_BIAS = 20

# Far more than the banks hold, so only damaged code reaches it; it bounds the simulator's time and memory.
_MAX_WINDOW_LINES = 1 << 21
_MAX_TAP_LINES = 1 << 24


def find_broken_limits(code: ResolvedProgram) -> list[str]:
    return list(code.report((*_transfers(code), *_convs(code), *_alus(code), *_elews(code), *_unmodelled(code))))


def find_stray_accesses(code: ResolvedProgram, program: DpuProgram, *, allow_masked: bool = False) -> list[str]:
    """Loads and saves outside the declared DDR regions, and saves to constants."""
    loads, saves, regions = code.loads, code.saves, program.regions
    load_ends = unmasked_end(loads, code.target) if allow_masked else ddr_end(loads, "jump_read")
    offences = []
    for kind, jump, ends in ((loads, "jump_read", load_ends), (saves, "jump_write", ddr_end(saves, "jump_write"))):
        offences.append(one_of(kind, "reg_id", regions)._replace(rule="its region is not declared"))
        for number, region in regions.items():
            outside = (kind["reg_id"] == number) & (ends > region.size)
            rule = f"it reaches past the {region.size} bytes of region {number}"
            offences.append(Offence(rule, kind, outside, ("ddr_addr", "length", jump, "channel")))
    constants = [number for number, region in regions.items() if region.kind == RegionKind.CONST]
    offences.append(Offence("it writes to constants", saves, np.isin(saves["reg_id"], constants)))
    return list(code.report(offences))


def _image_bank(code: ResolvedProgram, kind: Columns, field: str) -> Offence:
    count = code.target.conv_weight_bank
    return at_most(kind, field, count - 1)._replace(rule=f"{field} must be an image bank, below {count}")


def _activations(has_leaky_relu: bool) -> set[Activation]:
    return set(Activation) - (set() if has_leaky_relu else {Activation.LEAKY_RELU})


def _transfers(code: ResolvedProgram) -> Iterator[Offence]:
    loads, saves, target = code.loads, code.saves, code.target
    yield at_most(loads, "bank_id", target.bank_count - 1)
    yield _image_bank(code, saves, "bank_id")
    lines = lines_for(loads["channel"], target)
    yield Offence("it is larger than a bank", loads, loads["length"] * lines > target.bank_depth, ("length", "channel"))
    for kind, pixel_size in ((loads, lines), (saves, saves["channel"])):
        overlapping = (kind["length"] > 1) & (kind["jump_write"] < pixel_size)
        yield Offence("its pixels overwrite each other", kind, overlapping, ("jump_write", "channel"))
    last_end_mask = loads["pad_end"] + (loads["pad_idx"] - 1) * loads["jump_read"]
    empty = (loads["pad_start"] >= loads["channel"]) | (last_end_mask >= lines * target.channel_parallel)
    shown = ("channel", "pad_start", "pad_end", "pad_idx")
    yield Offence("a mask covers a whole pixel", loads, has_masks(loads) & empty, shown)


def _windows(code: ResolvedProgram, kind: Columns) -> Iterator[Offence]:
    rows = code.target.pixel_parallel
    yield _image_bank(code, kind, "bank_id_in")
    yield _image_bank(code, kind, "bank_id_out")
    yield at_most(kind, "shift_bias", MAX_SHIFT_BIAS)
    yield at_most(kind, "channel_offset", code.target.channel_parallel - 1)
    for offset, stride in (("stride_offset_in", "stride_h"), ("stride_offset_out", "stride_out")):
        yield Offence(f"{offset} must be below {stride}", kind, kind[offset] >= kind[stride], (offset, stride))
    last_bank = kind["bank_id_in"] % rows + (kind["window_rows"] - 1 + kind["stride_offset_in"]) // kind["stride_h"]
    rule = f"its window goes round the bank group more than {MAX_LAPS} times"
    yield Offence(rule, kind, last_bank >= MAX_LAPS * rows, ("bank_id_in", "kernel_h", "stride_h"))
    window_lines = kind["window_rows"] * kind["window_pixels"] * kind["channel_group"]
    tap_lines = kind["length"] * kind["weight_lines"]
    too_large = (window_lines > _MAX_WINDOW_LINES) | (tap_lines > _MAX_TAP_LINES)
    yield Offence("its window is far larger than the banks", kind, too_large, ("length", "channel_group"))


def _weights_fit(code: ResolvedProgram, kind: Columns, has_weights: np.ndarray | bool) -> Offence:
    too_many = kind["weight_lines"] > code.target.bank_depth
    shown = ("kernel_h", "kernel_w", "channel_group")
    return Offence("its weights are larger than a bank", kind, has_weights & too_many, shown)


def _convs(code: ResolvedProgram) -> Iterator[Offence]:
    convs, target = code.convs, code.target
    yield from _windows(code, convs)
    yield at_most(convs, "valid_pixel_parallel", target.pixel_parallel)
    yield at_most(convs, "stride_h", MAX_CONV_STRIDE)
    yield at_most(convs, "stride_w", MAX_CONV_STRIDE)
    yield at_most(convs, "stride_out", target.max_conv_stride_out)
    yield one_of(convs, "act_type", _activations(target.conv_leaky_relu))
    yield _weights_fit(code, convs, True)


def _alus(code: ResolvedProgram) -> Iterator[Offence]:
    alus, target = code.alus, code.target
    yield from _windows(code, alus)
    yield at_most(alus, "valid_pixel_parallel", target.alu_parallel)
    yield at_most(alus, "stride_out", target.max_alu_stride_out)
    yield one_of(alus, "act_type", _activations(target.alu_leaky_relu))
    yield _weights_fit(code, alus, np.isin(alus["exec_mode"], (AluMode.DEPTHWISE, AluMode.DEPTHWISE_NO_BIAS)))
    pointwise = alus["taps"] * alus["stride_h"] * alus["stride_w"] == 1
    is_sigmoid = alus["exec_mode"] == AluMode.HARD_SIGMOID
    yield Offence("a hard sigmoid must have kernel and stride 1", alus, is_sigmoid & ~pointwise)


def _elews(code: ResolvedProgram) -> Iterator[Offence]:
    elews, target = code.elews, code.target
    yield _image_bank(code, elews, "bank_id_out")
    yield at_most(elews, "valid_pixel_parallel", target.alu_parallel)
    yield at_most(elews, "elew_type", 1)
    yield Offence("a product must have two operands", elews, (elews["elew_type"] == 1) & (elews["num"] != 2), ("num",))
    too_long = elews["length"] * elews["channel_group"] > target.bank_depth
    yield Offence("its rows are larger than a bank", elews, too_long, ("length", "channel_group"))
    for operands in code.operands:
        yield _image_bank(code, operands, "bank_id_in")
        too_far = operands["jump_bank"] * operands["valid_pixel_parallel"] > target.pixel_parallel
        yield Offence("an operand's rows overfill a bank group", operands, too_far, ("jump_bank",))


def _unmodelled(code: ResolvedProgram) -> Iterator[Offence]:
    """Features that the instruction set has, but that none of AMD's known programs uses."""
    unused_fields = (
        (code.loads, ("broadcast", "mode_avg")),
        (code.saves, ("const_en", "argmax")),
        (code.listing.columns["ELEWINIT"], ("share_pp",)),
    )
    offences = [one_of(kind, field, [0]) for kind, fields in unused_fields for field in fields]
    for offence in (*offences, one_of(code.alus, "exec_mode", AluMode), one_of(code.alus, "kernel_d", [1])):
        yield offence._replace(rule=f"{offence.rule}, as vaikit models no other value")
