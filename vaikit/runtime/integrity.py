"""This module finds damaged files before they give wrong numbers, or make AMD's reader abort the process."""

from __future__ import annotations

import hashlib
import warnings
from pathlib import Path

from .errors import DeploymentError
from .manifest import SELFTEST, Json
from .messages import DeploymentWarning

SEAL_LENGTH = 64
"""An xmodel that vaikit compiled ends with this many hexadecimal digits, the SHA-256 of all that comes before."""


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def seal_of(data: bytes) -> bytes:
    """Returns the digits that these bytes of an xmodel must end with."""
    return hashlib.sha256(memoryview(data)[:-SEAL_LENGTH]).hexdigest().encode()


def check_files(folder: Path, manifest: Json) -> bool:
    """Refuses a damaged xmodel, warns of other weights that have changed, and tells if the xmodel was replaced."""
    for name, digest in manifest["files"].items():
        # A bound function's file is the user's to edit, and a file that is missing is named by whatever needs it.
        path = folder / name
        is_weights = path.parent == folder and path.suffix in (".onnx", ".npz") and name != SELFTEST
        if is_weights and path.is_file() and file_digest(path) != digest:
            text = f"{path} has changed since it was compiled. Copy it again."
            warnings.warn(text, DeploymentWarning, stacklevel=4)
    if not manifest["xmodel"]:
        return False
    path = folder / manifest["xmodel"]
    try:
        if file_digest(path) == manifest["files"].get(manifest["xmodel"]):
            return False
    except OSError as error:
        raise DeploymentError(f"Cannot read {path}: {error.strerror}. Copy the whole deployment folder.") from error
    data = path.read_bytes()
    if not data.endswith(seal_of(data)):
        text = (
            f"{path} is damaged: it is neither the file that was compiled nor one that vaikit rebuilt. "
            "Copy it again, or compile again."
        )
        if manifest["format"] > 1:
            raise DeploymentError(text)
        # The xmodels that were rebuilt for format 1 have no seal.
        warnings.warn(text, DeploymentWarning, stacklevel=4)
    return True
