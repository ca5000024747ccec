"""Reads HDF5 while staying inside the file: no links, no external storage and no filter plug-ins."""

import itertools
import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from vaikit.errors import ModelError
from vaikit.frontends.keras.network import Weight
from vaikit.ir.limits import check_nesting, check_tensor_size

_BUILT_IN_FILTERS = (h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF)
_LARGEST_COMPRESSION = 1100
_HEAP = b"GCOL\x01\0\0\0"
_HEAP_ENTRY = struct.Struct("<H6xQ")  # An index and a size. The heap's header has its size in the same place.


def open_file(path: Path) -> h5py.File:
    _check_heaps(path)
    return h5py.File(path, "r", locking=False)


def _check_heaps(path: Path) -> None:
    """Strings lie in heaps, and the HDF5 library loops for ever on a heap entry that takes no room."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        start = content.find(_HEAP)
        while start >= 0:
            end, entry = start + _HEAP_ENTRY.unpack_from(content, start)[1], start + _HEAP_ENTRY.size
            while entry + _HEAP_ENTRY.size <= min(end, len(content)):
                index, size = _HEAP_ENTRY.unpack_from(content, entry)
                room = _HEAP_ENTRY.size + (size + 7) // 8 * 8 if index else size  # Entry 0 is the free space.
                if not 0 < room <= end - entry:
                    raise ValueError(f"the heap entry at byte {entry} has the size {size}")
                entry += room
            start = content.find(_HEAP, entry)


def member(group: h5py.Group, path: str) -> Any:
    """Returns the group or dataset at `path`, or None."""
    found = group
    for name in filter(None, path.split("/")):
        link = found.get(name, getlink=True) if isinstance(found, h5py.Group) else None
        if link is None:
            return None
        if not isinstance(link, h5py.HardLink):
            raise _points_elsewhere(path)
        found = found[name]
    return found


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def names(group: h5py.Group, attribute: str) -> list[str]:
    """Keras splits a long list over numbered attributes."""
    numbered = itertools.takewhile(lambda part: part in group.attrs, (f"{attribute}{n}" for n in itertools.count()))
    parts = [attribute] if attribute in group.attrs else numbered
    return [text(name) for part in parts for name in group.attrs[part]]


def weight(group: h5py.Group, path: str) -> Weight:
    return Weight(path, lambda: _read(member(group, path), path))


def dataset_paths(group: h5py.Group) -> Iterator[str]:
    """Yields the path of every dataset. A group that is linked twice could hold itself, so it is refused."""
    seen = set()

    def visit(parent: h5py.Group, prefix: str) -> Iterator[str]:
        check_nesting(prefix.count("/") // 2)
        if parent.id in seen:
            raise _points_elsewhere(prefix)
        seen.add(parent.id)
        for name in parent:
            child = member(parent, name)
            if isinstance(child, h5py.Group):
                yield from visit(child, f"{prefix}{name}/")
            else:
                yield prefix + name

    return visit(group, "")


def _read(dataset: Any, path: str) -> np.ndarray:
    if not isinstance(dataset, h5py.Dataset) or dataset.shape is None:
        raise ModelError(f"Weight {path!r} is missing. The file is damaged: save the model again.")
    layout = dataset.id.get_create_plist()
    filters = [layout.get_filter(index)[0] for index in range(layout.get_nfilters())]
    if layout.get_external_count() or dataset.is_virtual or not set(filters) <= set(_BUILT_IN_FILTERS):
        raise _points_elsewhere(path)
    check_tensor_size(f"Weight {path!r}", dataset.shape)
    stored_bytes = min(dataset.id.get_storage_size(), dataset.file.id.get_filesize())
    if dataset.nbytes > stored_bytes * (_LARGEST_COMPRESSION if filters else 1):
        raise ModelError(f"Weight {path!r} was not written in full. The file is damaged: save the model again.")
    array = np.asarray(dataset[()])
    if array.dtype.kind == "V" and array.dtype.itemsize == 2:  # bfloat16, which HDF5 lacks.
        return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if array.dtype.kind not in "fiub":
        raise ModelError(f"Weight {path!r} does not hold numbers. The file is damaged: save the model again.")
    return array


def _points_elsewhere(path: str) -> ModelError:
    return ModelError(
        f"{path!r} in this HDF5 file is a link, or needs another file or a plug-in. Keras writes no such thing and "
        "vaikit does not follow it. If you trust the file, load it in Keras and save it again."
    )
