"""What makes the code fast, judged by the cost model."""

from dataclasses import replace

import numpy as np
import pytest

from tests.codegen.graphs import B4096, GraphBuilder
from tests.codegen.running import assert_exact
from vaikit.arch import CostModel
from vaikit.codegen import generate, generator, search
from vaikit.ir import ops
from vaikit.ir.dpu_graph import WORKSPACE_REGION, Tensor
from vaikit.isa import Engine, decode_listing, estimate


def timing(build):
    return estimate(decode_listing(assert_exact(build.graph(), B4096).code), B4096)


def inverted_residuals(count, side=40):
    build = GraphBuilder()
    image = build.input(side, side, 32)
    for _ in range(count):
        wide = build.conv(build.conv(image, 96, (1, 1)), None, (3, 3))
        image = build.apply(ops.Add(), image, build.conv(wide, 32, (1, 1)), position=3)
    return build


def test_images_between_layers_stay_in_the_banks():
    assert timing(inverted_residuals(2)).ddr_bytes < 1.5 * 2 * 40 * 40 * 32


def test_the_conv_and_misc_engines_work_at_once():
    cost = timing(inverted_residuals(3))
    assert cost.cycles < 0.7 * (cost.busy[Engine.CONV] + cost.busy[Engine.MISC])


def test_weights_are_fetched_while_the_layer_before_runs():
    build = GraphBuilder()
    build.conv(build.conv(build.input(16, 16, 128), 256, (3, 3)), 256, (3, 3))
    cost = timing(build)
    assert cost.cycles < 1.1 * cost.busy[Engine.CONV]


def test_a_sequence_fills_the_rows():
    build = GraphBuilder()
    build.conv(build.input(1, 512, 64), 64, (1, 3))
    assert timing(build).busy[Engine.CONV] < 1.2 * build.steps[0].macs / 2048


def test_a_sequence_is_not_loaded_pixel_by_pixel_after_a_packed_layer():
    build = GraphBuilder()
    filtered = build.conv(build.conv(build.input(4000, 1, 1), 1, (1, 1)), 8, (9, 1))
    build.apply(ops.MaxPool((4, 1), (4, 1)), filtered)
    assert timing(build).cycles < 4 * 4000


def test_a_flat_map_fills_the_rows():
    build = GraphBuilder()
    build.conv(build.conv(build.input(3, 96, 64), 64, (3, 5)), 64, (2, 3))
    # Upright, it would fill at most three rows of eight. Transposed, it loses only the start-ups of short rows.
    assert timing(build).busy[Engine.CONV] < 1.3 * sum(step.macs for step in build.steps) / 2048


def test_a_first_layer_fills_the_lanes():
    build = GraphBuilder()
    build.conv(build.input(64, 64, 3), 32, (5, 5))
    assert timing(build).busy[Engine.CONV] < 1.1 * 64 * 64 * 2  # It is bound by writing two lines for each pixel.


def test_a_thin_image_between_layers_fills_the_lanes():
    build = GraphBuilder()
    build.conv(build.conv(build.input(64, 64, 3), 3, (3, 3)), 16, (7, 7))
    assert timing(build).cycles < 0.6 * 64 * 64 * 7 * 7 / 8


def test_a_concat_copies_nothing():
    build = GraphBuilder()
    image = build.input(16, 16, 16)
    build.conv(build.apply(ops.Concat(), build.conv(image, 32, (1, 1)), build.conv(image, 16, (3, 3))), 16, (1, 1))
    cost = timing(build)
    assert cost.busy[Engine.MISC] == 0
    assert cost.ddr_bytes < 3 * 16 * 16 * 16


def test_a_sum_reaches_a_strided_reader_in_the_banks():
    build = GraphBuilder()
    total = build.apply(ops.Add(), build.input(40, 40, 32), build.input(40, 40, 32), position=3)
    build.conv(total, 16, (3, 3), ops.Conv((2, 2), (1, 1, 1, 1)))
    assert timing(build).ddr_bytes < 2.5 * 40 * 40 * 32


def test_pixels_that_a_stride_skips_are_not_computed():
    build = GraphBuilder()
    build.conv(build.conv(build.input(32, 32, 64), 64, (3, 3)), 16, (1, 1), ops.Conv((2, 2)))
    assert timing(build).busy[Engine.CONV] < 0.3 * build.steps[0].macs / 2048


def test_workspace_is_reused():
    build = GraphBuilder()
    image = build.input(40, 40, 16)
    for _ in range(12):
        image = build.apply(ops.SwapRowsAndColumns(), build.conv(image, 16, (3, 3)))
    assert_exact(build.graph(), B4096)
    assert generate(build.graph(), B4096).region_sizes[WORKSPACE_REGION] <= 4 * 40 * 40 * 16


