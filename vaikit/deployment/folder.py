"""This module publishes a folder whole or not at all, and keeps anything that vaikit did not write."""

import contextlib
import ctypes
import fcntl
import glob
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from vaikit.deployment.manifest import listed_files
from vaikit.errors import DeploymentError
from vaikit.runtime import MANIFEST
from vaikit.runtime.integrity import file_digest

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_EDITED_SUFFIX = ".edited"


@contextlib.contextmanager
def staged_folder(destination: Path) -> Iterator[Path]:
    """Yields a hidden folder to write into, which replaces `destination` in one step if the block succeeds."""
    destination = Path(os.path.realpath(destination))
    new_parents = [parent for parent in destination.parents if not os.path.lexists(parent)]
    staging = destination.parent / f"{_hidden_stem(destination)}-{secrets.token_hex(4)}"
    try:
        _check_replaceable(destination)
        with contextlib.ExitStack() as cleanup:
            destination.parent.mkdir(parents=True, exist_ok=True)
            cleanup.callback(_remove_if_empty, new_parents)
            with _locked(destination.parent):
                _clear_leftovers(destination)
                staging.mkdir()
                # The lock tells other compiles that this folder is no leftover.
                cleanup.enter_context(_locked(staging))
                cleanup.callback(shutil.rmtree, staging, ignore_errors=True)
            yield staging
            _flush(staging)
            with _locked(destination.parent):
                _publish(staging, destination)
    except OSError as error:
        raise DeploymentError(
            f"Cannot write {destination}: {error.strerror or error}. Any earlier deployment there is untouched. "
            "Free some space, or choose another folder with -o."
        ) from error


def _hidden_stem(destination: Path) -> str:
    return f".vaikit-{hashlib.sha256(os.fsencode(destination.name)).hexdigest()[:12]}"


def _set_aside(destination: Path) -> Path:
    return destination.parent / f"{_hidden_stem(destination)}.earlier"


def _check_replaceable(destination: Path) -> None:
    inside = f"Name a new folder, such as -o {destination / 'deployment'}."
    if not destination.exists():
        return
    if not destination.is_dir():
        raise DeploymentError(f"{destination} is a file, but -o names a folder. Choose another name.")
    if os.path.ismount(destination) or Path.cwd().is_relative_to(destination):
        raise DeploymentError(
            f"vaikit replaces its output folder as a whole, and cannot do so to {destination}, which is a mount point "
            f"or holds the working directory. {inside}"
        )
    if any(destination.iterdir()) and listed_files(destination) is None:
        raise DeploymentError(f"{destination} holds files and is no vaikit deployment, so it is left alone. {inside}")


@contextlib.contextmanager
def _locked(folder: Path, *, wait: bool = True) -> Iterator[bool]:
    """Locks a folder, and yields whether the lock is held. Some network file systems have no locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        except OSError:
            held = False
        yield held
    finally:
        os.close(descriptor)


def _clear_leftovers(destination: Path) -> None:
    """Tidy up after compiles that were killed."""
    earlier = _set_aside(destination)
    if earlier.exists() and not destination.exists():
        earlier.rename(destination)
    for leftover in destination.parent.glob(glob.escape(_hidden_stem(destination)) + "*"):
        with contextlib.suppress(OSError), _locked(leftover, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree(leftover)


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _flush(folder: Path) -> None:
    """A full disk may only show now, and a power cut must not leave a published folder of empty files."""
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _publish(staging: Path, destination: Path) -> None:
    """Afterwards, `staging` is gone or holds the earlier deployment."""
    _check_replaceable(destination)
    if not destination.exists():
        staging.rename(destination)
        return
    shutil.copymode(destination, staging)
    _carry_over(destination, staging, listed_files(destination) or {}, Path())
    if not _exchange(staging, destination):
        destination.rename(_set_aside(destination))
        try:
            staging.rename(destination)
        except BaseException:
            _set_aside(destination).rename(destination)
            raise
        _set_aside(destination).rename(staging)


def _carry_over(old: Path, new: Path, ours: dict[str, str], folder: Path) -> None:
    """Link the user's files into the new folder, so that at every moment the destination holds them."""
    for entry in sorted((old / folder).iterdir()):
        relative = folder / entry.name
        target = new / relative
        if entry.name == "__pycache__" and any(Path(name).parent == folder for name in ours):
            continue  # Python could take the earlier runtime's bytecode for the new one's.
        if entry.is_dir() and not entry.is_symlink():
            target.mkdir(exist_ok=True)
            _carry_over(old, new, ours, relative)
            if any(Path(name).parent == relative for name in ours):
                _remove_if_empty([target])
            continue
        digest = ours.get(relative.as_posix())
        if relative == Path(MANIFEST) or (digest and entry.is_file() and digest == file_digest(entry)):
            continue
        # A file that was edited, or whose name the new deployment needs, is kept under another name.
        if digest:
            target = target.with_name(target.name + _EDITED_SUFFIX)
        while os.path.lexists(target):
            target = target.with_name(target.name + _EDITED_SUFFIX)
        try:
            os.link(entry, target, follow_symlinks=False)
        except OSError:
            shutil.copy2(entry, target, follow_symlinks=False)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    if rename is None:
        return False
    return rename(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0
