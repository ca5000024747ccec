"""Applies the advice of an error as a user does: by pasting it into a shell."""

import re
import subprocess

import numpy as np
from click.testing import CliRunner

import vaikit
from vaikit.cli import main

_WORD = r"""(?:'[^']*'|"'"|[^\s'",]|,(?=\d))+"""


def refusal(path, *flags):
    result = CliRunner().invoke(main, ["inspect", str(path), "--arch", "ZCU104", *flags])
    assert result.exit_code == 1, result.output
    return result.output


def pasted(message, *flags, filled=None):
    """Returns the first use of each flag in the message, with its blanks filled in, as a shell splits it."""
    found = [re.search(rf"{flag}(?: {_WORD})?" if flag != "--trust" else flag, message) for flag in flags]
    assert all(found), message
    line = " ".join(re.sub(r"(?<!\.\.)\.$", "", match[0]) for match in found)
    for blank, text in (filled or {}).items():
        assert blank in line, line
        line = line.replace(blank, str(text))
    split = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, text=True, check=True)
    return split.stdout.split("\0")[:-1]


def compiled(path, flags, folder, *inputs):
    """Returns the float outputs of the deployment that the flags give."""
    command = ["compile", str(path), "--arch", "ZCU104", "-o", str(folder / "out"), "--allow-cpu-only", *flags]
    result = CliRunner().invoke(main, command)
    assert result.exit_code == 0, result.output
    return list(vaikit.load(folder / "out", "float").run(list(map(np.asarray, inputs))).values())