def test_the_same_graph_gives_the_same_code():
    first, second = (generate(inverted_residuals(2).graph(), B4096) for _ in range(2))
    assert (first.code, first.constants) == (second.code, second.constants)


def test_graphs_of_the_same_shapes_share_one_search(monkeypatch):
    def graph(seed):
        build = GraphBuilder(seed)
        build.conv(build.conv(build.input(600, 1, 48), 200, (1, 1), group=16), None, (1, 1))
        return build.graph()

    known, alone = {}, generate(graph(1), B4096)
    first = generate(graph(0), B4096, known=known)
    monkeypatch.setattr(search, "STRATEGIES", [])
    second = generate(graph(1), B4096, known=known)
    assert (second.code, second.constants) == (alone.code, alone.constants)
    assert second.constants != first.constants


def test_write_bound_passes_are_shared_between_the_engines():
    build = GraphBuilder()
    image = build.conv(build.input(80, 80, 32), 32, (1, 1))
    gate = build.apply(ops.Add(), build.conv(image, None, (1, 1)), build.conv(image, None, (1, 1)), position=3)
    build.apply(ops.Mul(), image, gate)
    assert timing(build).cycles < 3.3 * 80 * 80 * 2  # The misc engine alone would write each line four times.


@pytest.mark.parametrize("position", [2, 4, 7])
@pytest.mark.parametrize("other", [3, 4, 8])
def test_an_idle_conv_engine_takes_products_with_constants_and_sums(other, position):
    build = GraphBuilder()
    image = build.input(32, 32, 32)
    factors = build.constant((32,), 6).data
    scaled = build.apply(ops.Mul(), image, Tensor("factors", image.shape, 6, np.broadcast_to(factors, image.shape)))
    total = build.apply(
        ops.Add("relu"), scaled, build.apply(ops.Mul(), image, image, position=other), position=position
    )
    build.apply(ops.Mul(), build.apply(ops.Mul(), total, image), image)
    # Where the ELEW's own rounding would show, the sum has to stay with it.
    passes = 4 if (other, position) == (8, 7) else 3
    assert timing(build).busy[Engine.MISC] // (32 * 32 * 2) == passes


def test_the_engines_keep_off_each_others_banks():
    build = GraphBuilder()
    image = build.input(64, 32, 32)
    for _ in range(3):
        image = build.conv(build.conv(image, 32, (3, 1)), None, (3, 1))
    code = decode_listing(assert_exact(build.graph(), B4096).code)
    assert estimate(code, B4096, contended=True).cycles < 1.05 * estimate(code, B4096).cycles


def test_a_global_pool_starts_before_its_convolution_ends():
    build = GraphBuilder()
    build.apply(ops.AveragePool((13, 13)), build.conv(build.input(13, 13, 256), 512, (1, 1)), position=6)
    cost = timing(build)
    assert cost.cycles < cost.busy[Engine.CONV] + 0.8 * cost.busy[Engine.MISC]


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        (ops.ConvTranspose((2, 2), (1, 1, 1, 1)), (4, 4)),
        (ops.ConvTranspose((2, 2)), (3, 3)),
        (ops.DepthwiseConvTranspose((4, 4), (2, 2, 2, 2)), (8, 8)),
        (ops.Upsample((2, 3)), None),
    ],
)
def test_thin_pixels_are_not_saved_one_by_one(op, kernel):
    build = GraphBuilder()
    image = build.input(32, 48, 3)
    result = build.conv(image, None if op.is_depthwise else 3, kernel, op) if kernel else build.apply(op, image)
    saves = decode_listing(assert_exact(build.graph(), B4096).code).columns["SAVE"]
    bursts = np.where(saves["jump_write"] > saves["channel"], saves["length"], 1)
    assert bursts.sum() <= 4 * result.shape[1]


def test_a_short_sequence_is_not_folded_where_that_loses(monkeypatch):
    build = GraphBuilder()
    image = build.input(1, 128, 9)
    for channels, width in ((64, 3), (128, 5)):
        image = build.apply(ops.MaxPool((1, 2), (1, 2)), build.conv(image, channels, (1, width)))
    build.apply(ops.AveragePool((1, 32)), image)
    chosen = timing(build).cycles
    monkeypatch.setattr(generator, "_SMALL_GRAPH_TASKS", 0)
    assert chosen < timing(build).cycles


def test_the_schedule_follows_the_targets_costs():
    graph = inverted_residuals(1).graph()
    slow = replace(B4096, costs=CostModel(replace(B4096.costs.dpu, write_cycles=4)))
    usual, tuned = (estimate(decode_listing(generate(graph, target).code), slow).cycles for target in (B4096, slow))
    assert tuned < usual
