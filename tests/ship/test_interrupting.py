"""Ctrl-C ends the command quietly, whenever it comes."""

import signal
import subprocess
import sys

import pytest

# The signal arrives just as a module is imported, whose own error may hide it.
INTERRUPTED_AT_IMPORT = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
module = sys.argv.pop(1)

def interrupt(event, arguments):
    if event == "import" and arguments[0] == module:
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("initialization failed") from None

sys.addaudithook(interrupt)
runpy.run_module("vaikit", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("module", "status", "said"), [("click", -signal.SIGINT, ""), ("numpy", 130, "Error: Interrupted.\n")]
)
def test_during_start_up(module, status, said):
    command = [sys.executable, "-c", INTERRUPTED_AT_IMPORT, module, "inspect", "net.onnx", "--arch", "ZCU104"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (status, said)
