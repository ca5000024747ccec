import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")


def test_the_tutorial_works_as_written(tmp_path):
    page = (Path(__file__).parents[2] / "docs/detection.md").read_text()
    (_, module), *blocks = re.findall(r"```(python|sh)\n(.*?)```", page, re.DOTALL)
    (tmp_path / "squares.py").write_text(module)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = ""
    for kind, code in blocks:
        command = [kind, "-c", f"set -e; {code}" if kind == "sh" else code]
        output += subprocess.run(
            command, cwd=tmp_path, env=environment, check=True, stdout=subprocess.PIPE
        ).stdout.decode()
    print(output)
    exact, found = map(float, re.search(r"mAP +float ([\d.]+), int8 ([\d.]+)", output).groups())
    assert exact > 70 and found > exact - 5
    assert output.splitlines()[-1].startswith("True") and (tmp_path / "drawn/1.drawn.png").exists()
