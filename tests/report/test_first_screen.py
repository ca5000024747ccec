"""The first screen says whether the DPU pays, what limits the speed, and what would help."""

import dataclasses

import pytest
from playwright.sync_api import expect

from tests.report.reports import REASON, report_of
from tests.report.test_using_the_page import with_nodes
from tests.shared_data import SHARED, needs_shared
from vaikit.arch import resolve_target
from vaikit.compiler.jobs import inspect_model
from vaikit.compiler.options import Options
from vaikit.records import Change, Estimate
from vaikit.report.verdict import verdict_of


@pytest.mark.parametrize(
    ("cpu_only_ms", "headline"),
    [
        (31, "The DPU pays: 3.1 times as fast as the CPU alone"),
        (11, "The DPU makes little difference"),
        (9, "The DPU does not pay: the CPU alone is faster"),
    ],
)
def test_the_verdict_follows_the_estimate(cpu_only_ms, headline):
    estimate = Estimate(1, 6, 1, 2, cpu_only_ms, unbounded_loops=("decoder",))
    verdict = verdict_of(dataclasses.replace(report_of(["DPU", "CPU"]), estimate=estimate))
    assert verdict.headline == headline
    assert verdict.times == f"About 10 ms a run, against {cpu_only_ms} ms on the CPU alone."
    assert verdict.limit == "The speed is limited by calling the DPU: 60% of the time."
    assert verdict.caveats == ("No bound is known for decoder, whose time is given for each iteration.",)


@pytest.mark.parametrize(("ms", "said"), [(20, "20 ms: 50"), (0.8, "800 µs: 1,250"), (80, "80 ms: 12.5")])
def test_a_task_adds_the_frame_rate_of_predict(ms, said):
    report = dataclasses.replace(report_of(["DPU"]), estimate=Estimate(10, 1, 9, 30, 900, predict_ms=ms))
    times = verdict_of(report).times
    assert times.endswith(f"takes about {said} frames a second.")
    assert ("skips" in times) == (ms < report.estimate.total_ms)


def test_causes_and_changes_are_ranked_by_time_even_where_nothing_is_needed(visit):
    causes = (("Small", 3, False), ("Fourier", 43, True), ("Attention", 20, False), ("Masks", 9, True))
    nodes = [{"ms": ms, "reasons": (dataclasses.replace(REASON, cause=c, is_benign=b),)} for c, ms, b in causes]
    estimate = Estimate(20, 3, 2, 75, 400, changes=(Change("Approximate", "", ("--approximate",), 10),))
    page = visit(dataclasses.replace(with_nodes(report_of(["CPU"] * 4 + ["DPU"]), *nodes), estimate=estimate))
    expect(page.locator("#largest strong")).to_have_text(["Fourier", "Attention", "Masks"])
    expect(page.locator("#largest em").first).to_have_text("43 ms 43.0%")
    expect(page.locator("#changes em")).to_have_text(["up to 20 ms", "about 10 ms", "up to 3 ms"])
    widths = [fill.bounding_box()["width"] for fill in page.locator("#verdict .fill").all()]
    assert [100 * width / sum(widths) for width in widths] == pytest.approx([20, 3, 2, 75], abs=0.5)


@needs_shared
def test_basic_pitch_is_understood_without_scrolling(visit):
    page = visit(inspect_model(SHARED / "models/public/basic_pitch.onnx", resolve_target("ZCU104"), Options()))
    for part in ("#verdict", "#largest", "#changes"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
    expect(page.locator("#verdict h2")).to_contain_text("The DPU pays")
    expect(page.locator("#verdict")).to_contain_text("limited by CPU operators")
    expect(page.locator("#largest strong").first).to_have_text("Feeds a logarithm")
