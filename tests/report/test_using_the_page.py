"""Faults that showed only when the page was used, each held in headless Chromium."""

import dataclasses
import re

import pytest
from playwright.sync_api import expect

from tests.report.reports import REASON, report_of, tensor
from tests.report.test_browser import box, camera, find, selected
from vaikit.records import PlacedNode
from vaikit.report.names import short_names

CONTROL = dataclasses.replace(REASON, cause="Control flow")
FOURIER = dataclasses.replace(REASON, cause="Fourier transform")


def with_nodes(report, *changes):
    """Gives the first nodes of a report other fields."""
    pending = iter(changes)
    subgraphs = [
        dataclasses.replace(part, nodes=tuple(dataclasses.replace(node, **next(pending, {})) for node in part.nodes))
        for part in report.subgraphs
    ]
    return dataclasses.replace(report, subgraphs=tuple(subgraphs))


def with_a_loop():
    """A loop of 60 nodes, of which an Identity has the very name of the loop's layer, as from TensorFlow."""
    body = [PlacedNode(f"inner{i}", "Add", (f"inner{i}",), 0, (tensor(99 + i),), (tensor(100 + i),)) for i in range(60)]
    body[0] = dataclasses.replace(body[0], name="while", op="Identity", layers=("while",))
    loop = {"name": "while_1", "op": "Loop", "layers": ("while",), "body": tuple(body), "reasons": (CONTROL,)}
    return with_nodes(report_of(["CPU", "CPU", "DPU"]), {"reasons": (FOURIER,)}, loop)


def test_every_layer_shows_its_own_busy_time(visit, compiled):
    rows = visit(compiled).get_by_role("group", name="Cycles of each layer").locator("tbody tr")
    steps = [step for program in compiled.programs for step in program.steps]
    expect(rows).to_have_count(len(steps))
    rates = [int(rate) for rate in rows.locator("td:last-child").evaluate_all("c => c.map(e => e.dataset.value)")]
    assert 500 < max(rates) <= 2048, "A B4096 does at most 2,048 MACs a cycle."
    assert all(step.busy_cycles >= max(step.cycles, step.compute_cycles) for step in steps)


def test_a_link_under_a_cause_leads_to_a_node_with_that_cause(visit):
    one_layer = ({"layers": ("stft",)}, {"layers": ("stft",), "reasons": (FOURIER,), "macs": 5})
    page = visit(with_nodes(report_of(["CPU", "CPU", "DPU"]), *one_layer))
    for cause in ("Softmax", "Fourier transform"):
        page.locator(".cause", has=page.get_by_role("heading", name=cause)).get_by_role("link").click()
        expect(page.locator("#details li strong")).to_have_text(cause)


def test_the_rows_of_a_loops_nodes_are_links(visit):
    page = visit(with_a_loop())
    page.get_by_text("63 nodes as a table").click()
    page.get_by_role("group", name="Nodes").get_by_role("link", name="inner3", exact=True).click()
    expect(selected(page)).to_have_text("inner3")


def test_search_finds_causes_and_puts_a_loop_first(visit):
    page = visit(with_a_loop())
    for query, operator in (("fourier", "Softmax"), ("control flow", "Loop"), ("while", "Loop")):
        find(page, query)
        expect(page.locator("#details dd").nth(1)).to_have_text(operator)


def test_search_lists_every_match(visit):
    page = visit(report_of(["DPU"] * 113))
    page.get_by_role("combobox").fill("layer")
    expect(page.get_by_role("status")).to_have_text("113 matches")
    page.get_by_role("option").nth(112).click()
    expect(selected(page)).to_have_text("layer113")


def drag(page):
    page.locator("#viewport").hover(position={"x": 5, "y": 5})
    page.mouse.down()
    page.locator("#viewport").hover(position={"x": 45, "y": 25})
    page.mouse.up()


def test_the_keys_work_after_a_drag_and_after_a_button(visit):
    page = visit(report_of(["DPU", "CPU"] * 3))
    box(page, "dpu_0").click()
    buttons = [page.get_by_role("button", name=name).click for name in ("Fit", "Zoom in", "light and dark")]
    for act, following in zip((lambda: drag(page), *buttons), ("cpu_0", "dpu_1", "cpu_1", "dpu_2"), strict=True):
        act()
        page.keyboard.press("ArrowDown")
        expect(selected(page)).to_have_text(following)


def test_resizing_keeps_the_view(visit):
    page = visit(report_of(["DPU"] * 70))
    find(page, "layer61")
    scale = camera(page)[0]
    for width in (1000, 700, 1366):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("new Promise(requestAnimationFrame)")
        page.locator("#viewport").scroll_into_view_if_needed()
        expect(selected(page)).to_be_in_viewport()
        assert camera(page)[0] == pytest.approx(scale)


def test_an_opened_loop_can_be_read(visit):
    page = visit(with_a_loop())
    box(page, "cpu_0").locator(".toggle").click()
    page.get_by_role("treeitem", name="while, Loop").locator(".toggle").click()
    size = float(box(page, "inner3").locator(".title").evaluate("e => parseFloat(getComputedStyle(e).fontSize)"))
    assert size * camera(page)[0] >= 10


def test_long_names_keep_what_tells_them_apart_and_leave_the_panel_free(visit):
    names = [f"model/the_encoder/block_{index}/attention/query_projection/dense/MatMul" for index in (7, 8)]
    fused = ";".join(f"model/block/{part}/ReadVariableOp_{index}e" for index in range(20) for part in "aa")
    page = visit(with_nodes(report_of(["CPU"] * 3), *({"layers": (name,), "name": name} for name in (*names, fused))))
    page.get_by_role("button", name="Expand").click()
    expect(page.locator(".box.node .title")).to_have_text([re.compile(each) for each in ("_7/", "_8/", "_19e$")])
    page.locator(".box.node").last.click()
    assert page.locator("#details").evaluate("panel => panel.scrollHeight <= panel.clientHeight")
    # A name that wrapped would leave its last letters on a line of their own.
    assert page.locator("#cpu .chips .name").evaluate_all("chips => chips.every(chip => chip.offsetHeight < 25)")


@pytest.mark.parametrize(
    "pattern",
    [
        "/model/encoder/layers.{}/self_attn/q_proj/MatMul",
        "a_very_long_prefix_of_the_block_{}_and_a_very_long_common_suffix_here",
        "model_1/cq_t2010v2_1/conv1d_{0}/Squeeze;model_1/cq_t2010v2_1/conv1d_{0}/Squeeze",
    ],
)
def test_short_names_stay_distinct(pattern):
    short = short_names(map(pattern.format, range(30)), 38).values()
    assert len(set(short)) == 30
    assert max(map(len, short)) <= 38
