"""`vaikit verify` and `vaikit evaluate`: what can be learned of a deployment without a board."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from vaikit import runtime, xmodel
from vaikit.arch import UnprovenForm
from vaikit.data import open_samples
from vaikit.deployment import checks
from vaikit.deployment.contents import HOST, PARTITION
from vaikit.deployment.executors import ReferenceDpu, SimulatedDpu
from vaikit.deployment.host import load_graph, open_runner
from vaikit.deployment.manifest import changed_files, read_manifest
from vaikit.errors import DeploymentError, VaikitError
from vaikit.evaluate import TASKS, Subject, task_layout
from vaikit.evaluate import evaluate as evaluate_models
from vaikit.evaluate.outputs import OutputComparison
from vaikit.ir.interface import interface_of
from vaikit.quantize.comparison import COLLAPSE_DB
from vaikit.records import Check, Evaluation, Progress, Rewrite, no_progress
from vaikit.runtime import Json
from vaikit.runtime.data.inputs import unknown_rate

_FLOAT_TITLE = "Error against float"


def verify(folder: Path, inputs: Sequence[Path] = (), progress: Progress = no_progress) -> list[Check]:
    """Checks a folder. The error against float is measured on the files `inputs`; on noise, it fails nothing."""
    manifest = read_manifest(folder)
    has_host = (folder / HOST).is_dir()
    changed = [name for name in changed_files(folder, manifest) if has_host or not name.startswith(f"{HOST}/")]
    problems = [f"{name} is {'changed' if (folder / name).exists() else 'missing'}" for name in changed]
    results = [checks.check_of("Files as they were written", problems, "Each has the SHA-256 that the manifest lists.")]
    if manifest["xmodel"]:
        try:
            results.extend(_machine_checks(folder, manifest, progress))
        except VaikitError as error:
            results.append(Check("The xmodel loads and runs", False, str(error)))
    if all(check.passed for check in results):
        results.append(_float_check(folder, manifest, inputs, has_host))
    return [*results, checks.BOARD_CHECK]


def _machine_checks(folder: Path, manifest: Json, progress: Progress) -> Iterator[Check]:
    graph = xmodel.read_xmodel(folder / manifest["xmodel"])
    # The folder does not say what was unlocked, and an earlier release used these forms freely.
    yield from checks.static_checks(graph, set(UnprovenForm), manifest["target"]["clock_mhz"])
    programs, simulator, reference = xmodel.dpu_subgraphs(graph), SimulatedDpu(graph), ReferenceDpu(graph)
    problems = []
    for done, program in enumerate(programs):
        progress("Simulating", done, len(programs) + 1)
        noise = checks.noise_inputs(program, seed=1)
        problems += checks.differences(program.name, *(dpu.run(program.name, noise) for dpu in (simulator, reference)))
    yield checks.agreement_check(problems)
    wrong = runtime.Runner(folder, manifest, simulator).selftest()
    progress("Simulating", len(programs) + 1, len(programs) + 1)
    problems = [f"{name}: {count:,} bytes differ" for name, count in wrong.items() if count]
    yield checks.check_of("The board's self-test, simulated", problems, "The simulator gives the stored outputs.")


def _float_check(folder: Path, manifest: Json, inputs: Sequence[Path], has_host: bool) -> Check:
    if not (has_host and manifest["variants"][-1]["float_graph"]):
        return Check(_FLOAT_TITLE, None, "The folder holds no float model to compare with.")
    try:
        quantized, exact = open_runner(folder, "reference"), open_runner(folder, "float")
        data = quantized.read_inputs(inputs) if inputs else quantized.example_inputs()
        outputs = OutputComparison(load_graph(folder, manifest["variants"][-1], "float"))
        outputs.add(exact.run(data), quantized.run(data))
    except VaikitError as error:
        if inputs:
            raise
        return Check(_FLOAT_TITLE, None, f"The model cannot run on noise. {error}")
    sqnr = {name: value for name, value in outputs.sqnr_db.items() if name not in outputs.agreement}
    figures = ", ".join(f"{name} {value:.1f} dB" for name, value in (sqnr | outputs.part_sqnr_db).items())
    figures = figures or "no output is real-valued and unsorted"
    figures += "".join(f"; {share:.0%} of {name} agrees" for name, share in outputs.agreement.items())
    if not inputs:
        return Check(_FLOAT_TITLE, None, f"Give an input file to test it. On noise, the SQNR is: {figures}.")
    return Check(_FLOAT_TITLE, min(sqnr.values(), default=COLLAPSE_DB) >= COLLAPSE_DB, f"SQNR: {figures}.")


def evaluate(
    folder: Path, data: Any, *, task: str | None = None, limit: int | None = None, **options: Any
) -> Evaluation:
    """Compares float with int8. Of several lengths, the longest is measured, on samples cropped or padded to it."""
    manifest = read_manifest(folder)
    if not manifest["xmodel"]:
        raise DeploymentError(f"{folder} runs in float on the CPU alone, so there is no quantization to evaluate.")
    if task not in (None, *TASKS):
        raise VaikitError(f"The task {task!r} is unknown. Choose one of: {', '.join(TASKS)}.")
    variants = manifest["variants"]
    imported, rewritten, quantized = (
        load_graph(folder, variants[-1], kind) for kind in ("float", "rewritten", "quantized")
    )
    samples = open_samples(
        data,
        interface_of(imported),
        preprocessing=manifest["preprocessing"],
        sample_rate=manifest.get("sample_rate"),
        limit=limit,
        fit=len(variants) > 1,
    )
    samples.reader.warnings.update(dict.fromkeys(map(unknown_rate, samples.reader.rates)))
    layout = manifest.get("task")
    if task and not (layout and layout["kind"] == task):
        layout = task_layout(imported, task, samples)
    return evaluate_models(Subject(imported, rewritten, quantized, _rewrites(folder), layout), samples, **options)


def _rewrites(folder: Path) -> list[Rewrite]:
    try:
        return msgspec.convert(json.loads((folder / PARTITION).read_bytes())["rewrites"], list[Rewrite])
    except (OSError, ValueError, LookupError, TypeError, msgspec.ValidationError):
        return []  # They serve only to name an approximation that is to blame.
