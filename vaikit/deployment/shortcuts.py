"""Finds the shortcuts that `predict` takes around a deployment's first and last CPU steps.

The entry is a table from each pixel's byte to the DPU's int8. The decoder computes a detector's boxes for only those
candidates whose int8 scores can pass. Each is left out where the graph does not allow it.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from vaikit.deployment.row_programs import NotByRow, RowsDiffer, RowTracer, flat_indices
from vaikit.errors import DataError
from vaikit.ir.export import export_nodes
from vaikit.ir.interface import interface_of
from vaikit.ir.metadata import is_on_dpu, placed_position, position_of
from vaikit.ir.nodes import bodies_of, computed_inputs, is_python, values_read
from vaikit.runtime import Arrays, Json, dequantize, quantize, write_arrays
from vaikit.runtime.data.images import ImageInput
from vaikit.runtime.data.ports import sample_shape, stacks_samples
from vaikit.runtime.frames.results import columns

SHORTCUTS = "shortcuts.npz"
_MOST_GROUPS = 32


def write_shortcuts(folder: Path, model: ir.Model, task: Json | None, preprocessing: Json | None) -> Json | None:
    """Writes the shortcuts' tables, and returns their entry in the manifest."""
    interface = interface_of(model)
    if not task or interface.states or len(interface.inputs) != 1 or not any(map(is_on_dpu, model.graph)):
        return None
    port = dataclasses.asdict(interface.inputs[0])
    if stacks_samples(port) and port["shape"][0] != 1:
        return None
    try:
        image = ImageInput(preprocessing, sample_shape(port) or (), port["dtype"])
    except DataError:  # `predict` gives the reason. The task still serves `evaluate`.
        return None
    tables: Arrays = {}
    entry = decoder = None
    with contextlib.suppress(NotByRow):
        entry = _stored(_entry(model, image), tables)
    with contextlib.suppress(NotByRow):
        decoder = _stored(_decoder(model, task), tables)
    if not tables:
        return None
    write_arrays(folder / SHORTCUTS, tables)
    return {"file": SHORTCUTS, "entry": entry, "decoder": decoder}


def _stored(described: Any, tables: Arrays) -> Any:
    """Moves the arrays of a description into `tables`, and leaves their names in their place."""
    if isinstance(described, np.ndarray):
        name = f"table_{len(tables)}"
        tables[name] = np.ascontiguousarray(described, np.int32 if described.dtype == np.int64 else None)
        return name
    if isinstance(described, dict):
        return {key: _stored(item, tables) for key, item in described.items()}
    return [_stored(item, tables) for item in described] if isinstance(described, list) else described


def _standard_form(model: ir.Model, results: Sequence[ir.Value]) -> dict[ir.Value, ir.Value]:
    """Exports the CPU nodes that lead to `results`, since some may be in the DPU's vocabulary.

    Returns the twin of each result, and of each value that those nodes start from.
    """
    needed, nodes = dict.fromkeys(results), []
    for node in reversed(model.graph):
        if needed.keys() & node.outputs and not (is_on_dpu(node) or is_python(node) or bodies_of(node)):
            nodes.append(node)
            needed |= dict.fromkeys(computed_inputs(node))
    made = {value for node in nodes for value in node.outputs}
    inputs, outputs = [value for value in needed if value not in made], [value for value in results if value in made]
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(export_nodes(nodes[::-1], inputs, outputs))).graph
    return dict(zip([*inputs, *outputs], [*graph.inputs, *graph.outputs], strict=True))


