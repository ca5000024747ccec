import csv

import numpy as np
import pytest

from tests.machine.programs import B4096, make
from tests.shared_data import SHARED, needs_shared
from vaikit.errors import MachineCodeError
from vaikit.isa import ENCODINGS, Engine, Instruction, decode, disassemble, encode, estimate


@needs_shared
def test_table_equals_the_reference():
    with (SHARED / "dpu/isa1-fields.tsv").open() as file:
        reference = {tuple(row) for row in list(csv.reader(file, delimiter="\t"))[1:]}
    ours = {
        (
            encoding.name,
            encoding.opcode,
            encoding.engine.name.lower(),
            encoding.words,
            name,
            f.word,
            f.lowest_bit,
            f.bits,
            f.minimum,
        )
        for encoding in ENCODINGS.values()
        for name, f in encoding.fields.items()
    }
    assert {tuple(map(str, row)) for row in ours} == reference


def test_round_trip_over_every_field_range():
    rng = np.random.default_rng(0)
    choices = (lambda f: f.minimum, lambda f: f.maximum, *[lambda f: int(rng.integers(f.minimum, f.maximum))] * 9)
    instructions = [
        Instruction(encoding.name, {name: choose(field) for name, field in encoding.fields.items()})
        for choose in choices
        for encoding in ENCODINGS.values()
    ]
    assert decode(encode(instructions)) == instructions
    assert decode(encode([])) == []


def test_known_encoding_and_text():
    load = make("LOAD", bank_id=33, channel=32, jump_read=32)
    assert encode([load, make("END")]).hex(" ", 4) == "00401801 007c0000 007c0000 00000000 00000000 00002072"
    assert disassemble([make("ELEWINIT", waits=[Engine.LOAD], id=1), make("END")]) == [
        "ELEWINIT 1001 1000 bank_id_in 0 share_pp 0 jump_bank 1 id 1 jump_read_endl 1 bank_addr_in 0 "
        "shift_read 0 jump_read 0",
        "END 0010 0010",
    ]


@pytest.mark.parametrize("value", [0, 1025, -1, 2.0, None, 2**70])
def test_values_out_of_range_are_refused(value):
    with pytest.raises(MachineCodeError, match=r"LOAD #1: length is .* from 1 to 1024"):
        encode([make("LOAD"), make("LOAD", length=value)])


def test_unknown_names_are_refused():
    with pytest.raises(MachineCodeError, match="no field 'lenght'"):
        encode([make("LOAD", lenght=1)])
    with pytest.raises(MachineCodeError, match="unknown name 'POOL'"):
        encode([Instruction("POOL", {})])


@pytest.mark.parametrize(
    ("code", "message"),
    [("000020", "whole number"), ("00000000", "middle of"), ("000000f0", "opcode 15"), ("01002072", "no field")],
)
def test_damaged_code_is_refused(code, message):
    with pytest.raises(MachineCodeError, match=message):
        decode(bytes.fromhex(code))


def test_engines_overlap_until_a_token_orders_them():
    timing = estimate(
        [
            make("LOAD", posts=[Engine.CONV], length=10, channel=17, jump_read=20),
            make("LOAD", length=10, channel=16, jump_read=16),
            make("CONVINIT", kernel_h=3, kernel_w=2),
            make("CONV", waits=[Engine.LOAD], length=5, channel_group=4),
            make("END"),
        ],
        B4096,
    )
    assert (timing.starts, timing.ends) == ([0, 83, 0, 83, 0], [83, 138, 1, 235, 1])
    assert (timing.cycles, timing.ddr_bytes) == (235, 330)
    assert timing.busy == {Engine.LOAD: 138, Engine.SAVE: 1, Engine.CONV: 153, Engine.MISC: 0}


@pytest.mark.parametrize(("loads", "start"), [(33, 0), (34, 46), (40, 7 * 46)])
def test_a_full_queue_stalls_the_fetch(loads, start):
    assert estimate([make("LOAD")] * loads + [make("SAVE")], B4096).starts[-1] == start


def test_two_loads_share_the_bandwidth_of_ddr():
    loads = [make("LOAD", bank_id=bank, length=300, channel=16, jump_read=16) for bank in range(3)]
    timing = estimate(loads, B4096)
    assert (timing.starts, timing.ends) == ([0, 0, 345], [345, 445, 690])


def test_only_the_second_save_of_a_pair_overlaps():
    saves = [make("SAVE", bank_id=bank, hp_id=bank % 2, length=5, channel=16, jump_write=16) for bank in range(3)]
    assert estimate(saves, B4096).ends == [50, 50, 100]


@pytest.mark.parametrize(("source", "result", "cycles"), [(8, 0, 113), (4, 0, 185), (8, 12, 185)])
def test_engines_write_a_line_a_cycle_and_may_contend_for_a_bank(source, result, cycles):
    code = [
        make("CONVINIT", valid_pixel_parallel=8),
        make("CONV", length=10, bank_id_out=8),
        make("ELEWINIT", bank_id_in=source),
        make("ELEW", length=10, valid_pixel_parallel=4, bank_id_out=result),
    ]
    assert (estimate(code, B4096).cycles, estimate(code, B4096, contended=True).cycles) == (113, cycles)
