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
from .images import PREPROCESSING, FrameFit, ImageInput
from .pictures import UnreadableImage, pixels_of
from .ports import as_array, columns_of, sample_shape, split_samples, to_numpy
from .sounds import clips, read_sound, resampled

# A generator may never end, and what it gives has to be kept on disk.
GENERATOR_LIMIT = 10_000


class Sample(NamedTuple):
    """A Sample has one array for each input, with no batch axis."""

    arrays: Arrays
    label: Any = None
    """This is a DataError where a batch's labels cannot be shared out, to be raised only if they are needed."""
    file: Path | None = None
    fit: FrameFit | None = None


class SampleReader:
    """Reads the samples for a model's inputs, and keeps what it learns of the data on the way.

    A `limit` spreads the files that it reads over a folder; the caller stops after that many samples. `fit` crops
    samples, or pads them with zeros, to the inputs' shapes. Sound is resampled to `sample_rate`.
    """

    def __init__(
        self,
        ports: Sequence[Json],
        preprocessing: Any = None,
        sample_rate: int | None = None,
        limit: int | None = None,
        fit: bool = False,
    ) -> None:
        self.ports, self.sample_rate, self.limit, self._fit = ports, sample_rate, limit, fit
        self.preprocessing = PREPROCESSING.get(preprocessing) if isinstance(preprocessing, str) else preprocessing
        self.remarks: dict[str, None] = {}  # The data is read many times, so these two are ordered sets.
        self.warnings: dict[str, None] = {}
        self.folder: Folder | None = None
        self.expected = 0
        """How many samples there seem to be, for progress; 0 if unknown."""
        self.rates: dict[int, Path] = {}
        """Without a `sample_rate`, this holds the one rate that was found, and the first file that had it."""

    def read(self, source: Any) -> Iterator[Sample]:
        """Reads a file, a folder, an array, a mapping of those by input name, or an iterable of samples or batches."""
        return self._samples(source, self.ports, is_whole_set=True)

    def _samples(self, source: Any, ports: Sequence[Json], is_whole_set: bool = False) -> Iterator[Sample]:
        if isinstance(source, (str, os.PathLike)):
            return self._path(Path(source), ports, is_whole_set)
        if hasattr(source, "getbands"):  # It is an image of Pillow's.
            return self._image(source, _only(ports))
        if isinstance(source, Mapping):
            columns, labels = columns_of(source, ports)
            return _with_labels(self._side_by_side(columns, ports, is_whole_set), labels, is_whole_set)
        extra = len(source) - len(ports) if isinstance(source, (tuple, list)) and len(ports) > 1 else None
        if extra in (0, int(not is_whole_set)) and all(map(_is_array, source)):  # A label may follow the inputs.
            samples = self._side_by_side(source[: len(ports)], ports, is_whole_set)
            return _with_labels(samples, source[-1] if extra else None, is_whole_set)
        if _is_labelled(source, ports, is_whole_set):
            inputs, labels = source[:2]
            # Detectors' loaders leave a batch unstacked.
            if _are_listed_targets(labels) and isinstance(inputs, (tuple, list)):
                return _with_labels(self._iterable(inputs, ports), labels, is_whole_set)
            return _with_labels(self._samples(inputs, ports, is_whole_set), labels, is_whole_set)
        if _is_array(source) or _is_numbers(source, ports):
            return self._array(source, _only(ports), is_whole_set)
        if callable(source) and not isinstance(source, Iterable):
            return self._samples(source(), ports, is_whole_set)
        return self._iterable(source, ports)

    def _array(self, given: Any, port: Json, is_whole_set: bool = False) -> Iterator[Sample]:
        array = as_array(port, given)
        if is_whole_set and len(array.shape) > len(sample_shape(port) or ()):
            self.expected = min(array.shape[0], self.limit or array.shape[0])
        return (Sample({port["name"]: sample}) for sample in split_samples(port, array, self._fit))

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
            error = UnreadableImage if kind_of(path) == "image" else DataError
            raise error(f"The data {path} does not exist, or is no plain file. Check the path.")
        elif kind_of(path) == "image":
            yield from self._image(path, _only(ports))
        elif kind_of(path) == "sound":
            yield from self._sound(path, _only(ports))
        else:
            samples = self._samples(stored_arrays(path), ports, is_whole_set)
            yield from (sample._replace(file=path) for sample in samples)

    def _image(self, source: Any, port: Json) -> Iterator[Sample]:
        image = ImageInput(self.preprocessing, sample_shape(port) or (), port["dtype"])
        array, fit = image.prepare(pixels_of(source, image.channels))
        file = source if isinstance(source, Path) else None
        return (sample._replace(file=file, fit=fit) for sample in self._array(array, port))

    def _sound(self, path: Path, port: Json) -> Iterator[Sample]:
        frames, rate = read_sound(path)
        if self.sample_rate is None:
            self.rates.setdefault(rate, path)
            if len(self.rates) > 1:
                found = " and ".join(f"{file} at {each} Hz" for each, file in self.rates.items())
                raise DataError(f"The sound is sampled at two rates: {found}. Compile with the model's --sample-rate.")
        elif rate != self.sample_rate:
            frames = resampled(frames, rate, self.sample_rate, path)
            self.remarks[f"Resampled sound from {rate} Hz to the model's {self.sample_rate} Hz."] = None
        cut, left_over = clips(frames, port)
        if left_over:
            self.remarks["Sound is cut into whole clips of the input's length. A shorter end was left out."] = None
        return (sample._replace(file=path) for clip in cut for sample in self._array(clip, port))

    def _folder(self, path: Path, ports: Sequence[Json]) -> Iterator[Sample]:
        folder = self.folder = Folder(path)
        if folder.others:
            read = f"Read the {len(folder.files)} {folder.kind} files in {path.resolve().name}/"
            self.remarks[f"{read}, and passed over {folder.others} others."] = None
        files, unreadable = folder.picked(self.limit), []
        self.expected = len(files)
        for file in files:
            try:
                for sample in self._path(file, ports, False):
                    yield sample._replace(label=folder.labels.get(file)) if sample.label is None else sample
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