def _entry(model: ir.Model, image: ImageInput) -> Json:
    """The input must reach the rest of the model through one DPU tensor alone, and pixel by pixel."""
    source = model.graph.inputs[0]
    in_front, entries = {source}, list[ir.Value]()
    for node in model.graph:
        if reached := [value for value in values_read(node) if value in in_front]:
            if is_on_dpu(node):
                entries += reached
            else:
                in_front.update(node.outputs)
    if len(set(entries)) != 1 or in_front.intersection(model.graph.outputs):
        raise NotByRow
    target, indices = entries[0], flat_indices(source)
    pixels = indices.reshape(image.channels, -1).T if image.channels_first else indices.reshape(-1, image.channels)
    if (wanted := flat_indices(target)).size != pixels.size:
        raise NotByRow
    twins = _standard_form(model, [target])

    def channels_of(index: np.ndarray) -> np.ndarray:
        channels = (index[0, :, None] == pixels[0]).argmax(1)
        if not np.array_equal(index, pixels[:, channels]):
            raise NotByRow
        return channels

    tracer = RowTracer({twins.get(source, source): lambda index: image.levels[:, channels_of(index)]})
    result = tracer.trace(twins[target], wanted.reshape(pixels.shape))
    read, position = tracer.nodes[result], position_of(target)
    if read["op"] != "Read" or position is None or np.isnan(read["levels"]).any():
        raise NotByRow
    return {
        "value": target.name,
        "shape": wanted.shape,
        "position": position,
        "channels": [image.order[channel] for channel in channels_of(read["offsets"][:, None] + read["columns"])],
        "table": quantize(np.broadcast_to(read["levels"], image.levels.shape), position),
    }


def _decoder(model: ir.Model, task: Json) -> list[Json]:
    """Splits the candidates into groups that are computed alike, and traces each."""
    if task["kind"] != "detect" or task["classes"]:
        raise NotByRow
    outputs = {value.name: value for value in model.graph.outputs}
    parts = {key: task[key] for key in ("boxes", "scores", "objectness") if task[key]}
    indices = {key: columns(part, flat_indices(outputs[part["output"]])) for key, part in parts.items()}
    twins = _standard_form(model, list(dict.fromkeys(outputs[part["output"]] for part in parts.values())))
    leaves = {
        twin: functools.partial(_int8_levels, placed_position(value))
        for value, twin in twins.items()
        if is_on_dpu(value.producer())
    }
    groups, waiting = list[Json](), [np.arange(len(indices["boxes"]))]
    while waiting:
        numbers, tracer = waiting.pop(), RowTracer(leaves)
        try:
            traced = {key: tracer.trace(twins[outputs[parts[key]["output"]]], indices[key][numbers]) for key in parts}
        except RowsDiffer as error:
            waiting += [numbers[~error.like_first], numbers[error.like_first]]
            if len(groups) + len(waiting) > _MOST_GROUPS:
                raise
            continue
        boxes, *factors = traced.values()
        factors = [tracer.pointwise("Sigmoid", factor) if task["logits"] else factor for factor in factors]
        scores = tracer.pointwise("Mul", *factors) if len(factors) > 1 else factors[0]
        nodes, renumbered = tracer.program([boxes, scores])
        boxes, scores = renumbered[boxes], renumbered[scores]
        gate = _gate(nodes, scores)
        groups.append({"numbers": numbers, "nodes": nodes, "boxes": boxes, "scores": scores, "gate": gate})
    return groups


def _int8_levels(position: int, _: np.ndarray) -> np.ndarray:
    """The levels go in the order of the unsigned byte, which is how the runtime looks them up."""
    return dequantize(np.arange(256).astype(np.int8), position)[:, None]


def _gate(nodes: Sequence[Json], scores: int) -> Json | None:
    """Finds a Read that bounds a candidate's best score, and the bound at each of its levels."""

    def factors(number: int) -> list[int]:
        node = nodes[number]
        return [factor for each in node["inputs"] for factor in factors(each)] if node["op"] == "Mul" else [number]

    reads = [each for each in factors(scores) if nodes[each]["op"] == "Read"]
    if not reads or any(nodes[each]["op"] not in ("Read", "Constant") for each in factors(scores)):
        return None
    # Of a product, the narrowest factor that varies is tested, such as an objectness. Others count at their largest.
    tested, others = min(reads, key=lambda each: len(nodes[each]["columns"])), factors(scores)
    others.remove(tested)
    levels = nodes[tested]["levels"]
    bounds = (np.abs(levels) if others else levels).max(1) * math.prod(
        np.abs(nodes[each].get("levels", nodes[each].get("table"))).max() for each in others
    )
    return None if np.isnan(bounds).any() else {"node": tested, "bounds": bounds}
