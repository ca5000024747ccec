"""Tells a model's format from its content, and explains the files that hold no model that vaikit reads."""

import enum
import os
import zipfile
from pathlib import Path
from typing import BinaryIO

from vaikit.errors import ModelError
from vaikit.ir.limits import check_file_size


class Format(enum.StrEnum):
    KERAS = "keras"
    SAVED_MODEL = "saved_model"
    GRAPH_DEF = "graph_def"
    ONNX = "onnx"
    PYTORCH = "pytorch"
    XMODEL = "xmodel"


_READABLE = "a Keras model (.h5, .keras), a SavedModel, a frozen GraphDef, ONNX, a .pt2 file or an xmodel"
_MODEL_SUFFIXES = (".h5", ".hdf5", ".keras", ".onnx", ".pb", ".pt2", ".xmodel")
_HDF5 = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 4096
_FIELDS_EXAMINED = 64
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_GRAPH_DEF_FIELDS = {(1, _BYTES), (2, _BYTES), (3, _VARINT), (4, _BYTES), (5, _BYTES)}
_XMODEL_FIELDS = {(5, _BYTES), (10, _BYTES), (11, _BYTES), (101, _BYTES)}
_SCHEMA_VERSION_1 = b"\x08\x01"  # Starts a SavedModel, where ONNX has its IR version.
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # Ends the index of a TensorFlow checkpoint.

_PYTORCH = (
    "a PyTorch file or another pickle. Loading one runs code, so vaikit never does. Pass the nn.Module to "
    "vaikit.compile, or give the file that torch.export.save or torch.onnx.export writes"
)
_CHECKPOINT = (
    "a TensorFlow checkpoint, which holds weights but no model. Build the model, restore the checkpoint, and save "
    "it with model.save or tf.saved_model.save"
)
_UNPACK = "an archive. Unpack it, and give the model inside"
_CUT_SHORT = "cut short or damaged. Copy or download it again"

# Offset, the bytes found there, and what such a file is.
_FOREIGN_SIGNATURES = (
    (0, b"version https://git-lfs", "a Git LFS pointer, not the model itself. Run `git lfs pull` in its repository"),
    (0, b"/annex/objects/", "a git-annex pointer, not the model itself. Run `git annex get` on it"),
    (4, b"TFL3", "a TensorFlow Lite model. Give the Keras model or SavedModel that it was converted from"),
    (4, b"ORTM", "in onnxruntime's .ort format. Give the .onnx file that it was converted from"),
    *((0, bytes([0x80, protocol]), _PYTORCH) for protocol in (2, 3, 4, 5)),
    (8, b'{"', "a safetensors file, which holds weights but no model. Load them into the model, and export it to ONNX"),
    (0, b"model_checkpoint_path", _CHECKPOINT),
    (0, b"\x93NUMPY", "a NumPy array, not a model. Data goes after --calib"),
    (0, b"\x7fELF", "a program or a DPU kernel from before Vitis AI 1.3. Give the model that it was compiled from"),
    *((0, magic, _UNPACK) for magic in (b"\x1f\x8b", b"\xfd7zXZ", b"BZh", b"7z\xbc\xaf", b"Rar!")),
    (257, b"ustar", _UNPACK),
)


def detect_format(path: str | os.PathLike[str]) -> Format:
    """Raises ModelError, with the cause and the remedy, for anything that vaikit does not read."""
    path = Path(path)
    try:
        if path.is_dir():
            return _folder_format(path)
        if not path.exists():
            if Path(f"{path}.index").exists():
                raise _refusal(path, _CHECKPOINT)
            raise ModelError(f"{path} does not exist. Check the path.")
        if not path.is_file():
            raise _refusal(path, "not a regular file. Save the model to a file, and give that")
        check_file_size(path)
        with path.open("rb") as file:
            return _file_format(path, file)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


def _refusal(path: Path, what: str) -> ModelError:
    return ModelError(f"{path} is {what}.")


def _folder_format(folder: Path) -> Format:
    names = sorted(entry.name for entry in folder.iterdir())
    if "saved_model.pb" in names:
        detect_format(folder / "saved_model.pb")  # It may be empty, cut short or a pointer.
        return Format.SAVED_MODEL
    if "saved_model.pbtxt" in names:
        return Format.SAVED_MODEL
    if "config.json" in names and "model.weights.h5" in names:
        return Format.KERAS
    models = [name for name in names if name.lower().endswith(_MODEL_SUFFIXES)]
    models += [name for name in names if os.path.exists(folder / name / "saved_model.pb")]
    if models:
        raise _refusal(folder, f"a folder, but not a SavedModel. Give a model inside it: {', '.join(models[:5])}")
    if "checkpoint" in names or any(name.endswith(".index") for name in names):
        raise _refusal(folder, _CHECKPOINT)
    raise _refusal(folder, f"a folder with no saved_model.pb. Give {_READABLE}")


