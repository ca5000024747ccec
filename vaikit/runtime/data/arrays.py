"""Reads and writes NumPy's files. A set is read a sample at a time, so that its size does not matter."""

from __future__ import annotations

import contextlib
import math
import os
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ..errors import DataError, DeploymentError
from ..files import staged_file
from ..manifest import Arrays


@dataclass(frozen=True)
class StoredArray:
    """An array in a .npy file, or in a member of a .npz file. It is read in order: mapped pages would stay resident."""

    path: Path
    member: str | None
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self) -> np.ndarray:
        if self.dtype.hasobject:
            raise DataError(f"{self.path} holds pickled objects, which could run code. Save plain arrays of one shape.")
        with _opened(self.path, self.member) as file:
            return npy.read_array(file, allow_pickle=False)

    def __iter__(self) -> Iterator[np.ndarray]:
        with _opened(self.path, self.member) as file:
            _, column_major, _ = _header(file)
            if not (column_major or self.dtype.hasobject):
                size = math.prod(self.shape[1:]) * self.dtype.itemsize
                for _ in range(self.shape[0]):
                    yield np.frombuffer(file.read(size), self.dtype).reshape(self.shape[1:])
                return
        yield from self.read()


@contextlib.contextmanager
def _opened(path: Path, member: str | None) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file, file if member is None else zipfile.ZipFile(file).open(member) as opened:
            yield opened
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # NumPy, zipfile and zlib each have errors of their own for a damaged file.
        raise DataError(f"{path} is cut short or damaged ({error}). Write it again with numpy.savez.") from error


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return npy.read_array_header_1_0(file) if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0(file)


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    """Lists the arrays of a .npz or .npy file by name, without reading their values."""
    members: dict[str, str | None] = {}
    with _opened(path, None) as file:
        start = file.read(len(npy.MAGIC_PREFIX))
        if start == npy.MAGIC_PREFIX:
            members = {"arr_0": None}
        elif start.startswith(b"PK"):
            members = {name[:-4]: name for name in zipfile.ZipFile(file).namelist() if name.endswith(".npy")}
    if not members:
        raise DataError(f"{path} is no .npz or .npy file of plain arrays. Give one, or images or WAV files.")
    arrays = {}
    for name, member in members.items():
        with _opened(path, member) as file:
            shape, _, dtype = _header(file)
        arrays[name] = StoredArray(path, member, shape, dtype)
    return arrays


def read_arrays(path: str | os.PathLike[str]) -> Arrays:
    """Reads the arrays of a .npz or .npy file whole."""
    return {name: array.read() for name, array in stored_arrays(Path(path)).items()}


def write_arrays(path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    """Write a .npz file, or one array as .npy, whole or not at all. Unlike numpy.savez, this takes any name."""
    is_npy = Path(path).suffix.lower() == ".npy"
    if is_npy and len(arrays) != 1:
        raise DeploymentError(f"There are {len(arrays)} outputs, but {path} would hold one. Name a .npz file.")
    with staged_file(Path(path)) as partial, open(partial, "wb") if is_npy else zipfile.ZipFile(partial, "w") as file:
        for name, array in arrays.items():
            plain = array.astype(str) if array.dtype.kind == "O" else array
            if isinstance(file, zipfile.ZipFile):
                with file.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.save(member, plain)
            else:
                np.save(file, plain)
