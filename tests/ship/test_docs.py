"""The manual keeps up with the product."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vaikit
from vaikit.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FLAGS = {flag for command in main.commands.values() for each in command.params for flag in each.opts if "--" in flag}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = [target for target in re.findall(r"\]\(([^)#]+)", prose) if "://" not in target]
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_command_and_flag_is_documented():
    page = (ROOT / "docs/cli.md").read_text()
    assert FLAGS - set(re.findall(r"--[a-z-]+", page)) == set()
    assert all(f"`vaikit {name}" in page for name in main.commands)


def test_the_public_names_are_the_documented_ones():
    table = "".join(re.findall(r"^\| `(?:vaikit|Deployment)\..*", (ROOT / "docs/cli.md").read_text(), re.MULTILINE))
    members = {name for name in vars(vaikit.Deployment) if not name.startswith("_")}
    assert set(re.findall(r"`vaikit\.(\w+)", table)) | {"Deployment"} == {*vaikit.__all__, "errors"}
    assert set(re.findall(r"`Deployment\.(\w+)", table)) == {*members, "folder"}


@pytest.mark.slow
def test_the_tutorial_works_as_written(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    output = "".join(
        subprocess.run(
            [kind, "-c", f"set -e; {code}" if kind == "sh" else code],
            cwd=tmp_path,
            env=environment,
            check=True,
            stdout=subprocess.PIPE,
            text=True,
        ).stdout
        for kind, code in blocks
    )
    assert "in 1 DPU subgraph" in output and "The DPU does not pay" in output
    assert float(output.split()[-1]) > 0.95
