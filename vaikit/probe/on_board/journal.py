"""The journal keeps what the probe has found, so that it can go on after a crash or a reboot."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from vaikit.runtime.files import staged_file


def write_json(path: Path, contents: Any) -> None:
    """Writes a file whole, and to the card itself, since the very next thing may hang the board."""
    with staged_file(path) as partial, open(partial, "w") as file:
        json.dump(contents, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class Journal:
    """`results` has each task's result. Those that were found with other programs than `programs` are dropped."""

    def __init__(self, path: Path, programs: str) -> None:
        self._path, self._programs = path, programs
        self.results: dict[str, Any] = {}
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(path.read_bytes())
            if stored["programs"] == programs:
                self.results = dict(stored["results"])

    def record(self, task: str, result: Any) -> None:
        """Stores a task's result, or forgets the task if that is None."""
        self.results = {name: each for name, each in {**self.results, task: result}.items() if each is not None}
        write_json(self._path, {"programs": self._programs, "results": self.results})
