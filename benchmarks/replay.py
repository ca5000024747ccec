"""Replays a corpus of models through two versions of vaikit, to show that a refactor changes no output.

    python -m benchmarks.replay corpus build/corpus
    PYTHONPATH=OLD_CHECKOUT python benchmarks/replay.py record build/corpus build/before
    PYTHONPATH=. python benchmarks/replay.py record build/corpus build/after
    python -m benchmarks.replay compare build/before build/after

Recording uses only the public interface, so that this one file can drive any release.
"""

import hashlib
import json
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from click.testing import CliRunner

import vaikit
from vaikit.cli import main as command

BOARDS = ("ZCU104", "Ultra96", "ZUBoard")
RANDOM_MODELS = 60
ZOO = ("MobileNetV2", "MobileNetV3Small", "UNet")
Case = tuple[str, Path, str, dict[str, Any]]


def write_corpus(folder: Path) -> None:
    """Writes the random models, and `cases.json`, which lists them with the zoo's and the shared ones."""
    folder.mkdir(parents=True, exist_ok=True)
    cases = [*_random_cases(folder), *_shared_cases(), *_zoo_cases()]
    (folder / "cases.json").write_text(json.dumps(cases, default=str, indent=1))


def _random_cases(folder: Path) -> Iterator[Case]:
    import onnx
    import onnx_ir as ir

    from tests.graph.random_models import random_model
    from tests.lower.random_graphs import RandomNet

    for seed in range(RANDOM_MODELS):
        net = RandomNet(seed)
        net.graph.outputs.extend(net.outputs)
        operators = ir.to_proto(ir.Model(net.graph, ir_version=8))
        for name, proto in ((f"exported_{seed}", random_model(seed, 6 + seed % 20)), (f"operators_{seed}", operators)):
            onnx.save(proto, folder / f"{name}.onnx")
            yield name, folder.absolute() / f"{name}.onnx", BOARDS[seed % 3], {"approximate": seed % 4 == 0}


def _shared_cases() -> Iterator[Case]:
    from tests.shared_data import SHARED

    if not SHARED.is_dir():
        return
    for name, case in json.loads((SHARED / "models/cases/manifest.json").read_text()).items():
        flags: dict[str, Any] = {"trust": name.endswith("_lambda")}
        if name.startswith("beam_") and name != "beam_gather_tree":
            flags["bind"] = {"EagerPyFunc" if name == "beam_py_function" else "PyFunc": "gather_tree"}
        if name == "conformer_unknown_rank":
            flags["shape"] = {"xs": (2, 20, 8), "xlen": (2,)}
        yield name, SHARED / "models/cases" / case["path"], "ZCU104", flags
    vendor = [path for path in sorted((SHARED / "vendor").iterdir()) if path.suffix in (".xmodel", ".h5", ".onnx")]
    # YOLOX stands there at eight sizes, of which one does.
    vendor = [path for path in vendor if "yolox" not in path.name or "b4096" in path.name]
    for path in (*sorted((SHARED / "models/public").iterdir()), *vendor):
        yield path.name, path, "ZCU104", {}


def _zoo_cases() -> Iterator[Case]:
    from tests import zoo

    for name in ZOO:
        yield name, zoo.application(name), "ZCU104", {}


def record(corpus: Path, folder: Path, *names: str) -> None:
    """Compiles and runs the named cases, or all, and skips those that `folder` holds already."""
    folder.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for name, model, arch, flags in json.loads((corpus / "cases.json").read_text()):
        path = folder / f"{name}.json"
        if path.exists() or (names and name not in names):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            try:
                output = Path(scratch, "out")
                facts = _facts(vaikit.compile(model, arch, output=output, name="net", allow_cpu_only=True, **flags))
            except vaikit.VaikitError as error:
                facts = {"refusal": type(error).__name__}
        path.write_text(json.dumps(facts, indent=1))


def _facts(deployment: Any) -> dict[str, Any]:
    report, xmodel = deployment.report, deployment.folder / "net.xmodel"
    code = CliRunner().invoke(command, ["disasm", str(xmodel)]).stdout if xmodel.exists() else ""
    instructions = [line for line in code.splitlines() if line[:1].isupper() and not line.startswith("Subgraph")]
    inputs = {port["name"]: _noise(port) for port in report["inputs"]}
    return {
        "code": _digest("\n".join(instructions).encode()),
        "cycles": report["estimated_dpu_cycles"],
        "dpu_operators": [[n["op"] for n in part["nodes"]] for part in report["subgraphs"] if part["device"] == "DPU"],
        "independent_samples": json.loads((deployment.folder / "manifest.json").read_text())["independent_samples"],
        "int8_outputs": _outputs(deployment.folder, "reference", inputs),
        "float_outputs": _outputs(deployment.folder, "float", inputs),
    }


def _noise(port: dict[str, Any]) -> np.ndarray:
    shape = [size or (16 if axis else 1) for axis, size in enumerate(port["shape"] or ())]
    return np.random.default_rng(0).uniform(0, 2, shape).astype(port["dtype"])


def _outputs(folder: Path, on: Any, inputs: dict[str, np.ndarray]) -> dict[str, list[Any]] | str:
    """Gives each output's digest, and its norm, which tells a change of rounding from a fault."""
    try:
        outputs = vaikit.load(folder, on).run(inputs)
    except vaikit.VaikitError as error:
        return type(error).__name__
    return {name: [_digest(each.tobytes()), float(np.linalg.norm(each.ravel()))] for name, each in outputs.items()}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def compare(before: Path, after: Path) -> None:
    """Prints each fact that differs between two records, and exits with 1 if there is any."""
    paths, differing = sorted(after.glob("*.json")), 0
    for path in paths:
        old, new = (json.loads((folder / path.name).read_text(), parse_constant=str) for folder in (before, after))
        differing += old != new
        for key in sorted(old.keys() | new.keys()):
            if old.get(key) != new.get(key):
                print(f"{path.stem}: {key}: {old.get(key)!s:.200} became {new.get(key)!s:.200}")
    print(f"{differing} of {len(paths)} cases differ.")
    sys.exit(differing > 0)


if __name__ == "__main__":
    action, *words = sys.argv[1:]
    actions: dict[str, Any] = {"corpus": write_corpus, "record": record, "compare": compare}
    actions[action](*map(Path, words[:2]), *words[2:])
