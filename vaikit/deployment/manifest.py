"""What manifest.json holds. The board's runner trusts it; a host checks it before use."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vaikit import runtime
from vaikit.errors import DeploymentError
from vaikit.runtime import Json

PRODUCER = "vaikit"
_MAX_ELEMENTS = 2**31
_MAX_BYTES = 64 << 20
_DTYPE = re.compile(r"bool|object|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


@dataclass(frozen=True)
class _Value:
    description: str
    accepts: Callable[[Any], object]


@dataclass(frozen=True)
class _OrNull:
    schema: Any


@dataclass(frozen=True)
class _MappingOf:
    schema: Any


@dataclass(frozen=True)
class _ByKind:
    schemas: dict[str, Any]


def _whole(low: int, high: int) -> _Value:
    return _Value(f"a whole number from {low} to {high}", lambda value: type(value) is int and low <= value <= high)


def _one_of(*choices: str) -> _Value:
    return _Value(f"one of {', '.join(choices)}", lambda value: value in choices)


def _is_shape(value: Any, *, static: bool) -> bool:
    if not isinstance(value, list) or len(value) > 32:
        return False
    sizes = [size for size in value if static or size is not None]
    return all(type(size) is int and size >= 0 for size in sizes) and math.prod(filter(None, sizes)) <= _MAX_ELEMENTS


def _is_inner_path(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable() and not {"", ".", ".."} & set(value.split("/"))


_TEXT = _Value("text", lambda value: isinstance(value, str))
_FLAG = _Value("true or false", lambda value: isinstance(value, bool))
_NUMBER = _Value("a number", lambda value: type(value) in (int, float) and abs(value) < 1e39)
_FILE = _Value("a file inside the folder", _is_inner_path)
_TYPE = _Value("a NumPy type", lambda value: isinstance(value, str) and _DTYPE.fullmatch(value))
_SHAPE = _Value("a shape", lambda value: _is_shape(value, static=True))
_PORT = {
    "name": _TEXT,
    "dtype": _TYPE,
    "graph_dtype": _TYPE,
    "shape": _OrNull(_Value("a shape", lambda value: _is_shape(value, static=False))),
    "batched": _FLAG,
}
_TENSOR = {"name": _TEXT, "value": _TEXT, "shape": _SHAPE, "position": _whole(-120, 120)}
_STEP = {"name": _TEXT, "inputs": [_TEXT], "outputs": [_TEXT]}
_NUMPY_NODE = {"op": _one_of(*runtime.NUMPY_OPERATORS), "inputs": [_TEXT], "output": _TEXT, "attributes": {}}
_STEPS = {
    "dpu": _STEP | {"subgraph": _TEXT, "cycles": _whole(0, 2**62), "tensors_in": [_TENSOR], "tensors_out": [_TENSOR]},
    "cpu": _STEP | {"file": _FILE, "numpy": _OrNull([_NUMPY_NODE])},
    "python": _STEP
    | {"file": _FILE, "function": _TEXT, "arguments": [_TEXT], "constants": _OrNull(_FILE), "dtypes": [_TYPE]},
}
_PREPROCESSING = {
    "scale": _NUMBER,
    "mean": [_NUMBER],
    "std": [_Value("a number above 0", lambda value: _NUMBER.accepts(value) and value > 0)],
    "order": _one_of("rgb", "bgr"),
    "resize": _one_of("stretch", "crop"),
    "crop_share": _Value("a share above 0, at most 1", lambda value: _NUMBER.accepts(value) and 0 < value <= 1),
}
_VARIANT = {
    "inputs": [_PORT],
    "outputs": [_PORT],
    "states": [{"input": _TEXT, "output": _TEXT, "shape": _SHAPE, "dtype": _TYPE}],
    "steps": [_ByKind(_STEPS)],
    "float_graph": _OrNull(_FILE),
    "rewritten_graph": _OrNull(_FILE),
    "quantized_graph": _FILE,
}
_MANIFEST = {
    "name": _TEXT,
    "target": {"name": _TEXT, "fingerprint": _TEXT, "cores": _whole(1, 64), "clock_mhz": _whole(1, 10_000)},
    "xmodel": _OrNull(_FILE),
    "preprocessing": _OrNull(_PREPROCESSING),
    "pad": _FLAG,
    "independent_samples": _FLAG,
    "ranges": _MappingOf(
        _Value("a pair of numbers", lambda pair: type(pair) is list and [*map(_NUMBER.accepts, pair)] == [True, True])
    ),
    "variants": [_VARIANT],
    "files": _MappingOf(_TEXT),
}


def read_manifest(folder: Path) -> Json:
    """A folder's manifest, checked."""
    path = folder / runtime.MANIFEST
    if folder.is_file():
        raise DeploymentError(f"{folder} is a file. Name the folder that `vaikit compile` wrote.")
    if path.exists() and not (path.is_file() and path.stat().st_size <= _MAX_BYTES):
        raise DeploymentError(f"{path} is no manifest. Compile again.")
    manifest = runtime.read_manifest(folder)
    if problem := next(_mismatches(manifest, _MANIFEST, "manifest"), None) or next(_loose_ends(manifest), None):
        raise DeploymentError(f"{path} is damaged: {problem}. Copy the folder again, or compile again.")
    return manifest


