"""Calibration and evaluation data in the forms that users have it, as one stream of feeds."""

import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vaikit.data.files import LABEL_KEYS, StoredArray, stored_arrays
from vaikit.data.folders import SoundReader, UnreadableImage, list_folder, read_image
from vaikit.data.ports import as_array, sample_shape, split_samples, stacks_samples
from vaikit.errors import DataError
from vaikit.ir.interface import Interface, Port
from vaikit.ir.names import suggestion
from vaikit.records import Note
from vaikit.runtime import IMAGE_SUFFIXES

Feeds = dict[str, np.ndarray]
# One sample of each input, and its label if the data has one.
Row = tuple[Feeds, Any]

# A generator may never end, and what it gives has to be kept on disk.
GENERATOR_LIMIT = 10_000


@dataclass(frozen=True)
class Batch:
    """What one run of the model is fed."""

    feeds: Feeds
    labels: list[Any]
    """One for each sample, None where there is none. A last call that is not full repeats samples beyond these."""


class Samples:
    """Gives the feeds of one run of the model after another, as often as it is iterated."""

    def __init__(self, interface: Interface, rows: Callable[[], Iterator[Row]], *, synthetic: bool = False) -> None:
        self.interface = interface
        self.synthetic = synthetic
        self.notes: list[Note] = []
        self.classes = 0
        """How many named sub-folders the labels came from."""
        self.limit: int | None = None
        self.picked: np.ndarray | None = None
        """Which of a folder's files the limit has left."""
        self.expected = 0
        """How many samples there seem to be, for progress; 0 if unknown."""
        sizes = {(port.shape or (1,))[0] or 1 if stacks_samples(port) else 1 for port in interface.inputs}
        self.per_call = max(sizes, default=1)
        self._rows = rows

    def tell(self, note: Note) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def __iter__(self) -> Iterator[Feeds]:
        return (call.feeds for call in self.calls())

    def calls(self) -> Iterator[Batch]:
        rows, empty = self._rows(), True
        while group := list(itertools.islice(rows, self.per_call)):
            empty = False
            feeds = {port.name: _joined(port, [row[port.name] for row, _ in group]) for port in self.interface.inputs}
            yield Batch(feeds, [label for _, label in group])
        if empty:
            raise DataError("The data is empty. Give at least one sample; a generator can be read only once.")


def _joined(port: Port, samples: list[np.ndarray]) -> np.ndarray:
    if not port.shape or not stacks_samples(port):
        return samples[0]
    if len({sample.shape for sample in samples}) > 1:
        raise DataError(f"Input {port.name!r} takes {port.shape[0]} samples at once, so they must be of one shape.")
    return np.stack(list(itertools.islice(itertools.cycle(samples), port.shape[0] or 1)))


def open_samples(
    source: Any,
    interface: Interface,
    *,
    preprocessing: Mapping[str, Any] | str | None = None,
    limit: int | None = None,
    fit: bool = False,
) -> Samples:
    """`source` is a file, a folder, an array, a mapping of those by input name, or an iterable of samples or batches.

    `fit` crops samples, or pads them with zeros, to the inputs' shapes. The first sample is checked at once.
    """
    if limit is not None and limit < 1:
        raise DataError(f"The number of samples to read must be at least 1, not {limit}.")
    samples = Samples(interface, lambda: itertools.islice(rows(), limit))
    samples.limit = limit
    reader = _Reader(samples, preprocessing, limit, fit)

    def read() -> Iterator[Row]:
        return reader.rows(source, interface.inputs, is_whole_set=True)

    parts = source.values() if isinstance(source, Mapping) else [source]
    one_shot = any(isinstance(part, Iterator) for part in parts)
    rows = _Replay(read()).__iter__ if one_shot else read
    next(iter(samples))
    return samples


class _Replay:
    """Keeps what a one-shot stream has given in a private temporary file, to give it again."""

    def __init__(self, rows: Iterator[Row]) -> None:
        self._rows = rows
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._end = 0
        weakref.finalize(self, self._file.close)

    def __iter__(self) -> Iterator[Row]:
        offset = 0
        while True:
            self._file.seek(offset)
            if offset < self._end:
                row = pickle.load(self._file)
            elif (row := next(self._rows, None)) is None:
                return
            else:
                pickle.dump(row, self._file)
                self._end = self._file.tell()
            offset = self._file.tell()
            yield row


