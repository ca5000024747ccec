import re
from itertools import permutations

import pytest

from tests.machine.oracle import racing_pairs
from tests.machine.programs import B512, B1600, B4096, RandomCode, copy_program, make, make_program
from vaikit.isa import Engine
from vaikit.sim import check_program, races
from vaikit.sim.program import ResolvedProgram


def find_races(instructions, target):
    return races.find_races(ResolvedProgram(instructions, target))


def add_random_tokens(code, instructions, density):
    for source, sink in permutations(Engine, 2):
        poster = None
        for instruction in instructions:
            if instruction.engine == source and poster is None and code.rng.random() < density:
                poster = instruction
            elif instruction.engine == sink and poster is not None and code.rng.random() < density:
                poster.fields["dpdby"] |= 1 << sink
                instruction.fields["dpdon"] |= 1 << source
                poster = None


@pytest.mark.parametrize("seed", range(12))
def test_finds_exactly_the_pairs_that_brute_force_finds(seed, monkeypatch):
    monkeypatch.setattr(races, "MAX_REPORTED", 10_000)
    monkeypatch.setattr(races, "_BATCH", 97)
    code = RandomCode(seed, (B512, B1600)[seed % 2])
    instructions = [instruction for _ in range(50) for instruction in code.any()]
    add_random_tokens(code, instructions, density=seed % 4 / 8)
    found = [re.findall(r"#(\d+)", line) for line in find_races(instructions, code.target) if "own input" not in line]
    expected = racing_pairs(instructions, code.target)
    assert expected
    assert {tuple(sorted(map(int, pair))) for pair in found} == expected


def test_tokens_order_engines_through_a_chain():
    instructions = copy_program()
    assert find_races(instructions, B4096) == []
    instructions[3].fields["bank_id"] = 0
    assert find_races(instructions, B4096) == []
    instructions[0].fields["dpdby"], instructions[2].fields["dpdon"] = 0b0001, 0b1000
    assert "LOAD #0 writes line 0 of bank 0 and SAVE #3 reads it" in find_races(instructions, B4096)[0]


@pytest.mark.parametrize(("address", "is_race"), [(2, True), (3, False), (7, False), (8, True)])
def test_interleaved_ddr_bytes_are_told_apart(address, is_race):
    pieces = {"reg_id": 1, "length": 100, "channel": 3}
    instructions = [
        make("SAVE", jump_write=10, **pieces),
        make("LOAD", bank_id=1, ddr_addr=address, jump_read=10, **pieces),
    ]
    assert bool(find_races(instructions, B4096)) == is_race


def test_a_token_that_never_comes_is_a_deadlock():
    (problem,) = check_program(make_program([make("LOAD", waits=[Engine.CONV]), make("END")]))
    assert "LOAD #0 can deadlock" in problem


def test_a_left_over_token_is_reported():
    (problem,) = find_races([make("LOAD", posts=[Engine.CONV]), make("END")], B4096)
    assert "conv engine never takes" in problem


@pytest.mark.parametrize(
    ("instructions", "is_race"),
    [
        ([make("ELEWINIT", jump_read=1), make("ELEW", length=4)], False),
        ([make("ELEWINIT", jump_read=1), make("ELEW", length=4, bank_addr_out=1)], True),
        ([make("CONVINIT"), make("CONV", length=4, bank_addr_out=3)], True),
        ([make("CONVINIT"), make("CONV", length=4, bank_addr_out=4)], False),
    ],
)
def test_only_an_exactly_aligned_elew_may_work_in_place(instructions, is_race):
    assert bool(find_races(instructions, B4096)) == is_race


def test_a_flood_of_races_is_cut_short():
    instructions = [make("LOAD"), make("SAVE", reg_id=3)] * 5000
    assert len(find_races(instructions, B4096)) == races.MAX_REPORTED
