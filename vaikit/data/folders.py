"""Folders of images, of WAV files or of arrays, with sub-folders as classes."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vaikit.data.files import find_files, read_wav
from vaikit.data.ports import sample_shape, shape_text
from vaikit.errors import DataError
from vaikit.ir.interface import Port
from vaikit.records import Note
from vaikit.runtime import IMAGE_SUFFIXES, PREPROCESSING, InputError, load_image

ARRAY_SUFFIXES = {".npy", ".npz"}
_KINDS = {"image": IMAGE_SUFFIXES, "WAV": {".wav"}, "array": ARRAY_SUFFIXES}


class UnreadableImage(DataError):
    """A file is named like an image, but is damaged or is something else."""


@dataclass(frozen=True)
class Folder:
    files: list[Path]
    labels: list[int | None]
    classes: int
    picked: np.ndarray
    """For each of the folder's files of that kind, whether it is among `files`."""


def list_folder(folder: Path, limit: int | None, tell: Callable[[Note], None]) -> Folder:
    """The files of the commonest kind. A limit takes them from all over the folder, and so from every class."""
    everything = find_files(folder)
    by_kind = {kind: [file for file in everything if file.suffix.lower() in ends] for kind, ends in _KINDS.items()}
    kind = max(by_kind, key=lambda kind: len(by_kind[kind]))
    files = by_kind[kind]
    if not files:
        raise DataError(
            f"The folder {folder} holds no images, WAV files or NumPy arrays ({len(everything)} other files). "
            "Name the folder that holds the samples."
        )
    if len(files) < len(everything):
        others = len(everything) - len(files)
        tell(Note(f"Read the {len(files)} {kind} files in {folder.resolve().name}/, and passed over {others} others."))
    parents = {file: file.relative_to(folder).parts[:-1][:1] for file in files}
    names = sorted({parent[0] for parent in parents.values() if parent}) if all(parents.values()) else []
    numbered = all(name.isdecimal() for name in names)
    classes = {name: int(name) if numbered else index for index, name in enumerate(names)}
    count = min(limit or len(files), len(files))
    picked = np.isin(np.arange(len(files)), np.arange(count) * len(files) // count)
    files = list(itertools.compress(files, picked))
    labels = [classes[parents[file][0]] if len(classes) > 1 else None for file in files]
    return Folder(files, labels, 0 if numbered else len(classes), picked)


def read_image(path: Path, port: Port, preprocessing: Mapping[str, Any] | str | None) -> np.ndarray:
    if isinstance(preprocessing, str):
        preprocessing = PREPROCESSING.get(preprocessing)
    if preprocessing is None:
        raise DataError(
            "Image files need the preprocessing that the model was trained with. "
            f"Give --preprocess with one of: {', '.join(PREPROCESSING)}."
        )
    try:
        return load_image(path, preprocessing, sample_shape(port) or ())
    except InputError as error:
        # The runner gives a cause only where Pillow failed on the file.
        raise (UnreadableImage if error.__cause__ else DataError)(f"{error}") from error


class SoundReader:
    """Cuts WAV files into the clips that one input takes."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self._first: tuple[Path, int] | None = None

    def clips(self, path: Path) -> Iterator[np.ndarray]:
        """Consecutive clips. A file that is too short for one is padded with silence."""
        frames, rate = read_wav(path)
        first_path, first_rate = self._first = self._first or (path, rate)
        if rate != first_rate:
            raise DataError(
                f"{path} is sampled at {rate} Hz and {first_path} at {first_rate} Hz. "
                "Resample the files to the rate that the model was trained on."
            )
        shape = list(sample_shape(self.port) or [None])
        sizes = [size for size in shape if size != 1]
        stereo = len(sizes) == 2 and 2 in sizes
        if len(sizes) != 1 + stereo:
            raise DataError(
                f"Input {self.port.name!r} takes {shape_text(shape)}, which is no waveform. "
                "Compute the model's features from the WAV files and give them as arrays."
            )
        if not (stereo and frames.shape[1] == 2):
            frames = frames.mean(1, keepdims=True).repeat(1 + stereo, 1)
        if np.dtype(self.port.dtype).kind == "i":
            frames = np.clip(np.rint(frames * 2**15), -(2**15), 2**15 - 1)
        length = len(frames) if None in sizes else math.prod(size or 1 for size in sizes) // (1 + stereo)
        frames = np.pad(frames, ((0, max(0, length - len(frames))), (0, 0)))
        for start in range(0, len(frames) - length + 1, length):
            clip = frames[start : start + length]
            yield (clip.T if stereo and sizes[0] == 2 else clip).reshape([size or -1 for size in shape])
