"""How long Chromium takes to open the report of a large transformer, beside that of a small model.

python -m benchmarks.report_page
"""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

import vaikit
from tests.report.models import transformer

RUNS = 5
UNTIL_PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def seconds_to_open(browser: Browser, report: Path) -> float:
    with browser.new_page() as page:
        start = time.perf_counter()
        page.goto(report.as_uri())
        page.evaluate(UNTIL_PAINTED)
        return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        medians = []
        for blocks in (1, 48):
            output = Path(folder, f"transformer_{blocks}")
            vaikit.compile(transformer(output.with_suffix(".onnx"), blocks), "ZCU104", output=output)
            report = output / "report.html"
            medians.append(statistics.median(seconds_to_open(browser, report) for _ in range(RUNS)))
            size = f"{report.stat().st_size / 1e6:.1f} MB"
            print(f"{blocks:2} blocks: {size}, opens in {medians[-1]:.2f} s ({medians[-1] / medians[0]:.1f}x)")


if __name__ == "__main__":
    main()
