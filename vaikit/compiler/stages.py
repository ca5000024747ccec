"""Between reading and code generation, a model is rewritten, partitioned and quantized, and verified after each."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Sequence
from pathlib import Path

import onnx_ir as ir

from vaikit import quantize
from vaikit.arch import Target
from vaikit.compiler.bounds import clip_peaks
from vaikit.compiler.options import Options
from vaikit.compiler.passes import Request
from vaikit.compiler.placing import times_as_written
from vaikit.compiler.preparing import prepare_and_place
from vaikit.compiler.variant import CpuTimes, Variant
from vaikit.constraints import cpu_reasons
from vaikit.cost.estimate import RunTimes, cpu_only_ms
from vaikit.data import Samples, is_one_shot, open_samples, synthetic_samples
from vaikit.errors import ModelError
from vaikit.evaluate import Subject, approximation_sqnr, describe_task, judge, task_layout
from vaikit.ir.export import to_standard_onnx
from vaikit.ir.interface import interface_of
from vaikit.ir.matching import is_op
from vaikit.ir.memory import release_garbage
from vaikit.ir.metadata import is_on_dpu, layers_of, position_of, set_subgraph, subgraph_of
from vaikit.ir.nodes import FIX_POINT, computed_inputs
from vaikit.ir.subgraphs import all_subgraphs, cpu_model
from vaikit.ir.verifier import verify_graph, verify_quantized
from vaikit.partition import check_cpu_layers, describe
from vaikit.records import Note, PlacedSubgraph, Progress
from vaikit.runtime.files import staged_file
from vaikit.transforms.simplify import simplify
from vaikit.transforms.transformers.editing import is_scaling, pin_positions

# Float32 sums in another order agree to about 100 dB; a wrong rule gives 20 dB or less.
EXACT_REWRITE_DB = 40
# Leaving out a calibrated 8-bit rounding changes a model by less than this.
INEXACT_REWRITE_DB = 15


def place(
    variants: Sequence[Variant],
    target: Target,
    options: Options,
    progress: Progress,
    also_cpu: Collection[str] = (),
    data: Sequence[Samples] = (),
) -> list[Variant]:
    """Returns new variants, rewritten and partitioned. One that came finished is only checked against the target."""
    placed = []
    for index, variant in enumerate(variants):
        if variant.is_finished:
            _check_finished(variant.model, target)
            placed.append(variant)
            continue
        progress("Rewriting and partitioning", index, len(variants))
        _dump(options.dump, f"1_imported{variant.suffix}", variant.model)
        check_cpu_layers(variant.model, options.cpu)
        placed.append(place_variant(variant, target, _request(options, also_cpu), data[index] if data else None))
        _dump(options.dump, f"2_rewritten{variant.suffix}", placed[-1].model)
        _dump(options.dump, "3_partitioned", placed[-1].model, by_subgraph=True)
        progress("Rewriting and partitioning", index + 1, len(variants))
    return placed


def add_suffix(variant: Variant) -> None:
    """Renames the subgraphs of a variant that has just been partitioned."""
    for node in filter(subgraph_of, variant.model.graph.all_nodes()):
        set_subgraph(node, f"{subgraph_of(node)}{variant.suffix}")


def _request(options: Options, also_cpu: Collection[str]) -> Request:
    return Request(
        approximate=options.approximate,
        exact_activations=options.exact_activations,
        cpu_layers=(*options.cpu, *also_cpu),
        placement=options.placement,
        attention=options.attention,
        min_dpu_share=options.min_dpu_share,
        max_dpu_subgraphs=options.max_dpu_subgraphs,
    )


def place_variant(variant: Variant, target: Target, request: Request, samples: Samples | None = None) -> Variant:
    """Returns a new variant, made from the imported model of this one."""
    assert variant.imported is not None
    simplified = variant.imported.clone()
    verify_graph(simplified.graph)
    rewrites = simplify(simplified)
    verify_graph(simplified.graph)
    if samples is not None and request.placement != "cpu":
        request = dataclasses.replace(request, peaks=clip_peaks(simplified, samples))
    alone_ms = cpu_only_ms(simplified, target)
    trial, prepared = prepare_and_place(simplified, target, request, alone_ms, samples)
    history = dataclasses.replace(
        variant.history,
        approximate=request.approximate,
        cpu_layers=tuple(request.cpu_layers),
        placement=request.placement,
        rewrites=(*rewrites, *prepared, *trial.lowered.rewrites),
        notes=(*variant.history.notes, *trial.lowered.notes, *trial.notes),
        cpu_times=CpuTimes(target.costs.host, alone_ms, times_as_written(trial, target)),
    )
    placed = dataclasses.replace(variant, model=trial.model, history=history, request=request, placed_ms=trial.total_ms)
    add_suffix(placed)
    return placed


def _check_finished(model: ir.Model, target: Target) -> None:
    try:
        verify_quantized(model.graph)
    except ValueError as error:
        raise ModelError(f"The stored model is damaged ({error}). Make it again from the original model.") from error
    for node in filter(is_on_dpu, model.graph.all_nodes()):
        for reason in cpu_reasons(node, target):
            raise ModelError(
                f"The model was partitioned for another DPU, and {', '.join(layers_of(node))} does not fit "
                f"{target.name}. {reason.rule} {reason.found} Compile from the float model, or from the xmodel."
            )


def described(variant: Variant, target: Target, times: RunTimes | None = None) -> tuple[PlacedSubgraph, ...]:
    return describe(variant.model, target, cpu_layers=variant.history.cpu_layers, times=times)


def open_data(variants: Sequence[Variant], options: Options) -> list[Samples]:
    """Opens each variant's calibration data. With several lengths, the samples are cropped or padded to each."""
    if options.calib is None or all(variant.is_finished for variant in variants):
        return [synthetic_samples(interface_of(each.model), imported=each.imported) for each in variants]
    source, opened = options.calib, []
    for variant in reversed(variants):
        opened.append(
            open_samples(
                source,
                interface_of(variant.model),
                preprocessing=options.preprocess,
                sample_rate=options.sample_rate,
                limit=options.calib_limit,
                fit=len(variants) > 1,
            )
        )
        if is_one_shot(source):
            source = opened[0]  # A generator can be read only once.
    return opened[::-1]