class _Reader:
    def __init__(
        self, samples: Samples, preprocessing: Mapping[str, Any] | str | None, limit: int | None, fit: bool
    ) -> None:
        self.samples = samples
        self.preprocessing = preprocessing
        self.limit = limit
        self.fit = fit
        self._sounds = {port.name: SoundReader(port) for port in samples.interface.inputs}

    def rows(self, source: Any, ports: tuple[Port, ...], is_whole_set: bool = False) -> Iterator[Row]:
        """The rows in a whole set, or in one element of it."""
        if isinstance(source, str | os.PathLike):
            return self._path(Path(source), ports, is_whole_set)
        if isinstance(source, Mapping):
            return self._named(source, ports, is_whole_set)
        if isinstance(source, tuple | list) and len(source) == len(ports) > 1 and all(map(_is_array, source)):
            return self._named({port.name: part for port, part in zip(ports, source, strict=True)}, ports, is_whole_set)
        if _is_labelled(source, is_whole_set):
            return _with_labels(self.rows(source[0], ports, is_whole_set), source[1])
        if _is_array(source) or _is_numbers(source, ports):
            return self._array(source, _only(ports), is_whole_set)
        if callable(source) and not isinstance(source, Iterable):
            return self.rows(source(), ports, is_whole_set)
        return self._iterable(source, ports)

    def _expect(self, count: int) -> None:
        self.samples.expected = min(count, self.limit or count)

    def _array(self, array: Any, port: Port, is_whole_set: bool) -> Iterator[Row]:
        array = array if isinstance(array, StoredArray) else as_array(port, array)
        if is_whole_set and len(array.shape) > len(sample_shape(port) or ()):
            self._expect(array.shape[0])
        return (({port.name: sample}, None) for sample in split_samples(port, array, self.fit))

    def _named(self, parts: Mapping[str, Any], ports: tuple[Port, ...], is_whole_set: bool) -> Iterator[Row]:
        names = [port.name for port in ports]
        label_key = next((key for key in LABEL_KEYS if key in parts and key not in names), None)
        keys = [key for key in parts if key != label_key] or list(parts)
        if len(ports) == len(keys) == 1:
            columns = [parts[keys[0]]]
        elif missing := [name for name in names if name not in parts]:
            raise DataError(
                f"The data has nothing for the input {missing[0]!r}: it holds {', '.join(map(repr, parts))}."
                f"{suggestion(missing[0], map(str, parts))} Key the arrays by the inputs' names: {', '.join(names)}."
            )
        else:
            columns = [parts[name] for name in names]
        rows = self._side_by_side(columns, ports, is_whole_set)
        return _with_labels(rows, parts[label_key]) if label_key and label_key not in keys else rows

    def _side_by_side(self, columns: list[Any], ports: tuple[Port, ...], is_whole_set: bool) -> Iterator[Row]:
        streams = [self.rows(column, (port,), is_whole_set) for column, port in zip(columns, ports, strict=True)]
        last: dict[str, np.ndarray] = {}
        for count, parts in enumerate(itertools.zip_longest(*streams)):
            for port, part in zip(ports, parts, strict=True):
                if part is not None:
                    last = last | part[0]
                elif port.batched or port.name not in last:  # An input without a batch axis may serve all samples.
                    raise DataError(
                        f"The data has {count} samples for input {port.name!r}, but more for another. "
                        "Give every input the same number."
                    )
            yield last, next((part[1] for part in parts if part and part[1] is not None), None)

    def _path(self, path: Path, ports: tuple[Port, ...], is_whole_set: bool) -> Iterator[Row]:
        suffix = path.suffix.lower()
        if path.is_dir():
            yield from self._folder(path, ports)
        elif not path.is_file():
            raise DataError(f"The data {path} does not exist, or is no plain file. Check the path.")
        elif suffix in IMAGE_SUFFIXES:
            yield from self._array(read_image(path, _only(ports), self.preprocessing), ports[0], False)
        elif suffix == ".wav":
            for clip in self._sounds[_only(ports).name].clips(path):
                yield from self._array(clip, ports[0], False)
        else:
            yield from self._named(stored_arrays(path), ports, is_whole_set)

    def _folder(self, path: Path, ports: tuple[Port, ...]) -> Iterator[Row]:
        folder = list_folder(path, self.limit, self.samples.tell)
        self.samples.classes, self.samples.picked = folder.classes, folder.picked
        self._expect(len(folder.files))
        unreadable = []
        for file, label in zip(folder.files, folder.labels, strict=True):
            try:
                yield from ((row, label if own is None else own) for row, own in self._path(file, ports, False))
            except UnreadableImage:
                unreadable.append(file.relative_to(path))
                if len(unreadable) == len(folder.files):
                    raise
            except DataError as error:
                raise DataError(f"{error}" if str(file) in str(error) else f"{file}: {error}") from error
        if unreadable:
            text = f"Passed over {len(unreadable)} image files that cannot be read, such as {unreadable[0]}."
            self.samples.tell(Note(text, "warning"))

    def _iterable(self, source: Any, ports: tuple[Port, ...]) -> Iterator[Row]:
        if not (hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
            raise DataError(
                f"Cannot take samples from a {type(source).__name__}. Give an array, a file, a folder or an iterable."
            )
        try:
            length = len(source)
        except TypeError:  # Also raised by tf.data for a set of unknown or endless length.
            length = None
        # Keras's loaders have a length, but their iteration starts over after it.
        rows = (row for element in itertools.islice(source, length) for row in self.rows(element, ports))
        if length is None and self.limit is None:
            yield from itertools.islice(rows, GENERATOR_LIMIT)
            if next(rows, None) is not None:
                self.samples.tell(
                    Note(f"The data has no length, so only its first {GENERATOR_LIMIT:,} samples were read.")
                )
        else:
            yield from rows


def _only(ports: tuple[Port, ...]) -> Port:
    if len(ports) != 1:
        raise DataError(
            f"The model has {len(ports)} inputs, but the data is for one. "
            f"Give a .npz file or a dict with these keys: {', '.join(port.name for port in ports)}."
        )
    return ports[0]


def _is_array(source: Any) -> bool:
    return hasattr(source, "__array__") or isinstance(source, StoredArray | int | float | complex)


def _is_numbers(source: Any, ports: tuple[Port, ...]) -> bool:
    """Nested lists of plain numbers, no deeper than one sample."""
    depth = 0
    while isinstance(source, list | tuple) and source:
        source, depth = source[0], depth + 1
    return len(ports) == 1 and isinstance(source, int | float) and depth <= len(sample_shape(ports[0]) or ())


def _is_labelled(source: Any, is_whole_set: bool) -> bool:
    """(inputs, labels) or (inputs, labels, weights), as training code has them, rather than two or three samples."""
    if not isinstance(source, tuple | list) or len(source) not in (2, 3):
        return False
    first, second = source[:2]
    if isinstance(first, int | float):
        return False
    if isinstance(source, tuple) and not is_whole_set:
        return True
    return _is_array(second) and (not _is_array(first) or np.ndim(first) > np.ndim(second))


def _with_labels(rows: Iterator[Row], labels: Any) -> Iterator[Row]:
    """Targets that are no class numbers or scores, such as masks or dicts, are passed over."""
    if not _is_array(labels) or len(np.shape(labels) if not isinstance(labels, StoredArray) else labels.shape) > 2:
        yield from rows
        return
    array = labels.read() if isinstance(labels, StoredArray) else np.asarray(labels)
    first = list(itertools.islice(rows, 2))
    if len(first) == 1:
        yield first[0][0], array
        return
    array, count = np.atleast_1d(array), 0
    for count, (row, _) in enumerate(itertools.chain(first, rows), 1):
        if count > len(array):
            raise miscounted_labels(len(array), "more")
        yield row, array[count - 1]
    if 0 < count < len(array):
        raise miscounted_labels(len(array), count)


def miscounted_labels(labels: int, samples: int | str) -> DataError:
    return DataError(f"There are {labels} labels, but {samples} samples. Give one label for each sample.")
