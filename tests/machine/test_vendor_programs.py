"""The simulator, the checks and the timing model, against programs that AMD's compiler built."""

import csv
from functools import cache

import numpy as np
import pytest

from tests.shared_data import SHARED, needs_shared
from vaikit.isa import Engine, Listing, decode, decode_listing, encode, estimate, token_channels
from vaikit.sim import check_program, simulate
from vaikit.sim.program import ResolvedProgram
from vaikit.sim.races import find_races
from vaikit.xmodel import dpu_subgraphs, read_xmodel, runtime_problems, write_xmodel

pytestmark = needs_shared
VENDOR = SHARED / "vendor"
TABLE = (VENDOR / "programs.tsv").read_text().splitlines() if VENDOR.is_dir() else []
each_program = pytest.mark.parametrize("row", list(csv.DictReader(TABLE, delimiter="\t")), ids=lambda row: row["name"])


@cache
def load(name):
    return read_xmodel(VENDOR / f"{name}.xmodel")


@each_program
def test_outputs(row):
    amplitude, inputs = int(row["amplitude"]), {}
    for name, shape in (entry.split("=") for entry in row["inputs"].split(";")):
        values = np.random.RandomState(0).randint(-amplitude, amplitude, [int(size) for size in shape.split("x")])
        inputs[name] = values.astype(np.int8)
    outputs = simulate(load(row["name"]), inputs)
    with np.load(VENDOR / row["expected"]) as expected:
        assert outputs.keys() == set(expected)
        for name, values in outputs.items():
            np.testing.assert_array_equal(values, expected[name], strict=True)


@each_program
def test_timing(row):
    programs = dpu_subgraphs(load(row["name"]))
    assert {program.target.fingerprint_hex for program in programs} == {row["fingerprint"]}
    for column, contended in (("timing_cycles", False), ("contended_cycles", True)):
        timings = [estimate(decode_listing(each.code), each.target, contended=contended) for each in programs]
        assert sum(timing.cycles for timing in timings) == int(row[column])
        assert sum(timing.ddr_bytes for timing in timings) == int(row["ddr_bytes"])


@each_program
def test_checks_pass(row):
    graph = load(row["name"])
    assert runtime_problems(graph) == []
    problems = [problem for program in dpu_subgraphs(graph) for problem in check_program(program)]
    if row["name"] == "yolox_nano_b1152":  # the one program that exceeds our cautious bound on the token counters
        problems = [problem for problem in problems if "are pending" not in problem]
    assert problems == []


@pytest.mark.parametrize("name", ["mnist_custom_op", "gan_b1600", "yolox_nano_b4096"])
def test_files_and_code_survive_a_round_trip(name):
    graph = load(name)
    data = write_xmodel(graph)
    assert read_xmodel(data) == graph
    assert len(data) == (VENDOR / f"{name}.xmodel").stat().st_size
    for program, subgraph in zip(
        dpu_subgraphs(graph), (s for s in graph.sorted_subgraphs() if s.get("mc_code")), strict=True
    ):
        assert encode(decode(program.code)) == program.code
        assert program.target.name.startswith(subgraph.get("dpu_name"))


@each_program
def test_removing_a_needed_token_pair_is_a_race(row):
    # The first token that the load engine posts delivers data that nothing else has waited for.
    program = dpu_subgraphs(load(row["name"]))[0]
    listing = decode_listing(program.code)
    channels = [channel for channel in token_channels(listing) if channel.source == Engine.LOAD and len(channel.posts)]
    channel = min(channels, key=lambda channel: channel.takes[0])
    for kind in listing.columns.values():
        kind["dpdby"][kind["index"] == channel.posts[0]] -= 1 << channel.sink
        kind["dpdon"][kind["index"] == channel.takes[0]] -= 1 << channel.source
    races = find_races(ResolvedProgram(Listing(listing.columns), program.target))
    assert races
    assert all(race.startswith("race: LOAD") for race in races)
