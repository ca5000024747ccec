"""Class labels, from arrays and from text files."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from vaikit.data.files import LABEL_KEYS, stored_arrays
from vaikit.errors import DataError


def read_labels(source: Any) -> np.ndarray:
    """From an array, a .npy or .npz file, or a text file with one class number on each line."""
    if not isinstance(source, str | os.PathLike):
        return np.atleast_1d(np.asarray(source))
    path = Path(source)
    if path.suffix.lower() not in (".npy", ".npz"):
        return _read_text(path)
    arrays = stored_arrays(path)
    name = next((key for key in LABEL_KEYS if key in arrays), None)
    if name is None and len(arrays) > 1:
        raise DataError(f"{path} holds {', '.join(arrays)}. Name the array of labels 'labels'.")
    return np.atleast_1d(arrays[name or next(iter(arrays))].read())


def _read_text(path: Path) -> np.ndarray:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read the labels {path}: {error.strerror}.") from error
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    labels = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            labels += [float(line.strip().strip('"'))] if line.strip() else []
        except ValueError:
            raise DataError(
                f"Line {number} of {path} is {line[:40]!r}. Give one class number on each line, in the data's order."
            ) from None
    return np.array(labels)
