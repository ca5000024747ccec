"""Lists the samples in a folder: images, WAV files or arrays, with sub-folders as classes."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ..errors import DataError
from .images import IMAGE_SUFFIXES

_KINDS = {"image": IMAGE_SUFFIXES, "sound": {".wav", ".flac", ".ogg"}, "array": {".npy", ".npz"}}


def kind_of(path: Path) -> str | None:
    return next((kind for kind, suffixes in _KINDS.items() if path.suffix.lower() in suffixes), None)


def find_files(root: Path) -> list[Path]:
    """Lists every file at any depth, in sorted order, except hidden ones. A linked folder is read once."""
    # Links wait in `tops` until the real folders are done, so that a second name never takes a folder's place.
    tops, seen = [root], set(root.resolve().parents)

    def walk(folder: Path) -> Iterator[Path]:
        if folder.resolve() in seen:
            return
        seen.add(folder.resolve())
        try:
            entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
        except OSError as error:
            raise DataError(f"Cannot read the folder {folder}: {error.strerror}.") from error
        for entry in entries:
            if not entry.is_dir():
                yield entry
            elif entry.is_symlink():
                tops.append(entry)
            else:
                yield from walk(entry)

    return sorted(file for top in tops for file in walk(top))


class Folder:
    """A Folder lists its files of the commonest kind, and the class of each."""

    def __init__(self, path: Path) -> None:
        everything = find_files(path)
        self.path, self.kind = path, max(_KINDS, key=[kind_of(file) for file in everything].count)
        self.files = [file for file in everything if kind_of(file) == self.kind]
        self.others = len(everything) - len(self.files)
        if not self.files:
            raise DataError(
                f"The folder {path} holds no images, WAV files or NumPy arrays ({self.others} other files). "
                "Name the folder that holds the samples."
            )
        parents = {file: file.relative_to(path).parts[0] for file in self.files if file.parent != path}
        names = sorted(set(parents.values())) if len(parents) > len(self.files) / 2 else []
        numbered = all(name.isdecimal() for name in names)
        numbers = {name: int(name) if numbered else index for index, name in enumerate(names)}
        self.labels = {file: numbers[name] for file, name in parents.items()} if len(names) > 1 else {}
        self.named_classes = 0 if numbered else len(names)
        self.strays = [file for file in self.files if file not in parents] if self.labels else []
        """These files lie beside the class folders."""

    def picked(self, limit: int | None) -> list[Path]:
        """Takes at most `limit` files from all over the folder, and so from every class."""
        count = min(limit or len(self.files), len(self.files))
        return [self.files[index * len(self.files) // count] for index in range(count)]
