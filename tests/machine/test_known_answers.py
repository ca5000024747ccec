"""Fixed answers for the instruction table and the simulator, which need no reference data.

The table's digest was taken where it equals AMD's field list. The results were worked out from the definitions in
docs/dpu.md, and are written out so that a change to the simulator and its oracle together cannot pass.
"""

import hashlib

import numpy as np
import pytest

from tests.machine.programs import B512, make, make_program
from vaikit.isa import ENCODINGS, Instruction, encode
from vaikit.sim import Simulator

# Three pixels of eight channels lie in bank 0. The last 32 bytes of the input serve as weights and as a bias.
PIXELS = [[-128, -7, -1, 0, 1, 6, 100, 127], [5, 5, -3, 2, 0, -6, 100, 127], [9, -9, 2, 2, -1, 1, -100, 1]]
TAPS = [[1, 2, 3, 4, -1, -2, 2, 1], [1, 1, 1, 1, 1, 1, 1, -1]]
BIAS = [1, -1, 2, -2, 3, -3, 0, 4]
INPUT = np.array([*PIXELS, *TAPS, BIAS], np.int8).reshape(1, -1)


def load(bank, first, lines):
    return make("LOAD", reg_id=2, ddr_addr=8 * first, bank_id=bank, channel=8, jump_read=8, length=lines)


def alu(width, **settings):
    init = make("ALUINIT", kernel_w=width, jump_read_weights=1, **settings)
    return [init, make("ALU", bank_id_out=4, pad_right=width - 1)]


def elew(*reads, **fields):
    inits = [make("ELEWINIT", id=n, bank_addr_in=n, jump_read=1, shift_read=shift) for n, shift in enumerate(reads)]
    return [*inits, make("ELEW", num=len(reads), bank_id_out=4, **fields)]


def conv(**settings):
    """Even lanes have the first row of TAPS as their weights, and odd lanes the second."""
    weights = [load(B512.conv_weight_bank + lane, 3 + lane % 2, 1) for lane in range(8)]
    return [*weights, make("CONVINIT", **settings), make("CONV", bank_addr_in=2, bank_id_out=4)]


CASES = {
    # The two sums are -195 and -97, and the bias counts twice.
    "conv": (conv(shift_cut=1, shift_bias=2), [-96, -49, -95, -50, -94, -51, -97, -44]),
    "conv with leaky ReLU": (conv(shift_bias=1, act_type=3), [-20, -10, -20, -10, -19, -10, -20, -9]),
    "depthwise": (alu(2, exec_mode=0, shift_cut=1, shift_bias=1), [-61, -5, -2, 0, 1, -10, 127, 2]),
    "depthwise with ReLU6": (alu(2, exec_mode=6, act_type=4), [0, 0, 0, 2, 0, 0, 96, 0]),
    "max pool": (alu(3, exec_mode=3, shift_cut=9), [5, 3, 1, 1, 1, 3, 50, 64]),
    "average pool": (alu(2, exec_mode=2, multi_factor=3, shift_cut=10), [-92, -1, -3, 2, 1, 0, 127, 127]),
    "hard sigmoid": (alu(1, exec_mode=7, shift_bias=2, shift_cut=9), [0, 27, 59, 64, 69, 96, 127, 127]),
    "sum": (elew(0, 3), [-127, -6, -1, 0, 1, 5, 113, 127]),
    "product with ReLU": (elew(0, 0, elew_type=1, act_type=1, shift_write=17), [0, 0, 2, 0, 0, 0, 127, 127]),
    "copy": (elew(0, shift_write=1), [-128, -14, -2, 0, 2, 12, 127, 127]),
    "masked load": (
        [make("LOAD", reg_id=2, ddr_addr=8, bank_id=4, channel=7, jump_read=7, pad_start=1, pad_end=2)],
        [0, 5, -3, 2, 0, -6, 0, 0],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_simulator_gives_known_results(name):
    instructions, expected = CASES[name]
    loads = [load(0, 0, 3), load(B512.alu_weight_bank, 3, 2), load(B512.bias_bank, 5, 1)]
    code = [*loads, *instructions, make("SAVE", reg_id=3, bank_id=4, channel=8), make("END")]
    assert Simulator(make_program(code, B512, INPUT.size, 8)).run({"x": INPUT})["y"][0].tolist() == expected


def test_every_field_has_its_known_bits():
    instructions = [
        Instruction(encoding.name, {name: field.maximum})
        for encoding in ENCODINGS.values()
        for name, field in encoding.fields.items()
    ]
    described = repr([(each.name, each.fields) for each in instructions]).encode()
    assert hashlib.sha256(described + encode(instructions)).hexdigest()[:16] == "a8f8c8dbc70a021b"
