"""Turns whatever the user gave as --arch into a target."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from vaikit.arch.names import target_from_name, unknown_name_error
from vaikit.arch.probed import has_findings, with_findings
from vaikit.arch.target import Target
from vaikit.errors import TargetError

_MAX_FILE_BYTES = 1 << 20
_EXPECTED = 'Expected an arch.json such as {"fingerprint": "0x101000056010407"}, or the output of `xdputil query`.'


def resolve_target(spec: str | int | os.PathLike[str] | Target) -> Target:
    """Resolves a board, `BOARD:image`, DPU name, fingerprint, arch.json, board.json or saved `xdputil query` output."""
    if isinstance(spec, Target):
        return spec
    if isinstance(spec, int):
        return Target.from_fingerprint(spec)
    if isinstance(spec, os.PathLike):
        return _from_file(Path(spec))
    if not isinstance(spec, str):
        raise unknown_name_error(repr(spec))
    # A file wins over a name, but a folder that happens to be called ZCU104 does not.
    if "/" not in spec and not os.path.isfile(spec) and (target := target_from_name(spec)):
        return target
    if os.path.exists(spec) or re.search(r"[/\\]|\.(json|txt)$", spec, re.IGNORECASE):
        return _from_file(Path(os.path.expanduser(spec) if spec.startswith("~/") else spec))
    raise unknown_name_error(spec)


def _from_file(path: Path) -> Target:
    if os.path.isdir(path):
        path = path / ("board.json" if (path / "board.json").exists() else "arch.json")
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise TargetError(f"Cannot read the target file {path}: {cause}. Check the path, or name a board.") from error
    try:
        if len(data) > _MAX_FILE_BYTES:
            raise TargetError(f"The file is too large to describe a target. {_EXPECTED}")
        return _from_text(data.decode(json.detect_encoding(data), errors="replace"))
    except TargetError as error:
        raise TargetError(f"{path}: {error}") from None


def _from_text(text: str) -> Target:
    # Pasted terminal output has prompts and log lines around the JSON, and web pages indent with hard spaces.
    text = text.replace("\xa0", " ")
    start = re.search(r'\{\s*["}]', text) or re.search(r"\{", text)
    if start is None:
        if target := target_from_name(text):
            return target
        raise TargetError(f"The file {'holds no JSON object' if text.strip() else 'is empty'}. {_EXPECTED}")
    try:
        document, end = json.JSONDecoder(object_pairs_hook=_with_lower_keys).raw_decode(text, start.start())
    except (ValueError, RecursionError) as error:
        raise TargetError(f"The file is not valid JSON ({error}). {_EXPECTED}") from None
    if re.search(r'"(fingerprint|target)"', text[end:], re.IGNORECASE):
        raise TargetError("The file describes more than one target. Keep only the one to use.")
    if isinstance(document.get("kernels"), list):
        return _from_query([kernel for kernel in document["kernels"] if isinstance(kernel, dict)])
    target = _from_arch_json(document)
    return with_findings(target, document) if has_findings(document) else target


def _with_lower_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for key, value in pairs:
        if document.setdefault(key.strip().lower(), value) not in [value]:  # Unlike !=, this lets NaN equal itself.
            raise TargetError(f'"{key}" is given twice, with different values. Remove the wrong one.')
    return document


def _from_value(value: object) -> Target:
    if target := target_from_name(str(value)):
        return target
    raise unknown_name_error(str(value))


def _from_arch_json(document: dict[str, Any]) -> Target:
    targets = [_from_value(document[key]) for key in ("fingerprint", "target") if document.get(key)]
    if not targets:
        raise TargetError(f'The file gives neither a "fingerprint" nor a "target". {_EXPECTED}')
    # One DPU name stands for several fingerprints, so the name need only agree in size.
    if targets[0].size != targets[-1].size:
        raise TargetError(
            f'The "fingerprint" is a {targets[0].size} but the "target" is a {targets[-1].size}. Remove the wrong one.'
        )
    return targets[0]


def _from_query(kernels: list[dict[str, Any]]) -> Target:
    # The softmax core is listed too, with no fingerprint or a zero one.
    cores = [kernel for kernel in kernels if str(kernel.get("fingerprint", "0")).lower().strip("0x")]
    targets = {_from_value(core["fingerprint"]) for core in cores}
    if not targets:
        raise TargetError("The output of `xdputil query` lists no DPU. Load the DPU's overlay and query again.")
    if len(targets) > 1:
        fingerprints = " and ".join(sorted(target.fingerprint_hex for target in targets))
        raise TargetError(f"The board has different DPUs, {fingerprints}. Give the fingerprint of the one to use.")
    target = replace(targets.pop(), cores=len(cores))
    clock = re.fullmatch(r"([1-9][0-9]{0,3})(\.[0-9]*)?", str(cores[0].get("dpu frequency (mhz)")).strip())
    return replace(target, clock_mhz=int(clock[1])) if clock else target
