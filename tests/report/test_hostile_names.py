"""Whatever a layer or a tensor is called, it stays text."""

import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from tests.report import models
from vaikit.cli import main

MARKUP = "</script><img src=x onerror=console.log(1)><!--"
QUOTES = "\"' onmouseover='x' `a` {{7*7}} %s &amp; [/bold]"
FOREIGN = "\u7573\u307f\u8fbc\u307f \u0441\u043b\u043e\u0439 \u05e9\u05db\u05d1\u05d4 \U0001f600"
PATH = "../../escaped"
ESCAPES = "\x1b]0;title\x07\x1b[2J\r\n\u202e"
SPELLED_OUT = r"\x1b]0;title\x07\x1b[2J\r\n\u202e"
NAMES = {"stem": MARKUP, "gate": ESCAPES, "body": QUOTES, "head": FOREIGN, "decoder": PATH, "recur": "__proto__"}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """The folder in which a model with such names was compiled and inspected, and what the terminal was sent."""
    root = tmp_path_factory.mktemp("hostile")
    folder = root / "a" / "b"
    folder.mkdir(parents=True)
    model = models.renamed(
        models.decoder(folder / "net.onnx"), lambda name: NAMES.get(name, f"{PATH}{ESCAPES}{MARKUP}{name}")
    )
    printed = ""
    for words in (
        ["compile", model, "--arch", "ZCU104", "-o", folder / "out", "--dump", folder / "dump"],
        ["inspect", model, "--arch", "ZCU104", "--html", folder / "inspected.html"],
        ["verify", folder / "out"],
    ):
        result = CliRunner().invoke(main, list(map(str, words)), env={"NO_COLOR": "1"})
        assert result.exit_code == 0, result.output
        printed += result.output_bytes.decode()
    return root, printed


def test_the_terminal_gets_no_control_character(outcome):
    _, printed = outcome
    assert all(line.isprintable() for line in printed.split("\n"))
    assert SPELLED_OUT in printed


def test_no_name_becomes_a_path(outcome):
    root, _ = outcome
    paths = [str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()]
    assert all(path.startswith("a/b/") and path.isascii() and "escaped" not in path for path in paths)


@pytest.mark.parametrize("file", ["out/report.html", "inspected.html"])
def test_the_page_shows_them_as_text(outcome, visit, file):
    page = visit(outcome[0] / "a/b" / file, width=390)
    for name in (MARKUP, QUOTES, FOREIGN, PATH, SPELLED_OUT, "__proto__"):
        assert page.locator("td .name").filter(has_text=name).count()
        page.get_by_role("combobox").fill(name)
        page.keyboard.press("Enter")
        expect(page.locator("#details h3 bdi")).to_have_text(name)
    assert page.locator("img, [onerror], [onmouseover]").count() == 0
    assert page.locator("script").count() == 3
    assert all(line.isprintable() for line in page.locator("main").text_content().split("\n"))
    assert page.evaluate("document.documentElement.scrollWidth") == 390
