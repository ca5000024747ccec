"""Damaged input gives a result or a VaikitError, and never another exception."""

import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tests.machine.programs import B512, RandomCode, copy_program, make, make_graph, make_program
from tests.machine.test_arch import CORE, query
from vaikit.arch import resolve_target
from vaikit.errors import VaikitError
from vaikit.isa import decode, disassemble, estimate
from vaikit.sim import Simulator, check_program
from vaikit.xmodel import dpu_subgraphs, read_xmodel, runtime_problems, write_xmodel

pytestmark = pytest.mark.parametrize("rounds", [300, pytest.param(5000, marks=pytest.mark.slow)])


def damage(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        place, chance = rng.randrange(len(data)), rng.random()
        if chance < 0.7:
            data[place] ^= 1 << rng.randrange(8)
        elif chance < 0.9:
            data[place] = rng.choice([0, 0x7F, 0xFF, rng.randrange(256)])
        else:
            data[place : place + rng.choice([0, 4, 8])] = rng.randbytes(rng.choice([1, 4]))
    return bytes(data)


def fuzz(samples, use, rounds):
    rng, outcomes = random.Random(0), Counter()
    for _ in range(rounds):
        try:
            use(damage(rng.choice(samples), rng))
            outcomes["accepted"] += 1
        except VaikitError:
            outcomes["refused"] += 1
    assert outcomes["accepted"] and outcomes["refused"]


def run(program):
    check_program(program)
    disassemble(instructions := decode(program.code))
    estimate(instructions, program.target)
    Simulator(program).run({port.name: np.zeros(port.shape, np.int8) for port in program.inputs})


def test_xmodel(rounds):
    def use(data):
        graph = read_xmodel(data)
        write_xmodel(graph)
        runtime_problems(graph)
        for program in dpu_subgraphs(graph):
            run(program)

    fuzz([write_xmodel(make_graph(make_program(copy_program())))], use, rounds)


def test_machine_code(rounds):
    code, program = RandomCode(0, B512), make_program([], B512, output_size=4096)
    samples = [make_program([*code.any(), *code.any(), make("END")]).code for _ in range(50)]
    fuzz(samples, lambda data: run(replace(program, code=data)), rounds)


def test_arch(rounds, tmp_path):
    def use(data):
        (tmp_path / "arch.json").write_bytes(data)
        resolve_target(tmp_path / "arch.json" if data.startswith(b"{") else data.decode("latin-1"))

    samples = ['{"fingerprint": "0x101000016010407"}', query(CORE, CORE), "KV260:pynq", "DPUCZDX8G_ISA1_B4096", "~/x"]
    fuzz([sample.encode() for sample in samples], use, rounds)
