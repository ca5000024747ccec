"""This module checks the compiled code, and fills a deployment folder with it."""

import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from vaikit import runtime, xmodel
from vaikit.arch import Target
from vaikit.compiler.compiled import Compiled
from vaikit.compiler.reporting import with_shortcuts
from vaikit.compiler.variant import Variant, save_quantized
from vaikit.cost.loops import runs_of_nodes
from vaikit.deployment import checks, contents
from vaikit.deployment.manifest import write_manifest
from vaikit.deployment.shortcuts import write_shortcuts
from vaikit.errors import MachineCodeError
from vaikit.ir.interface import interface_of
from vaikit.ir.memory import release_garbage
from vaikit.ir.storage import save_model
from vaikit.ir.subgraphs import Subgraph, all_subgraphs, subgraphs
from vaikit.quantize import calibrated_ranges
from vaikit.records import Check, ProgramCost, Progress, Report
from vaikit.reference import execute
from vaikit.report import partition_json, render_html
from vaikit.report.costs import program_cost
from vaikit.runtime import Arrays, Json
from vaikit.sim import Simulator
from vaikit.xmodel.assemble import companion_files


def write_xmodel(folder: Path, name: str, compiled: Compiled, target: Target, progress: Progress) -> list[Check]:
    """Writes the xmodel and its self-test, and checks the file as it reads back. Our own code must pass."""
    progress("Checking the machine code", 0, len(compiled.graphs))
    data = xmodel.sealed(xmodel.write_xmodel(compiled.xmodel))
    graph = xmodel.read_xmodel(data)
    results = checks.static_checks(graph, compiled.unlocked, target.clock_mhz)
    if compiled.step_of_instruction or not results[-1].passed:
        _require(results)
    programs = {program.name: program for program in xmodel.dpu_subgraphs(graph)}
    selftest: Arrays = {}
    problems = []
    for done, each in enumerate(compiled.graphs, 1):
        program = programs[compiled.subgraph_name(each)]
        noise = checks.noise_inputs(program, seed=0)
        inputs, outputs = (
            {tensor.name: arrays[compiled.tensor_name(each, tensor.name)].reshape(tensor.shape) for tensor in tensors}
            for arrays, tensors in ((noise, each.inputs), (Simulator(program).run(noise), each.outputs))
        )
        problems += checks.differences(each.name, outputs, execute(each, inputs))
        selftest |= contents.selftest_arrays(each, inputs, outputs)
        progress("Checking the machine code", done, len(compiled.graphs))
    results.append(checks.agreement_check(problems))
    if compiled.step_of_instruction:
        _require(results)
    (folder / _xmodel_name(name)).write_bytes(data)
    for filename, text in companion_files(graph, _xmodel_name(name), data).items():
        (folder / filename).write_text(text, encoding="utf-8")
    runtime.write_arrays(folder / runtime.SELFTEST, selftest)
    return results


def _xmodel_name(name: str) -> str:
    return f"{name}.xmodel"


def _require(results: Sequence[Check]) -> None:
    if failed := [f"{check.title}: {check.detail}" for check in results if check.passed is False]:
        raise MachineCodeError(
            "The machine code fails vaikit's own checks, so nothing was written. Please report this, with the model. "
            "Meanwhile, --cpu LAYER keeps a layer off the DPU.\n  " + "\n  ".join(failed)
        )


def program_costs(variants: Sequence[Variant], compiled: Compiled, target: Target) -> dict[str, ProgramCost]:
    runs = {node: count for variant in variants for node, count in runs_of_nodes(variant.model.graph).items()}
    parts = [part for variant in variants for part in all_subgraphs(variant.model)]
    calls = {part.name: part.calls * math.ceil(runs[part.nodes[0]]) for part in parts}
    programs = {program.name: program for program in xmodel.dpu_subgraphs(compiled.xmodel)}
    return {
        each.name: program_cost(
            programs[compiled.subgraph_name(each)],
            each,
            compiled.step_of_instruction.get(each.name),
            calls[each.name],
            target,
        )
        for each in compiled.graphs
    }


def write_deployment(
    folder: Path,
    report: Report,
    variants: Sequence[Variant],
    compiled: Compiled | None,
    costs: dict[str, ProgramCost],
    target: Target,
    pad: bool,
) -> Report:
    """Writes everything but the xmodel, and returns the report as it was written, with what `predict` is spared."""
    if compiled:
        checks.refuse_failed_forms(compiled.xmodel, target)
    contents.write_runner(folder)
    history = variants[-1].history
    shortcuts = write_shortcuts(folder, variants[-1].model, history.task, history.preprocessing)
    report = with_shortcuts(report, variants[-1].model, target, shortcuts)
    (folder / contents.PARTITION).write_text(json.dumps(partition_json(report), indent=1) + "\n")
    (folder / contents.REPORT).write_text(render_html(report), encoding="utf-8", errors="replace")
    (folder / contents.HOST).mkdir()
    entries = [
        {
            **contents.describe_interface(variant.model),
            "steps": _write_steps(folder, variant, compiled, costs),
            **_write_graphs(folder, variant),
        }
        for variant in variants
    ]
    manifest = {
        "name": report.name,
        "target": {
            "name": target.name,
            "fingerprint": target.fingerprint_hex,
            "cores": target.cores,
            "clock_mhz": target.clock_mhz,
        },
        "xmodel": compiled and _xmodel_name(report.name),
        "preprocessing": history.preprocessing,
        "sample_rate": history.sample_rate,
        "task": history.task,
        "shortcuts": shortcuts,
        "pad": pad,
        "independent_samples": all(interface_of(variant.model).independent_samples for variant in variants),
        "ranges": _joined_ranges(variants),
        "variants": entries,
    }
    write_manifest(folder, manifest)
    return report


def _write_steps(
    folder: Path, variant: Variant, compiled: Compiled | None, costs: dict[str, ProgramCost]
) -> list[Json]:
    graphs = {graph.name: graph for graph in compiled.graphs} if compiled else {}

    def on_dpu(subgraph: Subgraph) -> Json:
        assert compiled is not None
        graph = graphs[subgraph.name]
        in_file = compiled.subgraph_name(graph), partial(compiled.tensor_name, graph)
        return contents.dpu_step(graph, *in_file, subgraph.calls, costs[graph.name].cycles)

    return contents.write_steps(folder, subgraphs(variant.model), on_dpu)


def _write_graphs(folder: Path, variant: Variant) -> Json:
    release_garbage(variant.model)
    names: dict[str, str | None] = {}
    for kind, model in (("float", variant.imported), ("rewritten", variant.rewritten), ("quantized", variant.model)):
        name = f"{contents.HOST}/{kind}{variant.suffix}.onnx"
        names[f"{kind}_graph"] = None if model is None else name
        if kind == "quantized":
            save_quantized(variant, folder / name)
        elif model is not None:
            save_model(model, folder / name)
    return names


def _joined_ranges(variants: Sequence[Variant]) -> dict[str, list[float]]:
    joined: dict[str, list[float]] = {}
    for variant in variants:
        inputs = {port.name for port in interface_of(variant.model).inputs}
        for name, (low, high) in calibrated_ranges(variant.model).items():
            if name in inputs:
                known = joined.get(name, [low, high])
                joined[name] = [min(low, known[0]), max(high, known[1])]
    return joined