def record_usage(variants: Sequence[Variant], data: Sequence[Samples], options: Options) -> None:
    """Records how files become inputs, and outputs results. A stored model keeps what no flag replaces."""
    for variant, samples in zip(variants, data, strict=True):
        history = variant.history
        history.preprocessing = options.preprocess or history.preprocessing
        history.sample_rate = options.sample_rate or samples.sample_rate or history.sample_rate
        if options.task:
            history.task = task_layout(variant.imported or variant.model, options.task, samples)
            history.notes += (Note(describe_task(history.task)),) if options.task == "detect" else ()


def quantize_variant(variant: Variant, samples: Samples, target: Target, options: Options, progress: Progress) -> None:
    if variant.is_finished or not any(map(is_on_dpu, variant.model.graph.all_nodes())):
        return
    # AMD's compiler takes one position for a whole tensor.
    own_target = target if options.backend == "native" else None
    effort = quantize.effort_of(options.effort, approximate=options.approximate, target=own_target)
    release_garbage(variant.model)
    _compare_with_imported(variant, samples, progress)
    variant.rewritten = variant.model.clone()
    pin_positions(variant.model)
    if any(map(is_scaling, variant.model.graph.all_nodes())):
        effort = dataclasses.replace(effort, is_prescaled=True)
    subject = Subject(
        variant.imported or variant.rewritten,
        variant.rewritten,
        variant.model,
        variant.history.rewrites,
        variant.history.task,
    )
    accuracy, notes = quantize.quantize(
        variant.model, samples, effort=effort, progress=progress, judge=functools.partial(judge, subject)
    )
    verify_quantized(variant.model.graph)
    release_garbage(variant.model)
    variant.history.accuracy = accuracy
    variant.history.notes += tuple(notes)
    _dump(options.dump, f"4_quantized{variant.suffix}", variant.model)


def _is_rounded(node: ir.Node) -> bool:
    values = (*computed_inputs(node), *node.outputs)
    return is_op(node, FIX_POINT) or any(position_of(value) is not None for value in values)


def _compare_with_imported(variant: Variant, samples: Samples, progress: Progress) -> None:
    """Measures what the approximations cost, or else that the rewrites have changed nothing."""
    history, imported = variant.history, variant.imported
    # The rounding that a quantized source prescribes is no longer in the rewritten float model.
    if imported is None or any(map(_is_rounded, variant.model.graph)):
        return
    progress("Checking the rewrites", 0, 1)
    if not all(each.exact for each in history.rewrites):
        sqnr = history.approximation_sqnr_db = approximation_sqnr(imported, variant.model, samples)
        if not history.approximate and (least := min(sqnr.values(), default=math.inf)) < INEXACT_REWRITE_DB:
            text = (
                f"Without the file's own roundings, the model agrees with it to only {least:.0f} dB: it relies on the "
                "ranges that they clip to. Export it with power-of-two scales, or as QONNX, whose ranges are kept."
            )
            history.notes += (Note(text, "warning"),)
    elif sqnr := approximation_sqnr(imported, variant.model, itertools.islice(samples, 1), with_selected=False):
        name = min(sqnr, key=sqnr.__getitem__)
        history.rewrite_sqnr_db = sqnr[name]
        if sqnr[name] < EXACT_REWRITE_DB:
            text = (
                f"Before any quantization, output {name!r} of the rewritten model agrees with the original to only "
                f"{sqnr[name]:.0f} dB. Unless the model amplifies float rounding that much, this is a fault in vaikit: "
                "please report it. --dump writes both models."
            )
            history.notes += (Note(text, "warning"),)
    progress("Checking the rewrites", 1, 1)


def _dump(folder: Path | None, name: str, model: ir.Model, *, by_subgraph: bool = False) -> None:
    """--dump writes each stage as standard ONNX, which Netron opens and onnxruntime runs."""
    if folder is None:
        return
    for part in all_subgraphs(model) if by_subgraph else [None]:
        proto = cpu_model(part) if part else to_standard_onnx(model)
        with staged_file(folder / (f"{name}_{part.name}.onnx" if part else f"{name}.onnx")) as path:
            path.write_bytes(proto.SerializeToString(deterministic=True))
