"""The page in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.report import models
from tests.report.reports import report_of
from vaikit.arch import resolve_target
from vaikit.compiler.jobs import inspect_model
from vaikit.compiler.options import Options

# The titles of boxes that overlap a sibling, stick out of their parent, or lie on one of their level's wires.
MISPLACED = """() => [...document.querySelectorAll(".inside")].flatMap((level) => {
    const boxes = [...level.querySelectorAll(":scope > .box")];
    const area = (box) => new DOMRect(box.offsetLeft, box.offsetTop, box.offsetWidth, box.offsetHeight);
    const overlap = (a, b) => [[a, b], [b, a]].every(([p, q]) => p.left + 2 < q.right && p.top + 2 < q.bottom);
    const points = [...level.querySelectorAll(":scope > svg .wire")].flatMap((wire) =>
        Array.from({length: 20}, (_, step) => wire.getPointAtLength(wire.getTotalLength() * step / 19)));
    const parent = level.closest(".box");
    return boxes.filter((box) => {
        const own = area(box);
        return boxes.some((other) => other !== box && overlap(own, area(other)))
            || points.some((point) => overlap(own, new DOMRect(point.x, point.y)))
            || (parent && (own.right > parent.offsetWidth || own.bottom > parent.offsetHeight));
    }).map((box) => box.ariaLabel);
})"""


def box(page, title):
    return page.get_by_role("treeitem", name=re.compile(f"(^|, ){title}(,|$)")).first


def selected(page):
    return page.locator(".box[aria-selected=true] > .face .title")


def camera(page):
    return page.evaluate("(({a, e, f}) => [a, e, f])(new DOMMatrix(world.style.transform))")


def find(page, text):
    page.get_by_role("combobox").fill(text)
    page.keyboard.press("Enter")


def test_subgraphs_and_loops_expand_and_a_click_tells_all_about_a_node(visit, compiled):
    page = visit(compiled)
    expect(page.locator(".box.subgraph")).to_have_count(len(compiled.subgraphs))
    expect(page.locator(".box.node")).to_have_count(0)
    expect(page.locator(".wire-label", has_text="9.22 kB").first).to_be_visible()

    page.get_by_role("treeitem", name="Control flow").locator(".toggle").click()
    page.get_by_role("treeitem", name="decoder, Loop").dblclick()
    box(page, "recur").click()
    expect(page.locator("#details")).to_contain_text("Inside a loop")

    page.get_by_role("button", name="Collapse").click()
    expect(page.locator(".box.node")).to_have_count(0)
    box(page, "dpu_1").locator(".toggle").click()
    box(page, "body").click()
    for fact in (
        "body_relu",
        "1\N{MULTIPLICATION SIGN}24",
        "int8",
        "position",
        "Busy cycles",
        "SQNR",
        "becomes a Conv",
    ):
        expect(page.locator("#details")).to_contain_text(fact)


def test_search_finds_fused_layers_and_nodes_in_loops(visit, compiled):
    page = visit(compiled)
    find(page, "BODY_RELU")
    expect(selected(page)).to_have_text("body")
    expect(selected(page)).to_be_in_viewport()

    page.get_by_role("combobox").fill("squa")
    expect(page.locator(".box.matched").last).to_contain_text("Control flow")
    page.get_by_role("option").click()
    expect(selected(page)).to_have_text("squash")

    find(page, "no such layer")
    expect(page.get_by_role("status")).to_have_text("0 matches")
    expect(page.locator(".box.matched")).to_have_count(0)


def test_the_map_pans_and_zooms(visit, compiled):
    page = visit(compiled)
    box(page, "dpu_0").hover()
    area, (scale, x, y) = box(page, "dpu_0").bounding_box(), camera(page)
    page.mouse.down()
    page.mouse.move(area["x"] + area["width"] / 2 + 50, area["y"] + area["height"] / 2 + 30)
    page.mouse.up()
    assert camera(page) == pytest.approx([scale, x + 50, y + 30], abs=1)
    expect(selected(page)).to_have_count(0)

    page.locator("#viewport").dispatch_event("wheel", {"deltaY": -100})
    assert camera(page)[0] == pytest.approx(scale)
    page.locator("#viewport").dispatch_event("wheel", {"deltaY": -100, "ctrlKey": True})
    assert camera(page)[0] > scale
    page.get_by_role("button", name="Fit").click()
    assert camera(page) == pytest.approx([scale, x, y])


def test_the_keyboard_alone_works_the_map(visit, compiled):
    page = visit(compiled)
    for key in ("/", *"gate", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#details")).to_contain_text("--exact-activations")

    for key in ("Tab",) * 6 + ("Home",):
        page.keyboard.press(key)
    expect(selected(page)).to_have_text("image")
    for key in ("End", "ArrowUp", "ArrowRight", "ArrowDown", "ArrowDown"):
        page.keyboard.press(key)
    expect(selected(page)).to_have_text("head")
    for key in ("ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    expect(box(page, "dpu_2")).to_be_focused()
    expect(box(page, "dpu_2")).to_have_attribute("aria-expanded", "false")

    scale, x, _ = camera(page)
    page.keyboard.press("Shift+ArrowLeft")
    assert camera(page)[1] > x
    page.keyboard.press("+")
    assert camera(page)[0] > scale


def test_tables_sort_and_lead_to_the_map(visit, compiled):
    page = visit(compiled)
    table = page.get_by_role("group", name="Cycles of each layer")
    for _ in range(2):
        table.get_by_role("button", name="Cycles").click()
    cycles = [int(text.replace(",", "")) for text in table.locator("td:nth-child(3)").all_inner_texts()]
    assert cycles == sorted(step.busy_cycles for program in compiled.programs for step in program.steps)

    table.get_by_role("link", name="head").first.click()
    expect(selected(page)).to_have_text("head")
    expect(selected(page)).to_be_in_viewport()


def test_tables_read_without_script(visit):
    page = visit(report_of(["DPU", "CPU"] * 8), java_script_enabled=False)
    expect(page.locator("#viewport")).to_be_hidden()
    expect(page.locator("#cpu")).to_contain_text("Make it the last layer.")
    rows = page.get_by_role("group", name="Subgraphs", exact=True).locator("tbody tr:visible")
    expect(rows).to_have_count(10)
    page.get_by_text("Show all 16 rows").first.click()
    expect(rows).to_have_count(16)
    page.get_by_text("16 nodes as a table").click()
    expect(page.get_by_role("cell", name="layer3", exact=True)).to_be_visible()


def test_a_phone_in_the_dark(visit, compiled):
    page = visit(compiled, width=360, color_scheme="dark", has_touch=True)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    box(page, "dpu_0").tap()
    expect(selected(page)).to_have_text("dpu_0")

    expect(page.locator(".box.dpu").first).to_have_css("border-top-style", "solid")
    expect(page.locator(".box.cpu").first).to_have_css("border-top-style", "dashed")

    def brightness():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[1])

    assert brightness() < 50
    page.get_by_role("button", name="light and dark").tap()
    assert brightness() > 200


def test_a_chain_too_long_for_dagre_is_folded_and_searchable(visit):
    page = visit(report_of(["DPU"] * 3000))
    find(page, "layer2345")
    expect(selected(page)).to_have_text("layer2345")
    expect(selected(page)).to_be_in_viewport()
    assert page.locator(".box").count() < 150


def test_wrapped_columns_keep_boxes_and_wires_apart(visit):
    devices = ["DPU"] * 50 + ["CPU", "CPU", "DPU"] * 5
    page = visit(report_of(devices, lambda index: [index - 1, index - 4] if index % 4 == 0 else [index - 1]))
    assert page.evaluate(MISPLACED) == []
    page.get_by_role("button", name="Expand").click()
    assert len({each.bounding_box()["x"] // 100 for each in page.locator(".box.node").all()[:50:7]}) > 2
    assert page.evaluate(MISPLACED) == []


@pytest.mark.slow
def test_a_transformer_of_over_1000_nodes(visit, tmp_path):
    report = inspect_model(models.transformer(tmp_path / "net.onnx", 48), resolve_target("ZCU104"), Options())
    nodes = sum(len(subgraph.nodes) for subgraph in report.subgraphs)
    assert nodes > 1000
    page = visit(report)
    find(page, "block40/softmax")
    expect(selected(page)).to_be_in_viewport()
    for _ in range(2):
        page.get_by_role("button", name="Expand").click()
    expect(page.locator(".box.node")).to_have_count(nodes)
    assert page.evaluate(MISPLACED) == []
