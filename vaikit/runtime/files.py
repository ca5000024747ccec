"""This module writes a file whole or not at all, and never over an input."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from .errors import DeploymentError


@contextlib.contextmanager
def staged_file(destination: Path) -> Iterator[Path]:
    """Yields a hidden file to write, which replaces `destination` if the block succeeds."""
    destination = Path(os.path.realpath(destination))
    partial = destination.with_name(f".{secrets.token_hex(8)}.partial{destination.suffix}")
    try:
        if destination.exists() and not destination.is_file():
            raise DeploymentError(f"Cannot write {destination}: it is not a plain file. Name a file.")
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            os.replace(partial, destination)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise DeploymentError(f"Cannot write {destination}: {error.strerror or error}.") from error


def refuse_overwriting(output: str | os.PathLike[str] | None, *sources: str | os.PathLike[str] | None) -> None:
    for source in sources:
        if output and source and os.path.exists(output) and os.path.exists(source) and os.path.samefile(output, source):
            raise DeploymentError(f"Writing to {output} would destroy an input of this command. Choose another name.")
