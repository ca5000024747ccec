"""Three jobs start from a model: inspect, quantize and compile."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vaikit import vitis, xmodel
from vaikit.arch import Target, UnprovenForm
from vaikit.compiler import accuracy, deliver, gates, reporting, stages
from vaikit.compiler.compiled import Compiled, PlacedOnCpu
from vaikit.compiler.ends import model_ends
from vaikit.compiler.native import compile_natively
from vaikit.compiler.options import Options
from vaikit.compiler.rebuild import rebuild, recover
from vaikit.compiler.sources import Source, read_source, source_name
from vaikit.compiler.variant import Variant, save_quantized
from vaikit.compiler.vitis_backend import compile_with_vitis, follow_cuts
from vaikit.data import Samples
from vaikit.deployment.folder import staged_folder
from vaikit.deployment.manifest import listed_files
from vaikit.errors import DeploymentError, ModelError
from vaikit.ir import ops
from vaikit.ir.dpu_graph import DpuGraph
from vaikit.ir.subgraphs import all_subgraphs, dpu_graph
from vaikit.records import Note, Progress, Report, no_progress
from vaikit.runtime.files import staged_file


def inspect_model(model: Any, target: Target, options: Options, progress: Progress = no_progress) -> Report:
    """Reports the placement and its reasons. It needs no data, and applies none of the gates."""
    source = read_source(model, options, progress)
    if source.compiled_xmodel:
        variants = [recover(source.compiled_xmodel, target, options.bind).variant]
    else:
        variants = stages.place(source.variants, target, options, progress)
    report = reporting.placement_report(source_name(model, options), variants, target, source.notes)
    if options.time_cpu and source.may_run:
        report = reporting.with_cpu_times(report, variants[-1].model, stages.open_data(variants, options)[-1])
    return report


def quantize_model(model: Any, target: Target, output: Path, options: Options, progress: Progress) -> Report:
    """Writes vaikit's own quantized file or, to a name that ends in .xmodel, the XIR that AMD's compiler takes."""
    with staged_file(output) as path:
        source = read_source(model, options, progress)
        if source.compiled_xmodel:
            raise ModelError(f"{model} is already compiled. Give it to `vaikit compile` to rebuild it.")
        if len(source.variants) > 1:
            raise ModelError("A quantized file holds one shape. Give one --shape, or use `vaikit compile`.")
        variants = _quantized(source, stages.open_data(source.variants, options), target, options, progress)
        report = reporting.placement_report(source_name(model, options), variants, target, source.notes)
        if output.suffix.lower() != ".xmodel":
            save_quantized(variants[0], path)
            return report
        path.write_bytes(xmodel.write_xmodel(vitis.export_quantized(report.name, _dpu_graphs(variants)).graph))
    if report.placement.cpu_nodes:
        text = f"{output} holds only the DPU subgraphs. For the whole model, write a file that ends in .onnx."
        report = dataclasses.replace(report, notes=(*report.notes, Note(text, "warning")))
    return report


def compile_model(
    model: Any, target: Target, output: Path | None, options: Options, progress: Progress = no_progress
) -> tuple[Path, Report]:
    name = source_name(model, options)
    output = output or Path("build", name)
    _refuse_replacing(model, output)
    with staged_folder(output) as folder:
        options = _dumping_into(folder, output, options)
        source = read_source(model, options, progress)
        compiled: Compiled | None
        if source.compiled_xmodel:
            variants, compiled = _rebuild(source.compiled_xmodel, target, options, progress)
            data = stages.open_data(variants, options)
            stages.record_usage(variants, data, options)
        else:
            data = stages.open_data(source.variants, options)
            variants, compiled = _compile(name, source, data, target, options, progress)
        costs = deliver.program_costs(variants, compiled, target) if compiled else {}
        report = reporting.placement_report(name, variants, target, source.notes, costs)
        if compiled:
            checks = deliver.write_xmodel(folder, name, compiled, target, progress)
            report = reporting.with_machine_code(report, variants[-1].history, costs, checks, compiled.notes)
        if options.time_cpu and source.may_run:
            report = reporting.with_cpu_times(report, variants[-1].model, data[-1])
        progress("Writing the deployment", 0, 1)
        report = deliver.write_deployment(folder, report, variants, compiled, costs, target, options.pad or source.pad)
    progress("Writing the deployment", 1, 1)
    return output, report


def _refuse_replacing(model: Any, output: Path) -> None:
    """A part of a deployment, such as its xmodel, holds less than the whole that it would replace."""
    if isinstance(model, str | os.PathLike):
        part = Path(os.path.relpath(os.path.realpath(model), os.path.realpath(output)))
        if part.as_posix() in (listed_files(output) or ()):
            raise DeploymentError(
                f"{model} is a part of {output}, which this would replace. To rebuild the whole deployment, name that "
                "folder as the model; or else choose another folder with -o."
            )


def _dumping_into(staging: Path, output: Path, options: Options) -> Options:
    """A dump inside the output folder becomes a part of the deployment, which appears as a whole."""
    dump, real_output = Path(os.path.realpath(options.dump or "/")), os.path.realpath(output)
    if not dump.is_relative_to(real_output):
        return options
    return dataclasses.replace(options, dump=staging / dump.relative_to(real_output))


def _quantized(
    source: Source,
    data: Sequence[Samples],
    target: Target,
    options: Options,
    progress: Progress,
    also_cpu: Sequence[str] = (),
) -> list[Variant]:
    variants = stages.place(source.variants, target, options, progress, also_cpu, data)
    for variant in variants:
        gates.require_placement(placed := stages.described(variant, target), options)
    gates.require_dpu_work(placed, options)
    variants = accuracy.quantize_all(variants, data, target, options, progress)
    for variant in variants if options.min_sqnr is not None else ():  # That may have moved layers.
        gates.require_placement(stages.described(variant, target), options)
    return variants


def _dpu_graphs(variants: Sequence[Variant]) -> list[DpuGraph]:
    return [dpu_graph(part) for variant in variants for part in all_subgraphs(variant.model) if part.device == "DPU"]


def _compile(
    name: str, source: Source, data: Sequence[Samples], target: Target, options: Options, progress: Progress
) -> tuple[list[Variant], Compiled | None]:
    refused: dict[str, str] = {}
    while True:
        variants = _quantized(source, data, target, options, progress, tuple(refused))
        try:
            compiled = _generate(name, variants, target, options, progress)
        except PlacedOnCpu as error:
            if source.is_finished or error.reasons.keys() <= refused.keys():
                raise
            refused |= error.reasons
            continue
        variants[-1].history.notes += tuple(
            Note(f"AMD's compiler left {layer!r} to the CPU, where vaikit's own would not: {reason}", "warning")
            for layer, reason in refused.items()
        )
        return variants, compiled


def _generate(
    name: str, variants: Sequence[Variant], target: Target, options: Options, progress: Progress
) -> Compiled | None:
    graphs = _dpu_graphs(variants)
    if not graphs:
        return None
    if any(isinstance(step.op, ops.BatchMatMul) for graph in graphs for step in graph.steps):
        target = _with_attention(target)
    if options.backend == "native":
        return compile_natively(name, graphs, target, progress, model_ends(variants))
    progress("Running AMD's compiler", 0, 1)
    compiled = compile_with_vitis(name, graphs, target, image=options.vitis_image, timeout=options.vitis_timeout)
    for variant in variants:
        follow_cuts(variant.model, compiled)
    return compiled


def _with_attention(target: Target) -> Target:
    """--attention dpu is the user's consent to a form that AMD's compiler is not known to use."""
    return dataclasses.replace(target, unlocked=target.unlocked | {UnprovenForm.COMPUTED_CONV_WEIGHTS})


def _rebuild(
    graph: xmodel.Graph, target: Target, options: Options, progress: Progress
) -> tuple[list[Variant], Compiled]:
    if options.backend != "native":
        raise ModelError("Only vaikit's own backend rebuilds a compiled xmodel. Leave out --backend.")
    recovered = recover(graph, target, options.bind)
    gates.require_placement(stages.described(recovered.variant, target), options)
    target = _with_attention(target) if options.attention == "dpu" else target
    return [recovered.variant], rebuild(recovered, target, progress)
