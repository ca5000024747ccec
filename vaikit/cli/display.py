"""Results go to standard output, and progress to standard error."""

import contextlib
import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from vaikit.records import Progress

_SECONDS_BETWEEN_LOG_LINES = 5


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=1))


@contextlib.contextmanager
def shown_progress() -> Iterator["Progress"]:
    """A terminal gets a bar that vanishes, and a log gets a line every few seconds."""
    from rich import progress as bars
    from rich.console import Console

    errors = Console(stderr=True)
    if not errors.is_interactive:
        yield _ProgressLog()
        return
    columns = bars.SpinnerColumn(), bars.TextColumn("{task.description}"), bars.BarColumn(), bars.TimeElapsedColumn()
    with bars.Progress(*columns, console=errors, transient=True, redirect_stdout=False) as display:
        row = display.add_task("Starting", total=None)

        def show(task: str, done: int, total: int) -> None:
            # A finished bar would stop the clock, which times the whole job.
            display.update(row, description=task, completed=done, total=total + 0.001)

        yield show


class _ProgressLog:
    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, task: str, done: int, total: int) -> None:
        if done < total and time.monotonic() - self._last >= _SECONDS_BETWEEN_LOG_LINES:
            self._last = time.monotonic()
            click.echo(f"{task}: {done} of {total}" if total > 1 else f"{task}...", err=True)
