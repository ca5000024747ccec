"""Reading data files a piece at a time, so that a set's size does not matter."""

import contextlib
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from vaikit.errors import DataError

LABEL_KEYS = ("labels", "label", "y")
# NumPy reads a header as Python source.
_DAMAGE = (
    ValueError,
    TypeError,
    SyntaxError,
    EOFError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
_WAV_PCM, _WAV_FLOAT, _WAV_EXTENSIBLE = 1, 3, 0xFFFE


@dataclass(frozen=True)
class StoredArray:
    """An array in a .npy file, or in a member of a .npz file. It is read in order: mapped pages would stay resident."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self) -> np.ndarray:
        with _opened(self.path, self.member) as file:
            return npy.read_array(file, allow_pickle=False)

    def __iter__(self) -> Iterator[np.ndarray]:
        with _opened(self.path, self.member) as file:
            _, column_major, _ = _header(file)
            if column_major:
                yield from self.read()
                return
            size = math.prod(self.shape[1:]) * self.dtype.itemsize
            for _ in range(self.shape[0]):
                yield np.frombuffer(file.read(size), self.dtype).reshape(self.shape[1:])


@contextlib.contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    try:
        with contextlib.ExitStack() as files:
            if member is None:
                yield files.enter_context(path.open("rb"))
            else:
                yield files.enter_context(files.enter_context(zipfile.ZipFile(path)).open(member))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise DataError(
            f"{path} is cut short or damaged ({error}). Write it again with numpy.save or savez."
        ) from error


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return npy.read_array_header_1_0(file) if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0(file)


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    """The arrays of a .npz or .npy file, by name."""
    with _opened(path, None) as file:
        start = file.read(len(npy.MAGIC_PREFIX))
        if start == npy.MAGIC_PREFIX:
            members: dict[str, str | None] = {"arr_0": None}
        elif start.startswith(b"PK"):
            names = zipfile.ZipFile(file).namelist()
            members = {name.removesuffix(".npy"): name for name in names if name.endswith(".npy")}
        else:
            members = {}
    if not members:
        raise DataError(f"{path} holds no NumPy arrays. Give a .npy or .npz file, or a folder of images or WAV files.")
    arrays = {}
    for name, member in members.items():
        with _opened(path, member) as file:
            shape, _, dtype = _header(file)
        arrays[name] = StoredArray(path, member, shape, dtype)
    return arrays


def find_files(folder: Path) -> list[Path]:
    """Every file at any depth, in a fixed order, except hidden ones."""
    found, seen, waiting = [], set(), [folder]
    while waiting:
        current = waiting.pop()
        if current.resolve() in seen:  # Links may form a loop.
            continue
        seen.add(current.resolve())
        try:
            entries = sorted(entry for entry in current.iterdir() if not entry.name.startswith("."))
        except OSError as error:
            raise DataError(f"Cannot read the folder {current}: {error.strerror}.") from error
        found += [entry for entry in entries if entry.is_file()]
        waiting += [entry for entry in entries if entry.is_dir()]
    return sorted(found)


def read_wav(path: Path) -> tuple[np.ndarray, int]:
    """Frames by channels in -1..1, and the sample rate. The standard library's reader takes no float files."""
    with _opened(path, None) as file:
        content = file.read()
    chunks: dict[bytes, bytes] = {}
    offset = 12
    while content[:4] == b"RIFF" and offset + 8 <= len(content):
        name, size = struct.unpack_from("<4sI", content, offset)
        chunks.setdefault(name, content[offset + 8 : offset + 8 + size])
        offset += 8 + size + size % 2
    header, data = chunks.get(b"fmt ", b""), chunks.get(b"data", b"")
    coding, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", header.ljust(16, b"\0"))
    if coding == _WAV_EXTENSIBLE:
        coding = int.from_bytes(header[24:26], "little")
    width = bits // 8
    known = {_WAV_PCM: (8, 16, 24, 32), _WAV_FLOAT: (32, 64)}
    if bits not in known.get(coding, ()) or not 0 < width * channels <= len(data):
        raise DataError(f"{path} holds no PCM or float sound. Convert it to a 16-bit PCM WAV file.")
    data = data[: len(data) - len(data) % (width * channels)]
    if coding == _WAV_FLOAT:
        values = np.frombuffer(data, f"<f{width}")
    elif width == 1:
        values = np.frombuffer(data, np.uint8) / 128 - 1
    else:
        widened = np.pad(np.frombuffer(data, np.uint8).reshape(-1, width), ((0, 0), (4 - width, 0)))
        values = widened.view("<i4") / 2**31
    return values.astype(np.float32).reshape(-1, channels), rate
