from dataclasses import replace

import numpy as np
import pytest

from tests.machine.oracle import Oracle
from tests.machine.programs import B512, B1600, B4096, RandomCode, copy_program, make, make_graph, make_program
from vaikit.errors import DataError, MachineCodeError, ModelError
from vaikit.sim import Simulator, check_program, simulate

X = np.arange(-32, 32, dtype=np.int8).reshape(1, 64)


def assert_equals_oracle(code, instructions, x=None):
    instructions, input_size, output_size = code.framed(instructions)
    x = code.rng.integers(-128, 128, input_size, np.int8) if x is None else np.resize(np.int8(x), input_size)
    program = make_program(instructions, code.target, input_size, output_size)
    expected = Oracle(code.target, {2: x, 3: np.zeros(output_size, int)}).run(instructions).ddr[3]
    np.testing.assert_array_equal(Simulator(program).run({"x": x})["y"][0], expected)


@pytest.mark.parametrize("target", [B512, B1600, B4096], ids=lambda target: target.size)
@pytest.mark.parametrize("seed", range(2))
def test_random_code_equals_the_oracle(target, seed):
    code = RandomCode(seed, target)
    assert_equals_oracle(code, [instruction for _ in range(60) for instruction in code.any()])


def test_long_sums_keep_their_last_bit():
    # The sum is odd and above 2**24, where float32 has only even numbers; the bias cancels all but the last 3.
    inputs, weights = np.full((2, 2048), -128)
    inputs[-16:], weights[-16:] = 0, 1
    inputs[-1] = 3
    banks = np.zeros((B512.bank_count, B512.bank_depth * B512.channel_parallel), np.int8)
    banks[0, :2048], banks[B512.conv_weight_bank, :2048], banks[B512.bias_bank, 0] = inputs, weights, -127
    instructions = [make("CONVINIT", shift_bias=19), make("CONV", channel_group=256, bank_id_out=4)]
    assert inputs @ weights - 127 * 2**18 == 3
    assert_equals_oracle(RandomCode(0, B512), instructions, banks)


def test_a_repeated_conv_sees_its_new_input():
    conv = [make("CONVINIT", shift_cut=8), make("CONV", bank_id_out=4, length=3)]
    again = [make("LOAD", reg_id=2, ddr_addr=77, channel=24), make("CONV", bank_id_out=5, length=3)]
    assert_equals_oracle(RandomCode(0, B512), conv + again)


def test_unwritten_memory_holds_seeded_garbage():
    from_banks = [make("SAVE", reg_id=3, channel=64), make("END")]
    from_workspace = [make("LOAD", reg_id=1, channel=64), *from_banks]
    for instructions in (from_banks, from_workspace, [make("END")]):
        simulator = Simulator(make_program(instructions))
        first = simulator.run({"x": X})["y"]
        assert len(np.unique(first)) > 30
        assert np.array_equal(first, simulator.run({"x": X})["y"])
        assert not np.array_equal(first, Simulator(simulator.program, seed=1).run({"x": X})["y"])


def test_nothing_runs_after_end():
    instructions = [*copy_program(), make("SAVE", bank_id=3, reg_id=3, channel=64)]
    assert np.array_equal(Simulator(make_program(instructions)).run({"x": X})["y"], X)


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        (make("LOAD", reg_id=2, ddr_addr=1, channel=64), "past the 64 bytes of region 2"),
        (make("SAVE", reg_id=1, length=2, jump_write=64), "past the 64 bytes of region 1"),
        (make("LOAD", reg_id=5), "not declared"),
        (make("SAVE", reg_id=0), "writes to constants"),
        (make("LOAD", bank_id=34), "bank_id must be at most 33"),
        (make("SAVE", reg_id=3, argmax=2), "vaikit models no other value"),
        (make("CONV"), "before any CONVINIT"),
    ],
)
def test_impossible_code_is_refused(instruction, message):
    with pytest.raises(MachineCodeError, match=message):
        Simulator(make_program([instruction, make("END")]))


def test_masked_bytes_may_lie_past_the_region():
    load = make("LOAD", reg_id=2, ddr_addr=58, channel=9, pad_end=10)
    program = make_program([load, make("SAVE", reg_id=3, channel=9), make("END")])
    assert Simulator(program).run({"x": X})["y"][0, :9].tolist() == [26, 27, 28, 29, 30, 31, 0, 0, 0]
    assert "past the 64 bytes" in check_program(program)[-1]


def test_code_without_end_is_refused():
    with pytest.raises(MachineCodeError, match="no END"):
        Simulator(make_program(copy_program()[:-1]))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"z": X}, "No data for the DPU input 'x'"), ({"x": X * 1.0}, "takes int8"), ({"x": X.reshape(8, 8)}, "shape")],
)
def test_wrong_inputs_are_refused(inputs, message):
    with pytest.raises(DataError, match=message):
        simulate(make_graph(make_program(copy_program())), inputs)


def test_one_subgraph_feeds_the_next():
    first = make_program(copy_program())
    second = replace(first, name="next", inputs=(replace(first.inputs[0], name="y"),))
    graph, later = make_graph(first), make_graph(replace(second, outputs=(replace(first.outputs[0], name="z"),)))
    for op in later.ops[1:3]:
        op.name = op.output.name = f"next_{op.name}"
    later.ops[2].arguments, later.ops[3].arguments = {"input": ["next_upload"]}, {"input": ["next_work"]}
    later.root.children[1].children[0].op_names = [op.name for op in later.ops[1:]]
    graph.ops += later.ops[1:]
    graph.root.children.insert(0, later.root.children[1])
    outputs = simulate(graph, {"x": X})
    assert list(outputs) == ["y", "z"]
    assert np.array_equal(outputs["z"], X)


def test_a_graph_without_dpu_code_is_refused():
    graph = make_graph(make_program(copy_program()))
    with pytest.raises(ModelError, match="no DPU subgraph"):
        simulate(replace(graph, root=None), {})
