"""Reads class labels as people keep them, from arrays and from tables of text, and gives them to the samples."""

import csv
import dataclasses
import io
import itertools
import operator
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer
import numpy as np

from vaikit.data.samples import Samples
from vaikit.errors import DataError
from vaikit.runtime.data.arrays import stored_arrays
from vaikit.runtime.data.folders import kind_of
from vaikit.runtime.data.ports import LABEL_KEYS, to_numpy
from vaikit.runtime.data.reader import Sample, paired

_LABEL_HEADER = re.compile(r"(true_?)?(labels?|class(es)?|targets?|category|y|gt)(_?(id|idx|index|number))?")
_NAME_HEADER = re.compile(r"file|image|img|picture|photo|path|clip|sample|^(name|id)$")
# A spreadsheet's errors, such as #N/A and #REF!, stand where a label should, and are no comments.
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "cp1252", "latin_1"]
_FORMS = "Give a class number on each line, in the data's order, or a file's name and its class number."


def read_text(path: Path) -> str:
    try:
        # Among all code pages, a short file of UTF-8 is often taken for another.
        text = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1).best()
    except OSError as error:
        raise DataError(f"Cannot read the labels {path}: {error.strerror}.") from error
    if text is None:
        raise DataError(f"{path} is no text, or is damaged. Save the labels as plain text in UTF-8.")
    return str(text)


def relabelled(samples: Samples, label_of: Callable[[Sample], Any]) -> Samples:
    return dataclasses.replace(samples, read=lambda: (each._replace(label=label_of(each)) for each in samples.read()))


def with_labels(samples: Samples, source: Any) -> Samples:
    """Gives the samples the labels in `source`: by file name, or one for each sample or for each file of a folder."""
    labels, folder = _read_labels(source), samples.reader.folder
    if isinstance(labels, dict):
        return relabelled(samples, by_file_name(labels.items(), samples, source))
    if folder and len(labels) == len(folder.files):
        of_file = dict[Path | None, Any](zip(folder.files, labels, strict=True))
        return relabelled(samples, lambda sample: of_file[sample.file])
    if folder and (samples.expected < len(folder.files) or folder.kind == "image"):
        raise DataError(f"There are {len(labels)} labels, but {len(folder.files)} files. Give one label for each.")
    return dataclasses.replace(samples, read=lambda: paired(samples.read(), labels, samples.reader.limit))


def by_file_name(entries: Iterable[tuple[str, Any]], samples: Samples, source: Any) -> Callable[[Sample], Any]:
    """Finds a sample's label by its file's name, with or without its suffix and any of the folders above it."""
    by_name = defaultdict(list)
    for name, label in entries:
        parts = _path_parts(str(name))
        by_name[parts[-1].lower()].append((parts, label))

    def label_of(sample: Sample) -> Any:
        if (file := sample.file) is None:
            raise DataError("The labels go by file name, but the data is no folder of files. Give them in order.")
        own = _path_parts(str(file.absolute()))[::-1]
        ranked = defaultdict(list)
        for parts, label in by_name.get(own[0].lower()) or by_name.get(Path(own[0]).stem.lower()) or ():
            shared = itertools.takewhile(bool, map(operator.eq, parts[::-1][1:], own[1:]))
            ranked[sum(shared), parts[-1] == own[0]].append(label)
        best = ranked[max(ranked)] if ranked else [None]
        if len(best) > 1:
            raise DataError(f"Several labels fit {file}. Name each file with its sub-folder.")
        return best[0]

    files = samples.reader.folder.files if samples.reader.folder else [next(samples.read()).file]
    if all(label_of(Sample({}, file=file)) is None for file in files):
        origin = source if isinstance(source, str | os.PathLike) else "the labels"
        raise DataError(f"None of the data's files, such as {files[0]}, is named in {origin}. Check that they belong.")
    return label_of


def _path_parts(path: str) -> list[str]:
    """Splits a path of any system. macOS keeps accents as separate characters, and web pages have hard spaces."""
    return unicodedata.normalize("NFKC", path).replace("\\", "/").split("/")


def _read_labels(source: Any) -> Any:
    if isinstance(source, dict | list | tuple):
        return source
    if not isinstance(source, str | os.PathLike):
        return np.atleast_1d(to_numpy(source))
    path = Path(source)
    if kind_of(path) != "array":
        return _read_table(path)
    arrays = stored_arrays(path)
    name = next((key for key in LABEL_KEYS if key in arrays), None)
    if name is None and len(arrays) > 1:
        raise DataError(f"{path} holds {', '.join(arrays)}. Name the array of labels 'labels'.")
    return np.atleast_1d(arrays[name or next(iter(arrays))].read())