def write_manifest(folder: Path, contents: Json) -> None:
    """Write the manifest last: it lists every other file with its SHA-256."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {path.relative_to(folder).as_posix(): file_digest(path) for path in paths}
    manifest = {"format": runtime.FORMAT, "producer": PRODUCER, **contents, "files": files}
    (folder / runtime.MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n")
    read_manifest(folder)


def preprocessing_problem(preprocessing: Json) -> str | None:
    return next(_mismatches(preprocessing, _PREPROCESSING, "preprocess"), None)


def listed_files(folder: Path) -> dict[str, str] | None:
    """The files that vaikit, of any version, wrote to a folder, with their digests; None if it is no deployment."""
    try:
        manifest = json.loads((folder / runtime.MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    schema = {"producer": _one_of(PRODUCER), "files": _MappingOf(_TEXT)}
    return None if any(_mismatches(manifest, schema, "")) else manifest["files"]


def changed_files(folder: Path, manifest: Json) -> list[str]:
    """The listed files that are missing or differ from what was written."""
    return [
        name
        for name, digest in manifest["files"].items()
        if not (folder / name).is_file() or file_digest(folder / name) != digest
    ]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _mismatches(value: Any, schema: Any, where: str) -> Iterator[str]:
    if isinstance(schema, _OrNull):
        if value is not None:
            yield from _mismatches(value, schema.schema, where)
    elif isinstance(schema, _Value):
        if not schema.accepts(value):
            yield f"{where} must be {schema.description}"
    elif isinstance(schema, list):
        if not isinstance(value, list):
            yield f"{where} must be a list"
            return
        for index, item in enumerate(value):
            yield from _mismatches(item, schema[0], f"{where}[{index}]")
    elif not isinstance(value, dict):
        yield f"{where} must be an object"
    elif isinstance(schema, _MappingOf):
        yield from _mismatches(value, dict.fromkeys(value, schema.schema), where)
    elif isinstance(schema, _ByKind):
        yield from _mismatches(value, {"kind": _one_of(*schema.schemas)}, where)
        yield from _mismatches(value, schema.schemas.get(str(value.get("kind")), {}), where)
    else:
        for key, item_schema in schema.items():
            if key in value:
                yield from _mismatches(value[key], item_schema, f"{where}.{key}")
            else:
                yield f"{where}.{key} is missing"


def _loose_ends(manifest: Json) -> Iterator[str]:
    """Names that refer to nothing, in a manifest whose types are right."""
    if not manifest["variants"]:
        yield "it has no variant"
    yield from (f"{name!r} lies outside the folder" for name in manifest["files"] if not _is_inner_path(name))
    inputs = {tuple(port["name"] for port in variant["inputs"]) for variant in manifest["variants"]}
    if len(inputs) > 1 or any(set(manifest["ranges"]) - set(names) for names in inputs):
        yield "the variants and the ranges name different inputs"
    steps = [step for variant in manifest["variants"] for step in variant["steps"]]
    if len({step["name"] for step in steps}) < len(steps):
        yield "two steps have one name"
    if any(step["kind"] == "dpu" for step in steps) != bool(manifest["xmodel"]):
        yield "DPU steps and an xmodel go together"
    for variant in manifest["variants"]:
        known = {port["name"] for port in variant["inputs"]} | {state["input"] for state in variant["states"]}
        for step in variant["steps"]:
            yield from (f"{step['name']} reads the unknown {name!r}" for name in step["inputs"] if name not in known)
            known.update(step["outputs"])
            if step["kind"] == "dpu" and (step["inputs"], step["outputs"]) != tuple(
                [tensor["value"] for tensor in step[side]] for side in ("tensors_in", "tensors_out")
            ):
                yield f"the tensors of {step['name']} are not its inputs and outputs"
        results = [port["name"] for port in variant["outputs"]] + [state["output"] for state in variant["states"]]
        yield from (f"nothing computes {name!r}" for name in results if name not in known)
