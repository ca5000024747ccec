"""Shapes at the edges of the banks and of the instructions' fields, which random graphs seldom reach."""

from dataclasses import replace

import pytest

from tests.codegen.graphs import B4096, TARGETS, GraphBuilder
from tests.codegen.running import assert_exact
from vaikit.arch import UnprovenForm
from vaikit.codegen import generate, search
from vaikit.codegen.planning.cascades import Strategy
from vaikit.errors import MachineCodeError
from vaikit.ir import ops

B512 = TARGETS[0]

# The input's shape, then output channels (None for depthwise), kernel and operator.
CONVOLUTIONS = {
    "rows longer than an instruction": ((3, 3000, 4), 8, (3, 3), None),
    "largest kernel and stride": ((70, 40, 20), 20, (16, 16), ops.Conv((8, 8), (15, 15, 15, 15))),
    "weights that fill the bank": ((4, 4, 1024), 40, (4, 4), ops.Conv()),
    "weights that take over half of the bank": ((7, 7, 200), 50, (7, 7), ops.Conv()),
    "most input channels": ((9, 3, 2048), 9, (1, 1), None),
    "more output channels than a save takes": ((2, 3, 8), 5000, (1, 1), None),
    "augmented on both sides": ((21, 23, 3), 16, (5, 5), ops.Conv((2, 2), (2, 2, 2, 2), "relu")),
    "stride beyond the kernel": ((40, 40, 9), 9, (2, 2), ops.Conv((5, 3))),
    "wide dilation": ((40, 40, 9), 9, (3, 3), ops.Conv((1, 1), (12, 12, 12, 12), dilations=(12, 12))),
    "causal sequence": ((1, 999, 24), 24, (1, 5), ops.Conv(pads=(0, 4, 0, 0))),
    "tall depthwise": ((70, 9, 20), None, (64, 3), ops.DepthwiseConv(pads=(15, 1, 30, 1))),
    "depthwise with more weights than a bank": ((9, 9, 1200), None, (7, 7), None),
}
OTHERS = {
    "global pool of a large map": ((88, 88, 40), ops.AveragePool((88, 88))),
    "longest pool": ((3, 600, 8), ops.MaxPool((1, 256), (1, 200))),
    "pixels farther apart than a jump": ((3, 600, 120), ops.SwapRowsAndColumns()),
    "copy with more channels than an instruction": ((2, 2, 9000), ops.Identity("relu")),
}


def edge_graph(name):
    build = GraphBuilder()
    if name in CONVOLUTIONS:
        shape, *convolution = CONVOLUTIONS[name]
        build.conv(build.input(*shape), *convolution)
    else:
        shape, op = OTHERS[name]
        build.apply(op, build.input(*shape), position=6 if isinstance(op, ops.AveragePool) else 4)
    return build.graph()


@pytest.mark.parametrize("target", [B512, B4096], ids=["B512", "B4096"])
@pytest.mark.parametrize("name", [*CONVOLUTIONS, *OTHERS])
def test_edges(name, target):
    assert_exact(edge_graph(name), target)


@pytest.mark.parametrize("group", [16, 8, 1])
@pytest.mark.parametrize(
    "op", [ops.Conv((2, 2), (1, 1, 1, 1)), ops.ConvTranspose((3, 3))], ids=["forward", "transposed"]
)
def test_groups_of_output_channels_have_their_own_shifts(op, group):
    build = GraphBuilder()
    build.conv(build.conv(build.input(12, 12, 3), 40, (2, 2), op, group), 20, (1, 1), group=group)
    assert_exact(build.graph(), B4096)


@pytest.mark.parametrize("unlocked", [(), UnprovenForm], ids=["default", "unlocked"])
@pytest.mark.parametrize("room", [1, 0.15])
def test_a_concat_with_parts_from_ddr_and_from_the_banks(room, unlocked, monkeypatch):
    monkeypatch.setattr(search, "STRATEGIES", [Strategy(room=room)])
    build = GraphBuilder()
    image = build.input(24, 60, 16)
    deep = build.conv(build.conv(image, None, (3, 3)), None, (3, 3))
    parts = build.conv(image, 16, (1, 1)), deep, build.apply(ops.Add(), image, image), build.conv(image, 7, (3, 3))
    build.conv(build.apply(ops.Concat(), *parts), 16, (3, 3))
    assert_exact(build.graph(), replace(B4096, unlocked=frozenset(unlocked)))


def test_a_reader_waits_for_repeated_channels_to_pass_through_ddr(monkeypatch):
    monkeypatch.setattr(search, "STRATEGIES", [Strategy(room=0.1)])
    build = GraphBuilder()
    repeated = build.apply(ops.Tile((1, 1, 2)), build.input(20, 120, 16))
    build.conv(repeated, None, (9, 9))
    assert_exact(build.graph(), B4096)


def test_a_convolution_beyond_the_hardware_is_refused():
    build = GraphBuilder()
    build.conv(build.input(20, 20, 4), 4, (17, 17))
    with pytest.raises(MachineCodeError, match=r"kernel \(17, 17\).*Compile from the float model"):
        generate(build.graph(), B4096)


@pytest.mark.parametrize("base", [ops.DpuOp, ops.Movement])
def test_an_unknown_operator_is_refused(base, monkeypatch):
    monkeypatch.setattr(ops, "OPS_BY_NAME", dict(ops.OPS_BY_NAME))  # A new class registers itself.
    build = GraphBuilder()
    image = build.input(4, 4, 4)
    build.apply(type("Novel", (base,), {"shift_limits": lambda *_: []})(), image, image)
    with pytest.raises(MachineCodeError, match="Novel"):
        generate(build.graph(), B4096)


def test_a_shift_beyond_the_hardware_is_refused():
    build = GraphBuilder()
    image = build.input(4, 4, 4)
    build.apply(ops.Conv(), image, build.constant((4, 1, 1, 4), 20), build.constant((4,), 10), position=2)
    with pytest.raises(MachineCodeError, match="output must be 0 to 16, but is 22"):
        generate(build.graph(), B4096)
