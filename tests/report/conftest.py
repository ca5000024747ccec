import shutil

import pytest

from tests.report import models
from vaikit.arch import resolve_target
from vaikit.compiler.jobs import compile_model
from vaikit.compiler.options import Options
from vaikit.records import Report
from vaikit.report import render_html


@pytest.fixture(scope="session")
def decoder_file(tmp_path_factory):
    return models.decoder(tmp_path_factory.mktemp("report") / "decoder.onnx")


@pytest.fixture(scope="session")
def compiled(decoder_file):
    """The report of a real compile."""
    output = decoder_file.with_suffix("")
    return compile_model(
        decoder_file, resolve_target("ZCU104"), output, Options(time_cpu=True, placement="dpu", exact_activations=True)
    )[1]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report or a page's file. The test fails on any message in the console, and on any request."""
    contexts, problems = [], []

    def open_page(source, width=1366, **options):
        if isinstance(source, Report):
            (tmp_path / "report.html").write_text(render_html(source), encoding="utf-8")
            source = tmp_path / "report.html"
        size = {"width": width, "height": 800}
        contexts.append(browser.new_context(viewport=size, offline=True, reduced_motion="reduce", **options))
        page = contexts[-1].new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.stack))
        page.on("request", lambda request: request.url == source.as_uri() or problems.append(request.url))
        page.goto(source.as_uri())
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems
