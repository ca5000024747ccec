"""What the page says, read without a browser."""

import dataclasses
import html
import math
import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.report.reports import report_of
from vaikit.arch import resolve_target
from vaikit.compiler.jobs import inspect_model
from vaikit.compiler.options import Options
from vaikit.records import (
    Accuracy,
    Check,
    Estimate,
    LayerError,
    Metric,
    ProgramCost,
    Report,
    Rewrite,
    Span,
    SubgraphTime,
    TensorInfo,
    main_layer,
)
from vaikit.report import figures, render_html
from vaikit.report.page import advice, charts
from vaikit.report.page.facts import Facts
from vaikit.report.page.outline import MOST_NODES, MOST_PORTS, outline


def sections(report):
    """The text of each section of the page, by its id."""
    found = re.findall(r'<section id="(\w+)"[^>]*>(.*?)</section>', render_html(report), re.DOTALL)
    return {name: " ".join(html.unescape(re.sub("<[^>]+>", " ", body)).split()) for name, body in found}


def inspected(path, **options):
    return inspect_model(path, resolve_target("ZCU104"), Options(placement="dpu", **options))


def test_a_compiled_report_answers_every_question(compiled):
    text = sections(compiled)
    top = text["top"]
    assert "fingerprint 0x101000056010407" in top
    assert f"MACs on the DPU {compiled.placement.dpu_mac_share:.1%}" in top
    assert f"Crossings {compiled.crossings} " in top
    assert f"Estimated DPU time {figures.duration(compiled.dpu_milliseconds)}" in top
    assert f"Output SQNR {compiled.accuracy.output_sqnr_db['scores']:.1f} dB" in top
    assert re.search("Warning [^.]*synthetic", top, re.IGNORECASE)
    assert "Simulator equals reference Passed" in top
    assert "Running on a board Not verified" in top

    assert text["cpu"].index("Control flow") < text["cpu"].index("Exact activation")
    for reason in (reason for subgraph in compiled.subgraphs for node in subgraph.nodes for reason in node.reasons):
        assert all(" ".join(part.split()[:3]) in text["cpu"] for part in (reason.rule, reason.found))
    for step in (step for program in compiled.programs for step in program.steps):
        assert re.search(rf"{step.op} {step.busy_cycles:,} \S+ {step.bound if step.busy_cycles else ''}", text["time"])
    assert "Time on this host" in text["time"]
    assert figures.byte_size(compiled.board_memory_bytes) in text["time"]
    assert all(f"{layer.own_sqnr_db:.1f} dB" in text["accuracy"] for layer in compiled.accuracy.layers)
    assert re.search(r"becomes a 1x1 Conv\. head", text["rewrites"])
    assert "Approximation" not in text["rewrites"]


def test_inspect_claims_a_rough_time_and_no_accuracy(decoder_file):
    text = sections(inspected(decoder_file, approximate=True))
    assert "Only the placement is known" in text["top"]
    assert "dB" not in text["top"] + text["accuracy"]
    assert "rough until there is machine code" in text["top"]
    assert "--time-cpu" in text["time"]
    assert re.search("circuit of ramps.*?gate", text["rewrites"])


def test_the_flags_for_a_small_subgraph_move_it(decoder_file, compiled):
    flags = advice.cpu_flags(Facts(compiled))["dpu_2"]
    assert flags in sections(compiled)["cpu"]
    moved = inspected(decoder_file, exact_activations=True, cpu=tuple(shlex.split(flags)[1::2]))
    assert moved.placement.dpu_subgraphs == compiled.placement.dpu_subgraphs - 1
    assert "dpu_2" not in advice.cpu_flags(Facts(moved))


@pytest.mark.parametrize(("calls_ms", "is_too_small"), [(0.26, False), (26, True)])
def test_many_calls_of_little_work_are_too_small(calls_ms, is_too_small):
    estimate = Estimate(0.1, calls_ms, 0.1, 0, 1, subgraphs={"dpu_0": SubgraphTime(0.1, calls_ms, 0.1, 1)})
    assert bool(Facts(dataclasses.replace(report_of(["DPU"]), estimate=estimate)).too_small) == is_too_small


def test_an_approximation_is_marked_on_top_and_among_the_rewrites():
    rewrites = (Rewrite("slope", "The slope becomes 26/256.", ("layer1",), exact=False),)
    text = sections(dataclasses.replace(report_of(["DPU"]), rewrites=rewrites))
    assert "Some rewrites change the float result" in text["top"]
    assert re.search("Approximation.*?layer1", text["rewrites"])


def test_a_figure_against_labels_stands_beside_that_of_float():
    metrics = (Metric("mAP", 0.42, 0.4, 8), Metric("detections_kept", None, 0.95, 8))
    text = sections(dataclasses.replace(report_of(["DPU"]), accuracy=Accuracy(8, False, {}, metrics=metrics)))
    assert "mAP 40.0% Int8, where float has 42.0%, on 8 samples" in text["top"]
    assert "mAP, where float has 42.0% 40.0% Detections kept 95.0%" in text["accuracy"]


