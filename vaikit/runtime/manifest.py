"""Reads manifest.json. The runtime trusts its contents, which a host checks against a schema."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .errors import DeploymentError

# Format 2 only adds kinds of step and optional keys, so a manifest of format 1 is read as it is.
FORMAT = 2
MANIFEST = "manifest.json"
SELFTEST = "selftest.npz"
INT8_SUFFIX = ":int8"

Arrays = dict[str, np.ndarray]
Json = Mapping[str, Any]


def read_manifest(folder: Path) -> Json:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise DeploymentError(
            f"{folder} is no deployment folder: cannot read {MANIFEST} ({error.strerror}). `vaikit compile` makes one."
        ) from error
    except (ValueError, RecursionError) as error:
        raise DeploymentError(f"{path} is damaged ({error}). Copy the folder again, or compile again.") from error
    found = manifest.get("format") if isinstance(manifest, dict) else None
    if found not in range(1, FORMAT + 1):
        raise DeploymentError(
            f"{path} has format {found!r:.20}, but this version of vaikit reads 1 to {FORMAT}. Compile again."
        )
    return manifest


def nested_steps(steps: Iterable[Json]) -> Iterator[Json]:
    """Yields each step, followed by the steps in its bodies."""
    for step in steps:
        yield step
        for body in step.get("bodies", ()):
            yield from nested_steps(body["steps"])


def selftest_key(step: str, side: str, index: int) -> str:
    return f"{step}.{side}.{index}"
