"""Finds where the rows of CONV, ALU and ELEW instructions lie in the banks, for all instructions of a kind at once."""

from typing import NamedTuple

import numpy as np

from vaikit.arch import Target
from vaikit.isa import Columns

MAX_LAPS = 4
"""How often an input window can go round its bank group: there is one base address for each lap."""

MAX_MASKED_CHANNEL = 64


class Rows(NamedTuple):
    """Row `number` of the kind's `owner`-th instruction starts at `line` (not yet wrapped) of `bank`."""

    owner: np.ndarray
    number: np.ndarray
    bank: np.ndarray
    line: np.ndarray


def spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns every pair (i, n) with n below counts[i], in order."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]


def lines_for(byte_counts: np.ndarray, target: Target) -> np.ndarray:
    return -(-byte_counts // target.channel_parallel)


def has_masks(loads: Columns) -> np.ndarray:
    """Returns whether each LOAD's `pad_start` and `pad_end` take effect."""
    return (loads["jump_read"] <= loads["channel"]) & (loads["channel"] <= MAX_MASKED_CHANNEL)


def ddr_end(kind: Columns, jump: str) -> np.ndarray:
    return kind["ddr_addr"] + (kind["length"] - 1) * kind[jump] + kind["channel"]


def unmasked_end(loads: Columns, target: Target) -> np.ndarray:
    """Returns where the bytes that each LOAD keeps end.

    Masked pixels touch or overlap, so masks only trim one solid run.
    """
    first_masked = loads["length"] - loads["pad_idx"]
    address = loads["ddr_addr"] + first_masked * loads["jump_read"]
    before = np.where(first_masked > 0, address - loads["jump_read"] + loads["channel"], 0)
    masked = address + lines_for(loads["channel"], target) * target.channel_parallel - loads["pad_end"]
    end = ddr_end(loads, "jump_read")
    return np.where(has_masks(loads), np.minimum(np.maximum(before, masked), end), end)


def with_window(kind: Columns) -> Columns:
    """Adds the sizes of the CONV or ALU kernel and input window, and the ends of the part that is not padding."""
    last_row = (kind["valid_pixel_parallel"] - 1) * kind["stride_h"]
    last_pixel = (kind["length"] - 1) * kind["stride_w"]
    return kind | {
        "taps": kind["kernel_h"] * kind["kernel_w"],
        "weight_lines": kind["kernel_h"] * kind["kernel_w"] * kind["channel_group"],
        "window_rows": last_row + kind["kernel_h"],
        "window_pixels": last_pixel + kind["kernel_w"],
        "rows_end": last_row + np.minimum(kind["kernel_h"], kind["pad_bottom"] + 1),
        "pixels_end": last_pixel + np.minimum(kind["kernel_w"], kind["pad_right"] + 1),
    }


def window_rows(kind: Columns, target: Target) -> Rows:
    """Returns the rows of each input window that are not padding."""
    owner, number = spread(np.maximum(kind["rows_end"] - kind["pad_top"], 0))
    number += kind["pad_top"][owner]
    step, offset = np.divmod(number + kind["stride_offset_in"][owner], kind["stride_h"][owner])
    lap, bank = _step_banks(kind["bank_id_in"][owner], step, target)
    bases = np.stack([kind["bank_addr_in"], *(kind[f"bank_addr_in_{n}"] for n in range(1, MAX_LAPS))])
    return Rows(owner, number, bank, bases[lap, owner] + offset * kind["jump_read_endl"][owner])


def operand_rows(operands: Columns, target: Target) -> Rows:
    """Returns the rows of one operand of each ELEW."""
    owner, number = spread(operands["valid_pixel_parallel"])
    lap, bank = _step_banks(operands["bank_id_in"][owner], number * operands["jump_bank"][owner], target)
    return Rows(owner, number, bank, operands["bank_addr_in"][owner] + lap * operands["jump_read_endl"][owner])


def output_rows(kind: Columns, target: Target) -> Rows:
    owner, number = spread(kind["valid_pixel_parallel"])
    stride = kind["stride_out"][owner]
    step, offset = np.divmod(number + kind["stride_offset_out"][owner], stride)
    lap, bank = _step_banks(kind["bank_id_out"][owner], step, target)
    line = kind["bank_addr_out"][owner] + (lap * stride + offset) * kind["jump_write_endl"][owner]
    return Rows(owner, number, bank, line)


def _step_banks(first_bank: np.ndarray, steps: np.ndarray, target: Target) -> tuple[np.ndarray, np.ndarray]:
    place = first_bank % target.pixel_parallel
    lap, new_place = np.divmod(place + steps, target.pixel_parallel)
    return lap, first_bank - place + new_place
