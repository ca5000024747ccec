"""The stages between reading a model and generating code: rewrite, partition, quantize."""

import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import onnx_ir as ir

from vaikit import quantize
from vaikit.arch import Target
from vaikit.compiler.dump import dump_model, dump_subgraphs
from vaikit.compiler.options import Options
from vaikit.compiler.variant import Variant
from vaikit.constraints import cpu_reasons
from vaikit.data import Samples, open_samples, synthetic_samples
from vaikit.errors import ModelError
from vaikit.evaluate import approximation_sqnr
from vaikit.ir.interface import interface_of
from vaikit.ir.nodes import is_on_dpu, layers_of, set_subgraph, subgraph_of
from vaikit.partition import check_cpu_layers, describe, partition
from vaikit.records import Note, PlacedSubgraph, Placement, Progress, Rewrite
from vaikit.transforms import rewrite

# Float32 sums in another order agree to about 100 dB; a wrong rule gives 20 dB or less.
EXACT_REWRITE_DB = 40


def place(
    variants: Sequence[Variant], target: Target, options: Options, progress: Progress, also_cpu: Collection[str] = ()
) -> list[Variant]:
    """New variants, rewritten and partitioned. One that came finished is only checked against the target."""
    placed = []
    for index, variant in enumerate(variants):
        if variant.is_finished:
            _check_fits(variant.model, target)
            placed.append(variant)
            continue
        progress("Rewriting and partitioning", index, len(variants))
        suffix, cpu_layers = suffix_of(index, len(variants)), (*options.cpu, *also_cpu)
        dump_model(options.dump, f"1_imported{suffix}", variant.model)
        check_cpu_layers(variant.model, options.cpu)
        model, rewrites = _partitioned(variant.model, target, options.approximate, cpu_layers)
        for node in model.graph:
            set_subgraph(node, f"{subgraph_of(node)}{suffix}")
        dump_model(options.dump, f"2_rewritten{suffix}", model)
        dump_subgraphs(options.dump, "3_partitioned", model)
        history = dataclasses.replace(
            variant.history, approximate=options.approximate, cpu_layers=cpu_layers, rewrites=tuple(rewrites)
        )
        placed.append(Variant(model, variant.imported, history))
        progress("Rewriting and partitioning", index + 1, len(variants))
    return placed


def suffix_of(index: int, count: int) -> str:
    """Tells one variant's subgraphs and files from those of other lengths."""
    return f"_shape{index}" if count > 1 else ""


def _partitioned(
    imported: ir.Model, target: Target, approximate: bool, cpu_layers: Collection[str]
) -> tuple[ir.Model, list[Rewrite]]:
    model = imported.clone()
    rewrites = rewrite(model, target, approximate=approximate, cpu_layers=cpu_layers)
    remaining = {layer for node in model.graph.all_nodes() for layer in layers_of(node)}
    partition(model, target, cpu_layers=remaining.intersection(cpu_layers), approximate=approximate)
    return model, rewrites


def _check_fits(model: ir.Model, target: Target) -> None:
    for node in filter(is_on_dpu, model.graph):
        for reason in cpu_reasons(node, target):
            raise ModelError(
                f"The model was partitioned for another DPU, and {', '.join(layers_of(node))} does not fit "
                f"{target.name}. {reason.rule} {reason.found} Compile from the float model, or from the xmodel."
            )


def described(variant: Variant, target: Target) -> tuple[PlacedSubgraph, ...]:
    history = variant.history
    return describe(variant.model, target, cpu_layers=history.cpu_layers, approximate=history.approximate)


def placement_with_approximate(variant: Variant, target: Target, now: tuple[PlacedSubgraph, ...]) -> Placement | None:
    """What --approximate would give, if that is anything else."""
    remedies = (reason.remedy for subgraph in now for node in subgraph.nodes for reason in node.reasons)
    history = variant.history
    if history.approximate or variant.imported is None or not any("--approximate" in remedy for remedy in remedies):
        return None
    model, _ = _partitioned(variant.imported, target, True, history.cpu_layers)
    then = Placement.of(describe(model, target, cpu_layers=history.cpu_layers, approximate=True))
    return None if then == Placement.of(now) else then


def open_data(variants: Sequence[Variant], options: Options) -> list[Samples]:
    """Each variant's calibration data. With several lengths, the samples are cropped or padded to each."""
    interfaces = [interface_of(variant.model) for variant in variants]
    if options.calib is None or all(variant.is_finished for variant in variants):
        return [synthetic_samples(interface_of(each.model), imported=each.imported) for each in variants]
    source, opened = options.calib, []
    for interface in reversed(interfaces):
        opened.append(
            open_samples(
                source, interface, preprocessing=options.preprocess, limit=options.calib_limit, fit=len(variants) > 1
            )
        )
        if any(isinstance(part, Iterator) for part in (source.values() if isinstance(source, Mapping) else [source])):
            source = opened[0]  # A generator can be read only once.
    return opened[::-1]


def quantize_all(variants: Sequence[Variant], data: Sequence[Samples], options: Options, progress: Progress) -> None:
    for index, (variant, samples) in enumerate(zip(variants, data, strict=True)):
        if variant.is_finished or not any(map(is_on_dpu, variant.model.graph)):
            continue
        _compare_with_imported(variant, samples, progress)
        variant.rewritten = variant.model.clone()
        accuracy, notes = quantize.quantize(variant.model, samples, effort=options.effort, progress=progress)
        variant.history.accuracy = accuracy
        variant.history.notes += tuple(notes)
        dump_model(options.dump, f"4_quantized{suffix_of(index, len(variants))}", variant.model)
    for variant in variants:
        variant.history.preprocessing = options.preprocess or variant.history.preprocessing


def _compare_with_imported(variant: Variant, samples: Samples, progress: Progress) -> None:
    """Measures what the approximations cost, or else that the rewrites have changed nothing."""
    history, imported = variant.history, variant.imported
    # The rounding that a quantized source prescribes is no longer in the rewritten float model.
    if imported is None or any(each.rule == "absorb_fix_points" for each in history.rewrites):
        return
    progress("Checking the rewrites", 0, 1)
    if not all(each.exact for each in history.rewrites):
        history.approximation_sqnr_db = approximation_sqnr(imported, variant.model, samples)
    elif sqnr := approximation_sqnr(imported, variant.model, itertools.islice(samples, 1)):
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
