"""Reads and writes manifest.json on a host, which checks it against the schema before the runtime trusts it."""

import json
from pathlib import Path

import msgspec

from vaikit import runtime
from vaikit.deployment.schema import AnyManifest, Manifest, PreprocessingEntry
from vaikit.errors import DeploymentError
from vaikit.runtime import Json
from vaikit.runtime.integrity import file_digest
from vaikit.runtime.manifest import nested_steps
from vaikit.xmodel.names import without_suffix

_MAX_BYTES = 64 << 20


def read_manifest(folder: Path) -> Json:
    """Reads a folder's manifest and checks it."""
    path = folder / runtime.MANIFEST
    if folder.is_file():
        raise DeploymentError(f"{folder} is a file. Name the folder that `vaikit compile` wrote.")
    if path.exists() and not (path.is_file() and path.stat().st_size <= _MAX_BYTES):
        raise DeploymentError(f"{path} is no manifest. Compile again.")
    manifest = runtime.read_manifest(folder)
    if problem := _problem(manifest, Manifest):
        raise DeploymentError(f"{path} is damaged: {problem}. Copy the folder again, or compile again.")
    return manifest


def write_manifest(folder: Path, contents: Json) -> None:
    """Write the manifest last: it lists every other file with its SHA-256."""
    manifest = {"format": runtime.FORMAT, "producer": "vaikit", **contents, "files": digests_of(folder)}
    (folder / runtime.MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    read_manifest(folder)


def digests_of(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): file_digest(path) for path in paths}


def xmodel_names(variant: Json) -> dict[tuple[str, str], str]:
    """Returns what the xmodel calls each (step, value)."""
    return {
        (step["name"], tensor["value"]): without_suffix(tensor["name"])
        for step in nested_steps(variant["steps"])
        if step["kind"] == "dpu"
        for tensor in (*step["tensors_in"], *step["tensors_out"])
    }


def preprocessing_problem(preprocessing: Json) -> str | None:
    return _problem(preprocessing, PreprocessingEntry)


def listed_files(folder: Path) -> dict[str, str] | None:
    """Returns the digests of the files that any version of vaikit wrote to a folder, or None for another folder."""
    try:
        manifest = json.loads((folder / runtime.MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return None if _problem(manifest, AnyManifest) else manifest["files"]


def changed_files(folder: Path, manifest: Json) -> list[str]:
    """Names the listed files that are missing or differ from what was written."""
    return [
        name
        for name, digest in manifest["files"].items()
        if not (folder / name).is_file() or file_digest(folder / name) != digest
    ]


def _problem(value: Json, schema: type) -> str | None:
    try:
        msgspec.convert(value, schema)
    except (msgspec.ValidationError, UnicodeError) as error:
        return str(error)
    return None
