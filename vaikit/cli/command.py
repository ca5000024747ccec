"""What all subcommands share: turning errors, warnings and signals into a message and an exit status."""

import os
import signal
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

import click

from vaikit.errors import VaikitError

_DEBUG = "vaikit.debug"
_INTERRUPTED = 130

PATH = click.Path(path_type=Path, readable=False)  # The stages explain a bad path better, and with status 1.


def _remember_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    if value:
        context.meta[_DEBUG] = True


debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, callback=_remember_debug, help="Show a traceback on errors."
)


class Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        super().add_command(debug_option(cmd), name)

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")  # A layer's name may not fit the terminal's encoding.
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            ctx.call_on_close(lambda: signal.signal(signal.SIGTERM, previous))
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning if not ctx.meta.get(_DEBUG) else warnings.showwarning
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if ctx.meta.get(_DEBUG):
                raise
            _say("Error", "red", _explained(error))
            ctx.exit(_INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1)


def _explained(error: BaseException) -> str:
    if isinstance(error, VaikitError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs, or use a smaller --shape."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    return (
        f"vaikit has failed unexpectedly ({type(error).__name__}: {error}). "
        "Please report this, with the traceback that --debug shows."
    )


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    """Libraries' warnings mean nothing to the user."""
    if category.__module__.startswith("vaikit"):
        _say("Warning", "yellow", str(message))


def _say(label: str, colour: str, text: str) -> None:
    from vaikit.runtime import printable

    label = f"{label}:" if os.environ.get("NO_COLOR") else click.style(f"{label}:", fg=colour, bold=True)
    click.echo(f"{label} " + "\n".join(map(printable, text.split("\n"))), err=True)


def refuse_overwriting(output: Path | None, *sources: Path | None) -> None:
    for source in sources:
        if output and source and os.path.exists(output) and os.path.exists(source) and output.samefile(source):
            raise VaikitError(f"Writing to {output} would destroy an input of this command. Choose another name.")
