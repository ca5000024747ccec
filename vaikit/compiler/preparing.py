"""A transformer is prepared for int8 before it is placed, with statistics from its float model where there is data."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.compiler.passes import Request
from vaikit.compiler.placing import PlacementTrial, find_placement
from vaikit.constraints.fallbacks import Fallback
from vaikit.cost.macs import macs_of
from vaikit.data import Samples
from vaikit.ir import ops
from vaikit.ir.matching import is_op
from vaikit.ir.nodes import bodies_of
from vaikit.partition import reserve_layers
from vaikit.quantize.runs import Stream
from vaikit.records import Note, Rewrite
from vaikit.reference import FloatExecutor
from vaikit.reference.executors import Feeds
from vaikit.transforms.transformers.preparation import Preparation, left_on_cpu

# Means settle on a few samples. Ranges are measured on as many as about ten seconds of one core allow.
_SURVEYED_SAMPLES = 4
_MEASURED_MACS, _FEWEST_SAMPLES, _MOST_SAMPLES = 4e11, 8, 256

_NO_ATTENTION = Note(
    "--attention dpu moved nothing. It takes a softmax between two products of fixed sizes, outside loops, whose "
    "scores are only scaled by a number and masked.",
    "warning",
)


def prepare_and_place(
    simplified: ir.Model, target: Target, request: Request, alone_ms: float, samples: Samples | None
) -> tuple[PlacementTrial, list[Rewrite]]:
    """Returns the placement, and the rewrites that came before it. The samples change constants only."""
    if request.placement == "cpu":
        return find_placement(simplified, target, request, alone_ms), []

    def prepared(on_cpu: Mapping[str, Fallback | None]) -> Preparation:
        model = simplified.clone()
        reserve_layers(model.graph, request.cpu_layers)
        return Preparation(model, target, attention=request.attention == "dpu", on_cpu=on_cpu)

    # Scaling a layer that stays on the CPU would be a waste, so a first placement finds which those are.
    rewrites = (preparation := prepared({})).finish()
    trial = find_placement(preparation.model, target, request, alone_ms)
    on_cpu = left_on_cpu(trial.model)
    if rewrites and (samples is not None or on_cpu):
        del trial
        preparation = prepared(on_cpu)
        if samples is not None and preparation.watched:
            _gather_statistics(preparation, samples)
        rewrites = preparation.finish()
        trial = find_placement(preparation.model, target, request, alone_ms)
    if request.attention == "dpu" and not any(is_op(node, ops.BatchMatMul) for node in trial.model.graph):
        trial = dataclasses.replace(trial, notes=(*trial.notes, _NO_ATTENTION))
    return trial, rewrites


def spread_samples(samples: Samples, model: ir.Model) -> Sequence[Feeds]:
    """Returns as many samples as it is affordable to run the model on, from all parts of the data."""
    macs = sum(macs_of(node) for node in model.graph)
    count = int(np.clip(_MEASURED_MACS / max(macs, 1), _FEWEST_SAMPLES, _MOST_SAMPLES))
    return list(itertools.islice(samples, 0, None, max(1, samples.expected // samples.per_call // count)))[:count]


def _gather_statistics(preparation: Preparation, samples: Samples) -> None:
    kept, watched = spread_samples(samples, preparation.model), preparation.watched
    executor = FloatExecutor(_exposing(preparation.model, watched))

    def runs(chosen: Sequence[Feeds]) -> Iterator[dict[ir.Value, np.ndarray]]:
        stream = Stream(executor)
        for feeds in chosen:
            results = stream.run([feeds])
            yield {value: np.asarray(results[_exposed_name(value)][0]) for value in watched}

    for seen in runs(kept[:: max(1, len(kept) // _SURVEYED_SAMPLES)]):
        preparation.survey(seen)
    for seen in runs(kept):
        preparation.measure(seen)


def _exposed_name(value: ir.Value) -> str:
    return f"{value.name}/watched"


def _exposing(model: ir.Model, watched: Sequence[ir.Value]) -> ir.Model:
    """Returns a copy of the model that also gives those values. A loop stacks its own from all iterations."""
    copy, names = model.clone(), {value.name for value in watched}
    graph = copy.graph
    for scope, loop in ((graph, None), *((body, node) for node in graph for body in bodies_of(node))):
        for value in (*scope.inputs, *(value for node in scope for value in node.outputs)):
            if value.name not in names:
                continue
            scope.append(node := ir.node("Identity", [value]))
            shown = node.outputs[0]
            shown.type, shown.shape = value.type, value.shape
            if loop is not None:
                scope.outputs.append(shown)
                loop.resize_outputs(len(loop.outputs) + 1)
                shown = loop.outputs[-1]
                shown.type = value.type
            shown.name = _exposed_name(value)
            graph.outputs.append(shown)
    return copy
