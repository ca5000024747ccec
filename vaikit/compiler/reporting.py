"""What the stages found is gathered into one Report."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.compiler.changes import possible_changes, times_on_cpu
from vaikit.compiler.stages import EXACT_REWRITE_DB, described
from vaikit.compiler.variant import History, Variant
from vaikit.cost.estimate import RunTimes, predict_ms
from vaikit.data import Samples
from vaikit.deployment.checks import BOARD_CHECK
from vaikit.errors import VaikitError
from vaikit.ir.interface import Port, interface_of
from vaikit.ir.metadata import is_on_dpu, subgraph_of
from vaikit.records import Check, Note, ProgramCost, Report, TargetInfo, TensorInfo, with_inner_subgraphs
from vaikit.reference import FloatExecutor
from vaikit.reference.stages import Stack
from vaikit.runtime import Json

_TIMED_RUNS = 3


def placement_report(
    name: str,
    variants: Sequence[Variant],
    target: Target,
    source_notes: Sequence[Note],
    costs: Mapping[str, ProgramCost] | None = None,
) -> Report:
    """Describes the longest variant. Its estimate is rough unless the `costs` of machine code are given."""
    variant = variants[-1]
    interface, history = interface_of(variant.model), variant.history
    alone_ms, node_ms = times_on_cpu(variant, target)
    times = RunTimes(variant.model, target, {name: cost.cycles for name, cost in (costs or {}).items()}, node_ms)
    subgraphs, estimate = described(variant, target, times), times.estimate(alone_ms)
    changes, with_approximate = possible_changes(variant, target, subgraphs, estimate)
    notes = [*(note for each in variants for note in each.history.notes), *source_notes]
    if len(variants) > 1:
        lengths = "; ".join(_shapes_text(interface_of(each.model).inputs) for each in variants)
        notes.append(Note(f"There is a program for each of {len(variants)} shapes ({lengths}). This is the last."))
        if any(subgraph.device == "DPU" for subgraph in subgraphs):
            text = "The xmodel holds the DPU subgraphs of every shape, which run.py chooses among. "
            notes.append(Note(text + "PYNQ's load_model takes a file with exactly one: compile one shape for it."))
    return Report(
        name=name,
        target=TargetInfo(
            target.name, target.fingerprint_hex, target.board, target.cores, target.clock_mhz, target.costs.host.call_ms
        ),
        inputs=_tensors(interface.inputs),
        outputs=_tensors(interface.outputs),
        subgraphs=subgraphs,
        rewrites=history.rewrites,
        notes=tuple(dict.fromkeys(notes)),
        accuracy=history.accuracy if history.accuracy and history.accuracy.samples else None,
        approximation_sqnr_db=history.approximation_sqnr_db,
        with_approximate=with_approximate,
        estimate=dataclasses.replace(estimate, changes=changes),
    )


def with_machine_code(
    report: Report, history: History, costs: dict[str, ProgramCost], checks: Sequence[Check], notes: Sequence[Note]
) -> Report:
    failures = [Note(f"Failed: {check.title}: {check.detail}", "warning") for check in checks if check.passed is False]
    return dataclasses.replace(
        report,
        programs=tuple(costs[part.name] for part in with_inner_subgraphs(report.subgraphs) if part.device == "DPU"),
        checks=(*_rewrite_checks(history), *checks, _accuracy_check(report), BOARD_CHECK),
        notes=(*report.notes, *notes, *failures),
    )


def with_shortcuts(report: Report, model: ir.Model, target: Target, shortcuts: Json | None) -> Report:
    if not shortcuts:
        return report
    time_ms = predict_ms(
        report.estimate, model, target, entry=bool(shortcuts["entry"]), decoder=bool(shortcuts["decoder"])
    )
    return dataclasses.replace(report, estimate=dataclasses.replace(report.estimate, predict_ms=time_ms))


def _rewrite_checks(history: History) -> list[Check]:
    if history.rewrite_sqnr_db is None:
        return []
    detail = f"The outputs agree to {history.rewrite_sqnr_db:.0f} dB on one sample."
    return [Check("Rewrites keep the float result", history.rewrite_sqnr_db >= EXACT_REWRITE_DB, detail)]


def _accuracy_check(report: Report) -> Check:
    detail = "`vaikit evaluate` measures it on data that the calibration has not seen."
    if report.accuracy and report.accuracy.synthetic:
        detail = "The calibration data was synthetic. Compile again with --calib."
    return Check("Accuracy on unseen data", None, detail)


def with_cpu_times(report: Report, model: ir.Model, samples: Samples) -> Report:
    """Times each CPU subgraph on this host, as the best of a few runs of the model on its first sample."""
    if all(subgraph.device == "DPU" for subgraph in report.subgraphs):
        return report
    try:
        executor, feeds = FloatExecutor(model), next(iter(samples))
        runs = [_timed_run(executor, executor.start([feeds])) for _ in range(_TIMED_RUNS)]
    except VaikitError as error:
        return dataclasses.replace(report, notes=(*report.notes, Note(f"The CPU subgraphs were not timed. {error}")))
    return dataclasses.replace(report, cpu_seconds={name: min(run[name] for run in runs) for name in runs[0]})


def _timed_run(executor: FloatExecutor, values: dict[ir.Value, Stack]) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    start = time.perf_counter()
    for made in executor.steps(values, 1):
        node = made[0].producer() if made else None
        if node is not None and not is_on_dpu(node):
            seconds[subgraph_of(node) or ""] += time.perf_counter() - start
        start = time.perf_counter()
    return seconds


def _tensors(ports: Sequence[Port]) -> tuple[TensorInfo, ...]:
    return tuple(TensorInfo(port.name, port.shape, port.dtype) for port in ports)


def _shapes_text(ports: Sequence[Port]) -> str:
    return " ".join(f"{port.name}={','.join(str(size or '?') for size in port.shape or ())}" for port in ports)
