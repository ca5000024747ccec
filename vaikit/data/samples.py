"""Groups the user's samples into the batches that a model's graph is fed, as often as the stages need them."""

import dataclasses
import functools
import itertools
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import numpy as np

from vaikit.errors import DataError
from vaikit.ir.interface import Interface
from vaikit.records import Note
from vaikit.runtime import Arrays, Json
from vaikit.runtime.data.ports import stacks_samples
from vaikit.runtime.data.reader import Sample, SampleReader


class Batch(NamedTuple):
    """A Batch is what one run of the model is fed."""

    feeds: Arrays
    samples: list[Sample]
    size: int
    """A last batch that is not full repeats its samples to reach this."""


@dataclasses.dataclass
class Samples:
    """Gives the feeds of one run of the model after another, as often as it is iterated."""

    interface: Interface
    reader: SampleReader
    read: Callable[[], Iterator[Sample]]
    synthetic: bool = False

    @property
    def notes(self) -> list[Note]:
        return [*map(Note, self.reader.remarks), *(Note(text, "warning") for text in self.reader.warnings)]

    @property
    def expected(self) -> int:
        return self.reader.expected

    @property
    def sample_rate(self) -> int | None:
        return self.reader.sample_rate or next(iter(self.reader.rates), None)

    @property
    def per_call(self) -> int:
        return max((port["shape"][0] or 1 for port in self.reader.ports if stacks_samples(port)), default=1)

    def __iter__(self) -> Iterator[Arrays]:
        return (batch.feeds for batch in self.calls())

    def calls(self) -> Iterator[Batch]:
        samples = self.read()
        while group := list(itertools.islice(samples, self.per_call)):
            feeds = {port["name"]: _joined(port, group) for port in self.reader.ports}
            yield Batch(feeds, group, self.per_call)


def _joined(port: Json, group: list[Sample]) -> np.ndarray:
    arrays = [sample.arrays[port["name"]] for sample in group]
    joined = arrays[0]
    if stacks_samples(port):
        size = port["shape"][0] or 1
        if len({array.shape for array in arrays}) > 1:
            raise DataError(f"Input {port['name']!r} takes {size} samples at once, so they must be of one shape.")
        joined = np.stack(list(itertools.islice(itertools.cycle(arrays), size)))
    return np.stack([joined.real, joined.imag], -1) if joined.dtype.kind == "c" else joined


def open_samples(
    source: Any,
    interface: Interface,
    *,
    preprocessing: Any = None,
    sample_rate: int | None = None,
    limit: int | None = None,
    fit: bool = False,
) -> Samples:
    """Opens anything that a `SampleReader` reads, with that class's options, and checks the first sample at once."""
    if limit is not None and limit < 1:
        raise DataError(f"The number of samples to read must be at least 1, not {limit}.")
    ports = [dataclasses.asdict(port) for port in interface.inputs]
    reader = SampleReader(ports, preprocessing, sample_rate, limit, fit)

    def read() -> Iterator[Sample]:
        return itertools.islice(reader.read(source), limit)

    samples = Samples(interface, reader, read)
    if is_one_shot(source):
        samples.read = functools.partial(_replay, read(), file := tempfile.TemporaryFile())  # noqa: SIM115
        weakref.finalize(samples.read, file.close)
    if next(iter(samples), None) is None:
        raise DataError("The data is empty. Give at least one sample; a generator can be read only once.")
    return samples


def is_one_shot(source: Any) -> bool:
    """Tells whether the data is, or holds, a generator."""
    return any(isinstance(part, Iterator) for part in (source.values() if isinstance(source, Mapping) else [source]))


def _replay(samples: Iterator[Sample], file: IO[bytes]) -> Iterator[Sample]:
    """Yields what a one-shot stream has given so far from a private file, and then adds to the file as it reads on."""
    offset = 0
    while True:
        if offset == file.seek(0, os.SEEK_END):
            if (sample := next(samples, None)) is None:
                return
            pickle.dump(sample, file)
        file.seek(offset)
        sample, offset = pickle.load(file), file.tell()
        yield sample