def _are_listed_targets(labels: Any) -> bool:
    return isinstance(labels, (tuple, list)) and len(labels) > 0 and isinstance(labels[0], Mapping)


def _is_labelled(source: Any, ports: Sequence[Json], is_whole_set: bool) -> bool:
    """Tells inputs that are followed by their targets, as training code has them, from a list of samples."""
    if not isinstance(source, (tuple, list)) or len(source) < 2 or isinstance(source[0], (int, float)):
        return False
    first, second = source[:2]
    if not is_whole_set and _is_array(first) and np.ndim(first) > len(sample_shape(ports[0]) or ()):
        return True  # PyTorch's loaders put a batch and all that goes with it in a list.
    if len(source) > 3:
        return False
    if isinstance(source, tuple) and not is_whole_set:
        return True
    if _are_listed_targets(second):
        return _is_array(first) or (isinstance(first, (tuple, list)) and all(map(_is_array, first)))
    return _is_array(second) and (not _is_array(first) or np.ndim(first) > np.ndim(second))


def _with_labels(samples: Iterator[Sample], labels: Any, is_whole_set: bool) -> Iterator[Sample]:
    """Shares out the targets that came with a set, a batch or one sample: classes, masks, boxes or anything else."""
    if labels is None:
        yield from samples
        return
    if _is_array(labels):
        labels = labels.read() if isinstance(labels, StoredArray) else to_numpy(labels)
    first = list(itertools.islice(samples, 2 if is_whole_set else None))
    is_listed = isinstance(labels, (tuple, list)) or np.ndim(labels) > 0
    if len(first) == 1:
        yield first[0]._replace(label=labels[0] if is_listed and len(labels) == 1 else labels)
    elif is_listed and (is_whole_set or len(labels) == len(first)):
        yield from paired(itertools.chain(first, samples), labels)
    else:
        error = DataError("The labels that come with a batch are not one for each sample. Give them as a list.")
        yield from (sample._replace(label=error) for sample in itertools.chain(first, samples))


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
