"""Writes the JSON of partition.json, `vaikit inspect --json` and `vaikit evaluate --json`."""

import json
from dataclasses import asdict
from typing import Any

from vaikit.records import Accuracy, Evaluation, PlacedNode, PlacedSubgraph, ProgramCost, Report

FORMAT = 1
_PROGRAM_COSTS = ("cycles", "ddr_bytes", "instructions", "busy_cycles", "memory_bytes")
_STEP_COSTS = ("cycles", "busy_cycles", "bound")


def partition_json(report: Report) -> dict[str, Any]:
    programs = {program.subgraph: program for program in report.programs}
    placement, estimate = report.placement, report.estimate
    document = {
        "format": FORMAT,
        "name": report.name,
        "fingerprint": report.target.fingerprint,
        "target": report.target,
        "inputs": report.inputs,
        "outputs": report.outputs,
        "dpu_mac_share": placement.dpu_mac_share,
        "dpu_subgraphs": placement.dpu_subgraphs,
        "crossings": report.crossings,
        "estimated_dpu_cycles": report.dpu_cycles if programs else None,
        "estimated_dpu_ms": report.dpu_milliseconds if programs else None,
        "estimate": {"total_ms": estimate.total_ms, "cpu_ms": estimate.cpu_ms} | asdict(estimate),
        "board_memory_bytes": report.board_memory_bytes if programs else None,
        "host_cpu_seconds": report.cpu_seconds,
        "notes": report.notes,
        "checks": report.checks,
        "with_approximate": report.with_approximate,
        "approximation_sqnr_db": report.approximation_sqnr_db,
        "subgraphs": [_subgraph(subgraph, programs.get(subgraph.name)) for subgraph in report.subgraphs],
        "rewrites": report.rewrites,
        "accuracy": report.accuracy and asdict(report.accuracy) | {"metrics": _metrics(report.accuracy)},
    }
    return _plain(document)


def evaluation_json(evaluation: Evaluation) -> dict[str, Any]:
    accuracy = evaluation.accuracy
    document = {
        "format": FORMAT,
        "samples": accuracy.samples,
        "output_sqnr_db": accuracy.output_sqnr_db,
        "part_sqnr_db": accuracy.part_sqnr_db,
        "output_agreement": accuracy.output_agreement,
        "metrics": _metrics(accuracy),
        "ranked_samples": evaluation.ranked_samples,
        "top_k": [{"k": k, "float": top.float_value, "int8": top.int8_value} for k, top in evaluation.top_k.items()],
        "agreement": evaluation.agreement,
        "input_ranges": accuracy.input_ranges,
        "layers": accuracy.layers,
        "notes": evaluation.notes,
    }
    return _plain(document)


def _metrics(accuracy: Accuracy) -> dict[str, Any]:
    return {
        each.name: {"float": each.float_value, "int8": each.int8_value, "samples": each.samples}
        for each in accuracy.metrics
    }


def _plain(document: dict[str, Any]) -> dict[str, Any]:
    """Returns the document as JSON holds it: with objects for records, and null for infinities and NaN."""
    return json.loads(json.dumps(document, default=asdict), parse_constant=lambda _: None)


def _subgraph(subgraph: PlacedSubgraph, program: ProgramCost | None) -> dict[str, Any]:
    steps = {step.node: _fields(step, _STEP_COSTS) for step in program.steps} if program else {}
    return {
        "name": subgraph.name,
        "device": subgraph.device,
        "calls": subgraph.calls,
        "inputs": subgraph.inputs,
        "outputs": subgraph.outputs,
        "cost": program and _fields(program, _PROGRAM_COSTS),
        "nodes": [_node(node) | steps.get(node.name, {}) for node in subgraph.nodes],
    }


def _fields(record: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: getattr(record, name) for name in names}


def _node(node: PlacedNode) -> dict[str, Any]:
    described = {
        "name": node.name,
        "op": node.op,
        "layers": node.layers,
        "macs": node.macs,
        "ms": node.ms,
        "reasons": [str(reason) for reason in node.reasons],
        "causes": [reason.cause for reason in node.reasons],
        "outputs": node.outputs,
    }
    body = [_node(inner) | {"device": inner.device} for inner in node.body]
    return described | ({"iterations": node.iterations, "body": body} if body else {})