def _class_in(cell: str) -> int | None:
    """Spreadsheets and numpy.savetxt write whole numbers as 3.0, 3,00 and 3.0e+00. But 3,000 is ambiguous."""
    if re.fullmatch(r"[-+]?\d{1,9}([.,]0{1,2})?", cell):
        return int(re.split("[.,]", cell)[0])
    is_scientific = re.fullmatch(r"-?\d(\.\d+)?[eE][-+]?\d\d?", cell) and float(cell).is_integer()
    return int(float(cell)) if is_scientific else None


def _rows(text: str) -> list[tuple[int, list[str]]]:
    """Splits lines into cells, at the separator that most lines have."""
    lines = [(number, line.strip()) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line.strip(',;|" \t') and not _COMMENT.match(line)]
    separator = next((mark for mark in "\t;|," if sum(mark in line for _, line in lines) > len(lines) / 2), None)
    rows = []
    for number, line in lines:
        if separator:
            cells = next(csv.reader(io.StringIO(line), delimiter=separator, skipinitialspace=True))
        else:  # A file's name may have spaces in it.
            cells = line.split(None, 1) if line.split()[0].isdecimal() and kind_of(Path(line)) else line.rsplit(None, 1)
        rows.append((number, [cell.strip().strip('"') for cell in cells]))
    return rows


def _read_table(path: Path) -> list[int] | dict[str, int]:
    try:
        rows = _rows(read_text(path))
    except csv.Error as error:
        raise DataError(f"{path} is no table of labels ({error}). {_FORMS}") from error
    # Titles and a header come before the first row that has a number and is as wide as the rest.
    widths = [len(cells) for _, cells in rows]
    width = max(widths, key=widths.count, default=0)
    has_class = [len(cells) == width and any(_class_in(cell) is not None for cell in cells) for _, cells in rows]
    if True not in has_class:
        ending = f": it ends in {' '.join(rows[-1][1])[:60]!r}" if rows else ""
        raise DataError(f"{path} holds no class numbers{ending}. {_FORMS}")
    start = has_class.index(True)
    titles = [[re.sub(r"\W+", "_", cell.lower()) for cell in cells] for _, cells in rows[:start]]
    # Whatever follows a row that heads a column of labels is data, even if it is no number.
    for place, title in enumerate(titles):
        if len(title) == width and any(map(_LABEL_HEADER.fullmatch, title)):
            start = place + 1
            break
    for number, cells in rows[:start]:
        if any(kind_of(Path(cell)) for cell in cells[:2] if " " not in cell):
            raise DataError(f"Line {number} of {path} has no class number. {_FORMS}")
    header = titles[start - 1] if start else []
    label_column, name_column = _columns(path, header if len(header) == width else [], rows[has_class.index(True)][1])
    listed, named = [], dict[str, int]()
    for number, cells in rows[start:]:
        cells += [""] * (width - len(cells))
        if start and cells == rows[start - 1][1]:  # Files that were joined repeat their header.
            continue
        if (label := _class_in(cells[label_column])) is None or any(cells[width:]):
            raise DataError(f"Line {number} of {path} is {' '.join(cells)[:60]!r}, with no one class number. {_FORMS}")
        listed.append(label)
        if name_column is not None and named.setdefault(cells[name_column], label) != label:
            raise DataError(f"Line {number} of {path} gives {cells[name_column]!r} a second class. Remove one.")
    return listed if name_column is None else named


def _columns(path: Path, header: Sequence[str], first: Sequence[str]) -> tuple[int, int | None]:
    """Finds the column of the class numbers, and that of the files' names if there is one."""
    numeric = [index for index, cell in enumerate(first) if _class_in(cell) is not None]
    labels = [index for index in numeric if header and _LABEL_HEADER.fullmatch(header[index])] or numeric
    if len(labels) > 1:
        raise DataError(f"{path} has several columns of numbers. Head that of the classes 'label'.")
    others = [index for index, cell in enumerate(first) if cell and index != labels[0]]
    names = [index for index in others if kind_of(Path(first[index]))]
    # Names may lack their suffix, and may then be numbers. Under a header, the heading must say that they are names.
    names = names or [index for index in others if not header or _NAME_HEADER.search(header[index])]
    return labels[0], next(iter(names), None)