def _file_format(path: Path, file: BinaryIO) -> Format:
    head = file.read(_HEAD_BYTES)
    if not head:
        raise _refusal(path, "empty. Save, copy or download it again")
    if any(head.startswith(_HDF5, offset) for offset in (0, 512, 1024, 2048)):
        return Format.KERAS
    if head.startswith(b"PK"):
        return _zip_format(path)
    size = file.seek(0, os.SEEK_END)
    file.seek(max(size - len(_TABLE_MAGIC), 0))
    if file.read() == _TABLE_MAGIC or ".data-0000" in path.name:
        raise _refusal(path, _CHECKPOINT)
    for offset, signature, what in _FOREIGN_SIGNATURES:
        if head.startswith(signature, offset):
            raise _refusal(path, what)
    if all(byte >= 32 or byte in b"\t\r\n" for byte in head):
        return _text_format(path, head)
    return _protobuf_format(path, head, file, size)


def _zip_format(path: Path) -> Format:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise _refusal(path, f"a zip archive, as .keras files are, but it is {_CUT_SHORT}") from error
    if "config.json" in names:
        return Format.KERAS
    if any(name.rpartition("/")[2] in ("archive_format", "serialized_exported_program.json") for name in names):
        return Format.PYTORCH
    if any(name.endswith("data.pkl") for name in names):
        raise _refusal(path, _PYTORCH)
    if names and all(name.endswith(".npy") for name in names):
        raise _refusal(path, "a set of NumPy arrays, not a model. Data goes after --calib")
    raise _refusal(path, _UNPACK)


def _text_format(path: Path, head: bytes) -> Format:
    lines = head.decode("utf-8-sig", errors="replace").splitlines()
    text = "".join("".join(line.split()) for line in lines if not line.startswith("#"))
    if text.startswith(("node{", "node:{")):
        return Format.GRAPH_DEF
    if text.startswith("saved_model_schema_version"):
        return Format.SAVED_MODEL
    if text.startswith("<"):
        raise _refusal(path, "a web page or XML, not a model. If it was downloaded, use the link to the raw file")
    if text.startswith("{") and "class_name" in text:
        raise _refusal(path, "a Keras architecture with no weights. Load both in Keras, and call model.save")
    if "layer{" in text or "layers{" in text or text.startswith("[net]"):
        raise _refusal(path, "a Caffe or Darknet description. Convert the model to ONNX")
    raise _refusal(path, f"a text file, not a model. Give {_READABLE}")


def _protobuf_format(path: Path, head: bytes, file: BinaryIO, size: int) -> Format:
    """The four protobuf formats differ in the numbers and wire types of their top-level fields."""
    seen, end = _first_fields(file, size)
    if (1, _VARINT) in seen and (7, _BYTES) in seen:
        found = Format.ONNX
    elif seen == {(1, _VARINT), (2, _BYTES)} and head.startswith(_SCHEMA_VERSION_1):
        found = Format.SAVED_MODEL
    elif (1, _BYTES) in seen and seen & _XMODEL_FIELDS:
        found = Format.XMODEL
    elif (1, _BYTES) in seen and seen <= _GRAPH_DEF_FIELDS and path.suffix != ".meta":
        found = Format.GRAPH_DEF
    elif path.suffix == ".meta":
        raise _refusal(path, _CHECKPOINT)
    else:
        raise _refusal(path, f"not a model that vaikit reads, or it is damaged. Give {_READABLE}")
    if end > size:
        raise _refusal(path, _CUT_SHORT)
    return found


def _first_fields(file: BinaryIO, size: int) -> tuple[set[tuple[int, int]], int]:
    """Returns the numbers and wire types of a message's first fields, and their end, without reading their content."""
    seen, end = set(), 0
    for _ in range(_FIELDS_EXAMINED):
        if end >= size:
            break
        file.seek(end)
        number, wire_type = divmod(_varint(file), 8)
        if wire_type == _VARINT:
            _varint(file)
        length = _varint(file) if wire_type == _BYTES else {_FIXED64: 8, _FIXED32: 4}.get(wire_type, 0)
        seen.add((number, wire_type))
        end = file.tell() + length
    return seen, end


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1))
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value
