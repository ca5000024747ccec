"""This is the group of all subcommands. It turns errors, warnings and signals into a message and an exit status."""

import functools
import os
import signal
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

import click

from vaikit import __version__
from vaikit.errors import VaikitError

_DEBUG = "vaikit.debug"
_INTERRUPTED = 130

PATH = click.Path(path_type=Path, readable=False)  # The stages explain a bad path better, and with status 1.


def _remember_debug(context: click.Context, _: click.Parameter, value: bool) -> None:
    if value:
        context.meta[_DEBUG] = True


_debug_option = click.option(
    "--debug", is_flag=True, expose_value=False, callback=_remember_debug, help="Show a traceback on errors."
)


class Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def add_command(self, cmd: click.Command, name: str | None = None) -> None:
        super().add_command(_debug_option(cmd), name)

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if hasattr(stream, "reconfigure"):
                stream.reconfigure(errors="backslashreplace")  # A layer's name may not fit the terminal's encoding.
        received = _stop_on_signals(ctx)
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning if not ctx.meta.get(_DEBUG) else warnings.showwarning
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if ctx.meta.get(_DEBUG):
                raise
            # A library that is interrupted while it is imported may raise an error of its own in place of ours.
            interrupted = signal.SIGINT in received or isinstance(error, KeyboardInterrupt)
            _say("Error", "red", "Interrupted." if interrupted else _printable_lines(_explained(error)))
            ctx.exit(_INTERRUPTED if interrupted else 1)


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="vaikit")
@_debug_option
def main() -> None:
    """Deploy neural networks on AMD's DPUCZDX8G, with no vendor tools.

    \b
      vaikit compile model.h5 --arch ZCU104 --calib samples.npy
      vaikit run build/model in.npz -o out.npz

    Exit status: 0 done; 1 a stated problem with the model, the data or the result; 2 wrong usage.
    """


def _stop_on_signals(context: click.Context) -> list[int]:
    """Turns Ctrl-C and SIGTERM into exceptions, so that unfinished files are removed. The list gains each signal."""
    received: list[int] = []

    def stop(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                context.call_on_close(functools.partial(signal.signal, number, signal.signal(number, stop)))
    return received


def _explained(error: BaseException) -> str:
    if isinstance(error, VaikitError):
        return str(error)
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
        _say("Warning", "yellow", _printable_lines(str(message)))


def _printable_lines(text: str) -> str:
    from vaikit.runtime import printable  # This needs NumPy, whose import an interrupt may have broken off.

    return "\n".join(map(printable, text.split("\n")))


def _say(label: str, colour: str, text: str) -> None:
    label = f"{label}:" if os.environ.get("NO_COLOR") else click.style(f"{label}:", fg=colour, bold=True)
    click.echo(f"{label} {text}", err=True)
