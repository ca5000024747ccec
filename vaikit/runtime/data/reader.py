"""Reads data in the forms that users have it, as one stream of samples."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..manifest import Arrays, Json
from .arrays import StoredArray, stored_arrays
from .folders import Folder, kind_of
from .images import PREPROCESSING, UnreadableImage, load_image
from .ports import as_array, columns_of, sample_shape, split_samples
from .sounds import clips, read_sound

# A generator may never end, and what it gives has to be kept on disk.
GENERATOR_LIMIT = 10_000


class Sample(NamedTuple):
    """One array for each input, with no batch axis, and what the data says of them."""

    arrays: Arrays
    label: Any = None
    file: Path | None = None


class SampleReader:
    """Reads the samples for a model's inputs, and keeps what it learns of the data on the way.

    A `limit` spreads the files that it reads over a folder; the caller stops after that many samples. `fit` crops
    samples, or pads them with zeros, to the inputs' shapes.
    """

    def __init__(self, ports: Sequence[Json], preprocessing: Any, limit: int | None = None, fit: bool = False) -> None:
        self.ports, self.limit, self._fit = ports, limit, fit
        self.preprocessing = PREPROCESSING.get(preprocessing) if isinstance(preprocessing, str) else preprocessing
        self.remarks: dict[str, None] = {}  # The data is read many times, so these two are ordered sets.
        self.warnings: dict[str, None] = {}
        self.folder: Folder | None = None
        self.expected = 0
        """How many samples there seem to be, for progress; 0 if unknown."""
        self._first_sounds: dict[str, tuple[Path, int]] = {}

    def read(self, source: Any) -> Iterator[Sample]:
        """Reads a file, a folder, an array, a mapping of those by input name, or an iterable of samples or batches."""
        return self._samples(source, self.ports, is_whole_set=True)

    def _samples(self, source: Any, ports: Sequence[Json], is_whole_set: bool = False) -> Iterator[Sample]:
        if isinstance(source, (str, os.PathLike)):
            return self._path(Path(source), ports, is_whole_set)
        if isinstance(source, Mapping):
            columns, labels = columns_of(source, ports)
            return _with_labels(self._side_by_side(columns, ports, is_whole_set), labels)
        if isinstance(source, (tuple, list)) and len(source) == len(ports) > 1 and all(map(_is_array, source)):
            return self._side_by_side(source, ports, is_whole_set)
        if _is_labelled(source, is_whole_set):
            return _with_labels(self._samples(source[0], ports, is_whole_set), source[1])
        if _is_array(source) or _is_numbers(source, ports):
            return self._array(source, _only(ports), is_whole_set)
        if callable(source) and not isinstance(source, Iterable):
            return self._samples(source(), ports, is_whole_set)
        return self._iterable(source, ports)

    def _array(self, given: Any, port: Json, is_whole_set: bool = False, file: Path | None = None) -> Iterator[Sample]:
        array = as_array(port, given)
        if is_whole_set and len(array.shape) > len(sample_shape(port) or ()):
            self.expected = min(array.shape[0], self.limit or array.shape[0])
        return (Sample({port["name"]: sample}, None, file) for sample in split_samples(port, array, self._fit))

    def _side_by_side(self, columns: Sequence[Any], ports: Sequence[Json], is_whole_set: bool) -> Iterator[Sample]:
        streams = [self._samples(column, [port], is_whole_set) for column, port in zip(columns, ports)]
        last: Arrays = {}
        for count, parts in enumerate(itertools.zip_longest(*streams)):
            for port, part in zip(ports, parts):
                if part is not None:
                    last = {**last, **part.arrays}
                elif port["batched"] or port["name"] not in last:  # An input without a batch may serve all samples.
                    raise DataError(
                        f"The data has {count} samples for input {port['name']!r}, but more for another. "
                        "Give every input the same number."
                    )
            yield max(filter(None, parts), key=lambda part: part.label is not None)._replace(arrays=last)

    def _path(self, path: Path, ports: Sequence[Json], is_whole_set: bool) -> Iterator[Sample]:
        if path.is_dir():
            yield from self._folder(path, ports)
        elif not path.is_file():
            raise DataError(f"The data {path} does not exist, or is no plain file. Check the path.")
        elif kind_of(path) == "image":
            yield from self._array(self._image(path, _only(ports)), ports[0], file=path)
        elif kind_of(path) == "WAV":
            for clip in clips(self._sound(path, _only(ports)), ports[0]):
                yield from self._array(clip, ports[0], file=path)
        else:
            yield from self._samples(stored_arrays(path), ports, is_whole_set)

    def _image(self, path: Path, port: Json) -> np.ndarray:
        if self.preprocessing is None:
            raise DataError(
                "Image files need the preprocessing that the model was trained with. "
                f"Compile with --preprocess and one of: {', '.join(PREPROCESSING)}."
            )
        image = load_image(path, self.preprocessing, sample_shape(port) or ())
        # A model of whole numbers gets them rounded, unless that would leave only a few shades.
        keeps_shades = self.preprocessing.get("scale", 1) >= np.max(self.preprocessing.get("std", 1)) / 2
        return np.rint(image) if np.dtype(port["dtype"]).kind != "f" and keeps_shades else image

    def _sound(self, path: Path, port: Json) -> np.ndarray:
        frames, rate = read_sound(path)
        first_path, first_rate = self._first_sounds.setdefault(port["name"], (path, rate))
        if rate != first_rate:
            raise DataError(
                f"{path} is sampled at {rate} Hz and {first_path} at {first_rate} Hz. "
                "Resample the files to the rate that the model was trained on."
            )
        return frames

    def _folder(self, path: Path, ports: Sequence[Json]) -> Iterator[Sample]:
        folder = self.folder = Folder(path)
        if folder.others:
            read = f"Read the {len(folder.files)} {folder.kind} files in {path.resolve().name}/"
            self.remarks[f"{read}, and passed over {folder.others} others."] = None
        files, unreadable = folder.picked(self.limit), []
        self.expected = len(files)
        for file in files:
            try:
                for arrays, label, _ in self._path(file, ports, False):
                    yield Sample(arrays, folder.labels.get(file) if label is None else label, file)
            except UnreadableImage:
                unreadable.append(file.relative_to(path))
                if len(unreadable) == len(files):
                    raise
            except DataError as error:
                raise DataError(f"In {file.relative_to(path)}: {error}") from error
        if unreadable:
            text = f"Passed over {len(unreadable)} image files that cannot be read, such as {unreadable[0]}."
            self.warnings[text] = None

    def _iterable(self, source: Any, ports: Sequence[Json]) -> Iterator[Sample]:
        if not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
            raise DataError(
                f"Cannot take samples from a {type(source).__name__}. Give an array, a file, a folder or an iterable."
            )
        try:
            length = len(source)
        except TypeError:  # Also raised by tf.data for a set of unknown or endless length.
            length = None
        # Keras's loaders have a length, but their iteration starts over after it.
        samples = (sample for element in itertools.islice(source, length) for sample in self._samples(element, ports))
        yield from itertools.islice(samples, GENERATOR_LIMIT if length is None and self.limit is None else None)
        if next(samples, None) is not None:
            self.remarks[f"The data has no length, so only its first {GENERATOR_LIMIT:,} samples were read."] = None


def _only(ports: Sequence[Json]) -> Json:
    if len(ports) != 1:
        raise DataError(
            f"The model has {len(ports)} inputs, but the data is for one. "
            f"Give a .npz file or a dict with these keys: {', '.join(port['name'] for port in ports)}."
        )
    return ports[0]


def _is_array(source: Any) -> bool:
    return hasattr(source, "__array__") or isinstance(source, (StoredArray, int, float, complex))


def _is_numbers(source: Any, ports: Sequence[Json]) -> bool:
    """Recognizes nested lists of plain numbers that are no deeper than one sample."""
    depth = 0
    while isinstance(source, (list, tuple)) and source:
        source, depth = source[0], depth + 1
    return len(ports) == 1 and isinstance(source, (int, float)) and depth <= len(sample_shape(ports[0]) or ())


def _is_labelled(source: Any, is_whole_set: bool) -> bool:
    """Tells (inputs, labels) and (inputs, labels, weights), as training code has them, from two or three samples."""
    if not isinstance(source, (tuple, list)) or len(source) not in (2, 3) or isinstance(source[0], (int, float)):
        return False
    if isinstance(source, tuple) and not is_whole_set:
        return True
    return _is_array(source[1]) and (not _is_array(source[0]) or np.ndim(source[0]) > np.ndim(source[1]))


def _with_labels(samples: Iterator[Sample], labels: Any) -> Iterator[Sample]:
    """Pairs samples with class numbers or scores. Other targets, such as masks or dicts, are passed over."""
    if not _is_array(labels) or len(np.shape(labels)) > 2:
        yield from samples
        return
    array = labels.read() if isinstance(labels, StoredArray) else np.asarray(labels)
    first = list(itertools.islice(samples, 2))
    yield from paired(itertools.chain(first, samples), [array] if len(first) == 1 else np.atleast_1d(array))


def paired(samples: Iterable[Sample], labels: Any, limit: int | None = None) -> Iterator[Sample]:
    """Gives each sample the next label. Labels may be left over only where the samples ended at their `limit`."""
    count = 0
    for count, sample in enumerate(samples, 1):
        if count > len(labels):
            break
        yield sample._replace(label=labels[count - 1])
    if count > len(labels) or count not in (0, len(labels), limit):
        found = "more" if count > len(labels) else count
        raise DataError(f"There are {len(labels)} labels, but {found} samples. Give one label for each sample.")
