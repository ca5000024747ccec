"""Reads class labels from arrays and text files, and gives them to the samples."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np

from vaikit.data.samples import Samples
from vaikit.errors import DataError
from vaikit.runtime.data.arrays import stored_arrays
from vaikit.runtime.data.folders import kind_of
from vaikit.runtime.data.ports import LABEL_KEYS
from vaikit.runtime.data.reader import paired


def with_labels(samples: Samples, source: Any) -> Samples:
    """Gives the samples the labels in `source`: one for each sample or, for a folder, one for each file."""
    labels, folder = _read_labels(source), samples.reader.folder
    if folder and len(labels) == len(folder.files):
        of_file = dict(zip(folder.files, labels, strict=True))
        return dataclasses.replace(
            samples, read=lambda: (each._replace(label=of_file[each.file]) for each in samples.read() if each.file)
        )
    if folder and samples.expected < len(folder.files):
        raise DataError(f"There are {len(labels)} labels, but {len(folder.files)} files. Give one label for each.")
    return dataclasses.replace(samples, read=lambda: paired(samples.read(), labels, samples.reader.limit))


def _read_labels(source: Any) -> np.ndarray:
    if not isinstance(source, str | os.PathLike):
        return np.atleast_1d(np.asarray(source))
    path = Path(source)
    if kind_of(path) != "array":
        return _read_text(path)
    arrays = stored_arrays(path)
    name = next((key for key in LABEL_KEYS if key in arrays), None)
    if name is None and len(arrays) > 1:
        raise DataError(f"{path} holds {', '.join(arrays)}. Name the array of labels 'labels'.")
    return np.atleast_1d(arrays[name or next(iter(arrays))].read())


def _read_text(path: Path) -> np.ndarray:
    try:
        text = str(charset_normalizer.from_path(path).best())
    except OSError as error:
        raise DataError(f"Cannot read the labels {path}: {error.strerror}.") from error
    labels = []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            labels += [float(line.strip().strip('"'))] if line.strip() else []
        except ValueError:
            raise DataError(
                f"Line {number} of {path} is {line[:40]!r}. Give one class number on each line, in the data's order."
            ) from None
    return np.array(labels)
