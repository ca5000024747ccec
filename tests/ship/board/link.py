"""Reaches vaikit from a board's Python, which cannot import it, through a child process on the host's Python."""

import functools
import os
import pickle
import subprocess
import threading
from pathlib import Path

_one_at_a_time = threading.Lock()


@functools.cache
def _server():
    command = [os.environ["STAND_IN_PYTHON"], "-E", str(Path(__file__).with_name("server.py"))]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def ask(*request):
    with _one_at_a_time:
        pickle.dump(request, _server().stdin, protocol=4)
        _server().stdin.flush()
        return pickle.load(_server().stdout)