def test_the_tasks_terms_lead_and_a_sorted_output_has_no_sqnr():
    measures = {"output_agreement": {"t1": 0.9}, "metrics": (Metric("detections_kept", None, 0.95, 8),)}
    text = sections(dataclasses.replace(report_of(["DPU"]), accuracy=Accuracy(8, False, {"t1": -3.0}, **measures)))
    assert "Detections kept 95.0% Int8 against float, on 8 samples" in text["top"]
    assert "Agreement of t1 90.0%" in text["accuracy"]
    assert "-3.0 dB" not in text["top"] + text["accuracy"]


def test_low_accuracy_and_failed_checks_stand_on_top():
    worst = LayerError("node1", ("layer1",), 3, 4.0, 5.0, 0.25, "Normalize it.", 1.0)
    report = dataclasses.replace(
        report_of(["DPU"]),
        accuracy=Accuracy(8, False, {"t1": 4.0}, (worst,)),
        checks=(Check("No races", False, "Two writes overlap."),),
    )
    text = sections(report)
    assert re.search("What to do next Win back accuracy at layer1 .*?Normalize it", text["top"])
    assert "No races Failed Two writes overlap." in text["top"]
    assert "25.00%" in text["accuracy"]


@pytest.mark.parametrize("sqnr", [math.inf, -math.inf, math.nan, -12.0])
def test_odd_measurements_leave_the_chart_in_bounds(sqnr):
    layers = (LayerError("node1", (), 0, sqnr, sqnr, 0.0),)
    report = dataclasses.replace(report_of(["DPU"]), accuracy=Accuracy(1, True, {"t1": sqnr}, layers))
    (point,) = charts.error_chart(Facts(report)).points
    assert 0 <= point.own_y <= charts.HEIGHT
    assert "SQNR along the model" in sections(report)["accuracy"]


def test_a_model_with_nothing_for_the_dpu_or_nothing_at_all(visit):
    report = report_of(["CPU"])
    assert "--allow-cpu-only" in sections(report)["top"]
    unknown = TensorInfo("", None, "unknown")
    page = visit(Report("empty", report.target, (unknown,), (unknown,), ()))
    assert page.locator(".box").count() == 2


def test_the_timeline_joins_programs_and_shows_how_busy_each_engine_is():
    def program(name, **timeline):
        return ProgramCost(name, 1, 3000, 0, 1, {"code": 8}, {}, timeline)

    programs = program("dpu_0", load=(Span(0, 3000, 3000, None),)), program("dpu_1", conv=(Span(0, 1500, 750, None),))
    report = dataclasses.replace(report_of(["DPU", "CPU", "DPU"]), programs=programs)
    timeline = charts.timeline(Facts(report))
    load, conv, misc, _ = timeline.lanes
    assert (load.busy_share, load.path) == (0.5, "M0 100V0h250V100h250V100z")
    assert (conv.busy_share, conv.path) == (0.125, "M0 100V100h250V50h125V100h125V100z")
    assert misc.busy_share == 0
    assert timeline.subgraphs == [charts.Stretch(0, 250, "dpu_0"), charts.Stretch(250, 250, "dpu_1")]
    assert timeline.ticks[2] == charts.Tick(pytest.approx(0.5), pytest.approx(0.01))
    assert "The four engines" in sections(report)["time"]


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 700), st.sampled_from([0, 0.02, 0.5]), st.randoms(use_true_random=True))
def test_folding_loses_no_node_and_no_wire(count, cpu_share, random):
    devices = ["CPU" if random.random() < cpu_share else "DPU" for _ in range(count)]
    report = report_of(devices, lambda index: [index - 1, random.randrange(index)])
    boxes = list(outline(Facts(report)).walk())
    assert [box.node.name for box in boxes if box.node] == [f"node{index + 1}" for index in range(count)]
    for box in boxes:
        assert len(box.children) <= MOST_NODES + 2 * MOST_PORTS
        arriving = {(target, tensor.name) for (_, target), tensors in box.links().items() for tensor in tensors}
        assert arriving == {(child, tensor.name) for child in box.children for tensor in child.reads}


def test_folds_end_between_residual_blocks():
    report = report_of(["DPU"] * 301, lambda index: [index - 1, index - 7] if index % 7 == 0 else [index - 1])
    folds = [box for box in outline(Facts(report)).walk() if box.kind == "fold"]
    assert len(folds) > 1
    assert all(len(fold.reads) == 1 for fold in folds)


def test_a_short_but_densely_connected_block_is_folded_too():
    boxes = list(outline(Facts(report_of(["DPU"] * 60, range))).walk())
    unfolded = 60 * 61 // 2
    assert max(len(box.links()) for box in boxes) < unfolded / 4


def test_a_fused_node_is_known_by_its_own_layer():
    assert main_layer("conv/Conv_1", ("pad", "conv", "relu")) == "conv"
    assert main_layer("convolution", ("pad", "conv")) == "pad"
    assert main_layer("Conv_7", ()) == "Conv_7"


def test_figures_round_into_the_next_unit():
    assert [*map(figures.byte_size, (0, 999, 1000, 999_600, 25_549_000))] == ["0 B", "999 B", "1 kB", "1 MB", "25.5 MB"]
    assert [*map(figures.duration, (0.0053, 0.9999, 8.981, 1234.5))] == ["5.3 µs", "1 ms", "8.98 ms", "1,234 ms"]


def test_the_page_carries_the_licence_of_its_library():
    page = render_html(report_of(["DPU"]))
    assert "Copyright (c) 2012-2014 Chris Pettitt" in page
    assert "sourceMappingURL" not in page
