"""Finds the exact bank lines and DDR bytes that each instruction reads and writes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from vaikit.isa import AluMode, Columns, select
from vaikit.sim.geometry import has_masks, lines_for, operand_rows, output_rows, spread, unmasked_end, window_rows
from vaikit.sim.program import ResolvedProgram

Values = np.ndarray | int


class Runs(NamedTuple):
    """An instruction touches some pieces of `width` addresses, `stride` apart, in a bank or DDR region."""

    instruction: np.ndarray
    space: np.ndarray
    start: np.ndarray
    pieces: np.ndarray
    stride: np.ndarray
    width: np.ndarray

    @property
    def end(self) -> np.ndarray:
        return self.start + (self.pieces - 1) * self.stride + self.width

    def take(self, which: np.ndarray) -> Runs:
        return Runs(*(column[which] for column in self))


class Footprint(NamedTuple):
    reads: Runs
    writes: Runs


def bank_footprint(code: ResolvedProgram) -> Footprint:
    depth = code.target.bank_depth
    return Footprint(_unwrapped(_joined(_bank_reads(code)), depth), _unwrapped(_joined(_bank_writes(code)), depth))


def ddr_footprint(code: ResolvedProgram) -> Footprint:
    writes = (code.saves[field] for field in ("index", "reg_id", "ddr_addr", "length", "jump_write", "channel"))
    return Footprint(_ddr_reads(code), _runs(*writes))


def _runs(index: np.ndarray, space: Values, start: Values, count: Values, stride: Values, width: Values) -> Runs:
    """Empty runs are dropped, and pieces that touch each other become one."""
    runs = Runs(*np.broadcast_arrays(index, space, start, count, stride, width))
    runs = runs.take((runs.pieces > 0) & (runs.width > 0))
    solid = runs.stride <= runs.width
    width = np.where(solid, runs.end - runs.start, runs.width)
    return runs._replace(pieces=np.where(solid, 1, runs.pieces), stride=np.maximum(runs.stride, width), width=width)


def _joined(parts: Iterable[Runs]) -> Runs:
    return Runs(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))


def _unwrapped(runs: Runs, depth: int) -> Runs:
    """A run that passes the bank's end is repeated a bank's depth lower, where its tail really lies."""
    runs = runs._replace(start=runs.start % depth)
    owner, lap = spread((runs.end - 1) // depth + 1)
    runs = runs.take(owner)
    return runs._replace(start=runs.start - lap * depth)


def _ddr_reads(code: ResolvedProgram) -> Runs:
    loads = code.loads
    masks = has_masks(loads)
    start = loads["ddr_addr"] + masks * loads["pad_start"]
    width = np.where(masks, unmasked_end(loads, code.target) - start, loads["channel"])
    return _runs(loads["index"], loads["reg_id"], start, np.where(masks, 1, loads["length"]), loads["jump_read"], width)


def _transfer(code: ResolvedProgram, kind: Columns, jump: str) -> Runs:
    lines = lines_for(kind["channel"], code.target)
    return _runs(kind["index"], kind["bank_id"], kind["bank_addr"], kind["length"], kind[jump], lines)


def _bank_writes(code: ResolvedProgram) -> Iterator[Runs]:
    yield _transfer(code, code.loads, "jump_write")
    for kind in (code.convs, code.alus, code.elews):
        owner, _, bank, line = output_rows(kind, code.target)
        width = 1 if kind is code.convs else kind["channel_group"][owner]
        yield _runs(kind["index"][owner], bank, line, kind["length"][owner], kind["jump_write"][owner], width)


def _bank_reads(code: ResolvedProgram) -> Iterator[Runs]:
    yield _transfer(code, code.saves, "jump_read")
    yield _window_reads(code, code.convs)
    yield _window_reads(code, code.alus)
    yield from _parameter_reads(code)
    for kind in code.operands:
        owner, _, bank, line = operand_rows(kind, code.target)
        length, jump, width = (kind[field][owner] for field in ("length", "jump_read", "channel_group"))
        yield _runs(kind["index"][owner], bank, line, length, jump, width)


def _window_reads(code: ResolvedProgram, kind: Columns) -> Runs:
    """Padding is not read, and nor is what a stride larger than the kernel steps over."""
    rows = window_rows(kind, code.target)
    is_used = rows.number % kind["stride_h"][rows.owner] < kind["kernel_h"][rows.owner]
    has_gaps = kind["stride_w"] > kind["kernel_w"]
    row, column = spread(is_used * np.where(has_gaps, kind["kernel_w"], 1)[rows.owner])
    owner = rows.owner[row]
    step = np.where(has_gaps, kind["stride_w"], 1)[owner]
    first = column + np.maximum(-((column - kind["pad_left"][owner]) // step), 0) * step
    count = -((first - kind["pixels_end"][owner]) // step)
    jump = kind["jump_read"][owner]
    start = rows.line[row] + first * jump
    return _runs(kind["index"][owner], rows.bank[row], start, count, step * jump, kind["channel_group"][owner])


def _parameter_reads(code: ResolvedProgram) -> Iterator[Runs]:
    convs, alus, target = code.convs, code.alus, code.target
    for bank in range(target.conv_weight_bank, target.alu_weight_bank):
        yield _runs(convs["index"], bank, convs["bank_addr_weights"], 1, 1, convs["weight_lines"])
    yield _runs(convs["index"], target.bias_bank, convs["bank_addr_bias"], 1, 1, 1)
    kind = select(alus, np.isin(alus["exec_mode"], (AluMode.DEPTHWISE, AluMode.DEPTHWISE_NO_BIAS)))
    taps = (kind[field] for field in ("bank_addr_weights", "taps", "jump_read_weights", "channel_group"))
    yield _runs(kind["index"], target.alu_weight_bank, *taps)
    kind = select(alus, alus["exec_mode"] == AluMode.DEPTHWISE)
    yield _runs(kind["index"], target.bias_bank, kind["bank_addr_bias"], 1, 1, kind["channel_group"])
