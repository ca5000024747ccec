"""Reads and writes NumPy's files."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ..errors import DataError, DeploymentError
from ..files import staged_file
from ..manifest import Arrays


def read_arrays(path: str | os.PathLike[str]) -> Arrays:
    """The arrays of a .npz or .npy file, by name."""
    try:
        with open(path, "rb") as file:
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error
    except Exception as error:  # numpy, zipfile and zlib each have errors of their own for a damaged file.
        raise DataError(f"{path} is no .npz or .npy file of plain arrays. Write it with numpy.savez.") from error
    return {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}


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
