"""What makes the code fast, judged by the cost model."""

from tests.codegen.graphs import B4096, GraphBuilder
from tests.codegen.running import assert_exact
from vaikit.codegen import generate
from vaikit.ir import ops
from vaikit.ir.dpu_graph import WORKSPACE_REGION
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
