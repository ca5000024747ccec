import pytest

from tests.machine.programs import B512, B4096, copy_program, make, make_program
from vaikit.arch import Target
from vaikit.isa import ENCODINGS, Engine
from vaikit.sim import check_program
from vaikit.sim.limits import find_broken_limits
from vaikit.sim.program import ResolvedProgram
from vaikit.sim.verifier import find_unproven_forms

BARE = Target.from_fingerprint(0x101000A02010407)  # no augmentation or leaky ReLU, and a quarter of the write ports
FIRST_SAVE, SECOND_SAVE = make("SAVE", dpdby=0), make("SAVE", hp_id=1, dpdon=0)


def configured(name, **fields):
    kinds = [kind for kind in (f"{name}INIT", name) if kind in ENCODINGS]
    return [
        make(kind, **{key: value for key, value in fields.items() if key in ENCODINGS[kind].fields}) for kind in kinds
    ]


def problems(instructions, target=B4096):
    code = ResolvedProgram([*instructions, make("END")], target)
    return find_broken_limits(code) + find_unproven_forms(code)


@pytest.mark.parametrize(
    ("name", "field", "good", "bad", "others", "target"),
    [
        ("CONV", "shift_cut", 16, 17, {}, B4096),
        ("CONV", "shift_bias", 17, 18, {}, B4096),
        ("CONV", "stride_w", 8, 9, {}, B4096),
        ("CONV", "stride_out", 4, 5, {}, B4096),
        ("CONV", "stride_out", 2, 3, {}, BARE),
        ("CONV", "stride_offset_in", 1, 2, {"stride_h": 2}, B4096),
        ("CONV", "act_type", 3, 2, {}, B4096),
        ("CONV", "act_type", 4, 3, {}, BARE),
        ("CONV", "valid_pixel_parallel", 4, 5, {}, B512),
        ("CONV", "bank_id_in", 15, 16, {}, B4096),
        ("CONV", "bank_id_out", 4, 5, {"valid_pixel_parallel": 4}, B4096),
        ("CONV", "bank_id_out", 6, 7, {"valid_pixel_parallel": 4, "stride_out": 2}, B4096),
        ("CONV", "channel_group", 227, 228, {"kernel_h": 3, "kernel_w": 3}, B4096),
        ("CONV", "channel_offset", 7, 8, {}, B512),
        ("ALU", "valid_pixel_parallel", 2, 3, {}, B512),
        ("ALU", "act_type", 4, 3, {}, B4096),
        ("ALU", "exec_mode", 6, 4, {}, B4096),
        ("ALU", "kernel_h", 32, 33, {}, B4096),
        ("ALU", "kernel_w", 1, 2, {"exec_mode": 7}, B4096),
        ("ALU", "kernel_d", 1, 2, {}, B4096),
        ("ALU", "stride_out", 2, 3, {}, BARE),
        ("ALU", "stride_offset_out", 0, 1, {"stride_out": 2}, B4096),
        ("ALU", "shift_prelu_n", 0, 1, {}, B4096),
        ("ELEW", "valid_pixel_parallel", 4, 5, {}, B4096),
        ("ELEW", "bank_id_in", 4, 5, {"valid_pixel_parallel": 4}, B4096),
        ("ELEW", "jump_bank", 2, 3, {"valid_pixel_parallel": 3}, B4096),
        ("ELEW", "elew_type", 0, 1, {}, B4096),
        ("ELEW", "share_pp", 0, 1, {}, B4096),
        ("LOAD", "channel", 32, 33, {"length": 2, "jump_write": 3}, B4096),
        ("LOAD", "jump_read", 9, 6, {"length": 2, "channel": 9}, BARE),
        ("LOAD", "pad_start", 8, 9, {"channel": 9}, B4096),
        ("LOAD", "pad_end", 15, 16, {"channel": 9}, B4096),
        ("LOAD", "broadcast", 0, 7, {}, B4096),
        ("LOAD", "dpdon", 1, 0, {}, B4096),
        ("SAVE", "bank_id", 15, 16, {}, B4096),
        ("SAVE", "jump_write", 8, 7, {"length": 2, "channel": 8}, B4096),
        ("SAVE", "const_value", 0, 1, {}, B4096),
        ("SAVE", "hp_id", 0, 1, {}, B4096),
    ],
)
def test_each_limit_lies_where_it_should(name, field, good, bad, others, target):
    assert problems(configured(name, **others, **{field: good}), target) == []
    assert problems(configured(name, **others, **{field: bad}), target)[0].startswith(name)


def test_three_operands_are_unproven():
    (problem,) = problems([*(make("ELEWINIT", id=number) for number in range(3)), make("ELEW", num=3)])
    assert "num must be at most 2" in problem


def test_saves_come_alone_or_in_pairs():
    assert problems([make("SAVE"), FIRST_SAVE, make("LOAD"), SECOND_SAVE, make("SAVE")]) == []
    for saves in ([FIRST_SAVE], [SECOND_SAVE, FIRST_SAVE], [FIRST_SAVE, make("SAVE"), SECOND_SAVE]):
        assert "in a pair" in problems(saves)[0]


def test_token_forms():
    def batch(count):
        return [make("LOAD", posts=[Engine.CONV])] * count + [make("CONV", waits=[Engine.LOAD])] * count

    assert problems([make("CONVINIT"), *batch(32), *batch(32)]) == []
    assert "33 tokens" in problems([make("CONVINIT"), *batch(33)])[0]
    assert "load to save" in problems([make("LOAD", posts=[Engine.SAVE]), make("SAVE", waits=[Engine.LOAD])])[0]
    assert "no other" in problems([make("CONVINIT", waits=[Engine.LOAD])])[0]


@pytest.mark.parametrize("instructions", [[], [make("LOAD")], [make("END"), make("END")]])
def test_a_program_ends_once(instructions):
    assert find_unproven_forms(ResolvedProgram(instructions, B4096)) == [
        "the program must have one END, as its last instruction"
    ]


def test_check_program_gathers_every_kind_of_problem():
    instructions = copy_program()
    assert check_program(make_program(instructions)) == []
    instructions[3].fields |= {"dpdon": 0b0010, "const_value": 1, "ddr_addr": 1}
    found = " ".join(check_program(make_program(instructions)))
    assert all(text in found for text in ("race", "never takes", "const_value", "past the 64 bytes"))


def test_settings_do_not_outlast_an_elew():
    copy, pool = configured("ELEW"), configured("ALU", exec_mode=3)
    assert problems([*pool, pool[1], *copy, *copy, *pool]) == []
    assert "a new ELEWINIT" in problems([*copy, copy[1]])[0]
    assert "count up from 0" in problems([make("ELEWINIT", id=1), *configured("ELEW", num=2)])[0]
    assert "a new ALUINIT" in problems([*pool, *copy, pool[1]])[0]
