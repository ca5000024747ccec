"""This is the `vaikit` command. Each subcommand imports what it needs when it runs, so that --help is instant."""

# Each module adds its commands to `main`, and --help lists them in this order.
from vaikit.cli import building, running, machine  # noqa: F401, I001
from vaikit.cli.command import main

__all__ = ["main"]
