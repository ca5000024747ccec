"""Opens .h5 files, .keras archives and unzipped .keras folders."""

import contextlib
import json
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vaikit.errors import ModelError
from vaikit.frontends.explanations import NONSENSE, explained
from vaikit.frontends.keras import hdf5
from vaikit.frontends.keras.config import parse_layer
from vaikit.frontends.keras.network import KerasLayer
from vaikit.frontends.keras.weights import attach_archive_weights, attach_h5_weights
from vaikit.ir.limits import MAX_FILE_BYTES

# What h5py, zipfile, json and our own parsing raise for content that is not as Keras writes it.
MALFORMED = (*NONSENSE, EOFError, OSError, RuntimeError, struct.error, zipfile.BadZipFile, zlib.error)

_CONFIG, _METADATA, _WEIGHTS = "config.json", "metadata.json", "model.weights.h5"
_MAX_JSON_BYTES = 2**27


@contextlib.contextmanager
def open_model(path: Path) -> Iterator[KerasLayer]:
    """Weights are read when they are used, so they can be used only while the file is open."""
    with contextlib.ExitStack() as files:
        with explained(f"{path} is cut short or damaged", "Copy, download or save it again.", MALFORMED):
            model = _read_archive(path, files) if _is_archive(path) else _read_h5(path, files)
        yield model


def _is_archive(path: Path) -> bool:
    """HDF5 would take an archive for its own whenever the weights inside happen to start at a power of two."""
    if path.is_dir():
        return True
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _read_h5(path: Path, files: contextlib.ExitStack) -> KerasLayer:
    file = files.enter_context(hdf5.open_file(path))
    if "model_config" not in file.attrs:
        holds_weights = "layer_names" in file.attrs or any(key in file for key in ("layers", "vars", "model_weights"))
        if not holds_weights:
            raise ModelError(f"{path} is an HDF5 file, but holds no Keras model. Give a file that model.save wrote.")
        raise ModelError(
            f"{path} holds only weights, with no architecture: save_weights wrote it. Build the model, call "
            "load_weights, then model.save('model.keras'); or pass the model itself to vaikit.compile."
        )
    weights = hdf5.member(file, "model_weights")
    attributes = {**weights.attrs, **file.attrs}
    if hdf5.text(attributes.get("backend")) in ("theano", "cntk"):
        raise ModelError(
            f"{path} was saved with Theano or CNTK, whose convolutions differ. Load it in Keras 2.2 with the "
            "TensorFlow backend, which converts them, and save it again."
        )
    version = hdf5.text(attributes.get("keras_version", "1"))
    model = _parse(path, json.loads(hdf5.text(file.attrs["model_config"])), version)
    attach_h5_weights(model, weights)
    return model


def _read_archive(path: Path, files: contextlib.ExitStack) -> KerasLayer:
    folder = path
    if path.is_file():
        folder = Path(files.enter_context(tempfile.TemporaryDirectory(prefix="vaikit-")))
        _unpack(path, folder)
    if not (folder / _WEIGHTS).is_file():
        raise ModelError(
            f"{path} has no {_WEIGHTS}, so it holds no weights that vaikit reads. Save it with model.save."
        )
    version = _json(folder / _METADATA)["keras_version"] if (folder / _METADATA).exists() else "3"
    model = _parse(path, _json(folder / _CONFIG), version)
    attach_archive_weights(model, files.enter_context(hdf5.open_file(folder / _WEIGHTS)))
    return model


def _unpack(path: Path, folder: Path) -> None:
    """Only three fixed names are unpacked, so the archive has no say in where anything is written."""
    with zipfile.ZipFile(path) as archive:
        for name, limit in ((_CONFIG, _MAX_JSON_BYTES), (_METADATA, _MAX_JSON_BYTES), (_WEIGHTS, MAX_FILE_BYTES)):
            if name not in archive.namelist():
                continue
            if archive.getinfo(name).file_size > limit:
                raise ModelError(
                    f"{name} in {path} unpacks to over {limit >> 20} MiB, vaikit's limit. Split the model."
                )
            with archive.open(name) as packed, (folder / name).open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked)


def _json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _parse(path: Path, description: Any, version: str) -> KerasLayer:
    major = int(version.partition(".")[0])
    if major not in (2, 3):
        raise ModelError(
            f"{path} was written by Keras {version}, and vaikit reads Keras 2 and 3. Load it in one of those, and "
            "save it again."
        )
    model = parse_layer(description, major)
    for layer in model.walk():
        layer.before_3_4 = version.startswith(("3.0.", "3.1.", "3.2.", "3.3."))
    return model
