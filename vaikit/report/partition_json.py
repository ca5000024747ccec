"""Writes the JSON of partition.json, `vaikit inspect --json` and `vaikit evaluate --json`."""

import math
from dataclasses import asdict
from typing import Any

from vaikit.records import Accuracy, Estimate, Evaluation, PlacedNode, PlacedSubgraph, ProgramCost, Report

FORMAT = 1


def partition_json(report: Report) -> dict[str, Any]:
    programs = {program.subgraph: program for program in report.programs}
    placement = report.placement
    document = {
        "format": FORMAT,
        "name": report.name,
        "fingerprint": report.target.fingerprint,
        "target": asdict(report.target),
        "inputs": [asdict(tensor) for tensor in report.inputs],
        "outputs": [asdict(tensor) for tensor in report.outputs],
        "dpu_mac_share": placement.dpu_mac_share,
        "dpu_subgraphs": placement.dpu_subgraphs,
        "crossings": report.crossings,
        "estimated_dpu_cycles": report.dpu_cycles if programs else None,
        "estimated_dpu_ms": report.dpu_milliseconds if programs else None,
        "estimate": _estimate(report.estimate),
        "board_memory_bytes": report.board_memory_bytes if programs else None,
        "host_cpu_seconds": report.cpu_seconds,
        "notes": [asdict(note) for note in report.notes],
        "checks": [asdict(check) for check in report.checks],
        "with_approximate": report.with_approximate and asdict(report.with_approximate),
        "approximation_sqnr_db": report.approximation_sqnr_db,
        "subgraphs": [_subgraph(subgraph, programs.get(subgraph.name)) for subgraph in report.subgraphs],
        "rewrites": [asdict(rewrite) for rewrite in report.rewrites],
        "accuracy": report.accuracy and asdict(report.accuracy) | {"metrics": _metrics(report.accuracy)},
    }
    return plain(document)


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
        "top_k": [{"k": top.k, "float": top.float_share, "int8": top.int8_share} for top in evaluation.top_k],
        "agreement": evaluation.agreement,
        "input_ranges": accuracy.input_ranges,
        "layers": [asdict(layer) for layer in accuracy.layers],
        "notes": [asdict(note) for note in evaluation.notes],
    }
    return plain(document)


def _metrics(accuracy: Accuracy) -> dict[str, Any]:
    return {
        each.name: {"float": each.float_value, "int8": each.int8_value, "samples": each.samples}
        for each in accuracy.metrics
    }


def plain(value: Any) -> Any:
    """Returns the value with lists for tuples, and null for the infinities and NaN that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value


def _estimate(estimate: Estimate) -> dict[str, Any]:
    return {"total_ms": estimate.total_ms, "cpu_ms": estimate.cpu_ms} | asdict(estimate)


def _subgraph(subgraph: PlacedSubgraph, program: ProgramCost | None) -> dict[str, Any]:
    steps = {step.node: step for step in program.steps} if program else {}
    nodes = []
    for node in subgraph.nodes:
        step = steps.get(node.name)
        nodes.append(
            _node(node)
            | ({"cycles": step.cycles, "busy_cycles": step.busy_cycles, "bound": step.bound} if step else {})
        )
    cost = program and {
        field: getattr(program, field)
        for field in ("cycles", "ddr_bytes", "instructions", "busy_cycles", "memory_bytes")
    }
    return {
        "name": subgraph.name,
        "device": subgraph.device,
        "calls": subgraph.calls,
        "inputs": [asdict(tensor) for tensor in subgraph.inputs],
        "outputs": [asdict(tensor) for tensor in subgraph.outputs],
        "cost": cost,
        "nodes": nodes,
    }


def _node(node: PlacedNode) -> dict[str, Any]:
    described = {
        "name": node.name,
        "op": node.op,
        "layers": node.layers,
        "macs": node.macs,
        "ms": node.ms,
        "reasons": [str(reason) for reason in node.reasons],
        "causes": [reason.cause for reason in node.reasons],
        "outputs": [asdict(tensor) for tensor in node.outputs],
    }
    body = [_node(inner) | {"device": inner.device} for inner in node.body]
    return described | ({"iterations": node.iterations, "body": body} if body else {})
