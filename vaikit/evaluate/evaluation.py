"""Runs the float and the quantized model side by side on the user's data."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.data.labels import with_labels
from vaikit.data.samples import Samples
from vaikit.evaluate.classification import Scoreboard
from vaikit.ir.interface import interface_of
from vaikit.quantize.comparison import LayerComparison, OutputNoise, collapse_notes
from vaikit.quantize.network import DpuNetwork
from vaikit.quantize.runs import Ranges, Reservoir, Stream, calibrated_ranges, chunks, widen_ranges
from vaikit.records import Accuracy, Evaluation, Note, Progress, no_progress
from vaikit.reference import FloatExecutor, QuantizedExecutor
from vaikit.reference.executors import Feeds
from vaikit.runtime import range_warning

# Every sample counts towards the outputs' figures. Layers are ranked on a draw, as large as this much work allows.
_RANKING_MACS = 3e11
_MOST_RANKING_SAMPLES = 64
_MOST_SUSPECTS = 64
_APPROXIMATION_SAMPLES = 8


def evaluate(
    imported: ir.Model,
    partitioned: ir.Model,
    quantized: ir.Model,
    samples: Samples,
    *,
    labels: Any = None,
    progress: Progress = no_progress,
) -> Evaluation:
    """Outputs are compared with `imported`, and layers with `partitioned`, the model just before it was quantized."""
    executor = QuantizedExecutor(quantized)
    floats, integers = Stream(FloatExecutor(imported)), Stream(executor)
    noise = OutputNoise(quantized)
    board = Scoreboard(_thresholds(imported), samples.per_call)
    network = DpuNetwork(quantized.graph)
    suspects = min(len(network.values), _MOST_SUSPECTS)
    reservoir = Reservoir(int(np.clip(_RANKING_MACS / (network.macs * suspects + 1), 2, _MOST_RANKING_SAMPLES)))
    ranges: Ranges = {}
    count, has_labels = 0, False
    for chunk in chunks(executor, (samples if labels is None else with_labels(samples, labels)).calls()):
        feeds = [call.feeds for call in chunk]
        for call in chunk:
            reservoir.offer(floats.with_state(call.feeds))
            widen_ranges(ranges, call.feeds)
            count += len(call.labels)
            has_labels |= call.labels[0] is not None
        exact, found = floats.run(feeds), integers.run(feeds)
        noise.add(exact, found)
        for index, call in enumerate(chunk):
            board.add(exact, found, index, call.labels)
        progress("Evaluating", count, max(samples.expected, count + 1))
    progress("Evaluating", count, count)

    comparison, drawn = LayerComparison(FloatExecutor(partitioned), executor), reservoir.shuffled()
    comparison.measure(drawn)
    comparison.measure_harm(drawn, suspects, progress)
    accuracy = Accuracy(count, False, noise.sqnr_db, comparison.ranking(), ranges)
    folder = samples.reader.folder
    notes = (
        *samples.notes,
        *_range_notes(calibrated_ranges(quantized), ranges),
        *(_label_notes(board, folder.named_classes if folder and labels is None else 0) if has_labels else ()),
        *collapse_notes(accuracy.output_sqnr_db, accuracy.layers),
    )
    return Evaluation(accuracy, board.top_k, board.agreement, notes)


def approximation_sqnr(exact: ir.Model, approximate: ir.Model, samples: Iterable[Feeds]) -> dict[str, float]:
    """Measures how close two float models' outputs are, in dB, on the first few samples."""
    noise = OutputNoise(exact)
    executor = FloatExecutor(exact)
    streams = Stream(executor), Stream(FloatExecutor(approximate))
    for chunk in chunks(executor, itertools.islice(samples, _APPROXIMATION_SAMPLES)):
        noise.add(*(stream.run(chunk) for stream in streams))
    return noise.sqnr_db


def _thresholds(model: ir.Model) -> dict[str, float]:
    """Finds where each output's single score turns from no to yes: a probability at a half, and a logit at 0."""
    thresholds = dict.fromkeys((port.name for port in interface_of(model).outputs), 0.0)
    for output in model.graph.outputs:
        node = output.producer()
        while node is not None and node.op_type in ("Identity", "Reshape", "Squeeze", "Flatten") and node.inputs[0]:
            node = node.inputs[0].producer()
        if output.name in thresholds and node is not None and node.op_type in ("Sigmoid", "HardSigmoid"):
            thresholds[output.name] = 0.5
    return thresholds


def _range_notes(calibrated: Ranges, seen: Ranges) -> list[Note]:
    texts = (range_warning(name, calibrated[name], seen[name]) for name in seen if name in calibrated)
    return [Note(text, "warning") for text in texts if text]


def _label_notes(board: Scoreboard, folders: int) -> list[Note]:
    if not board.classes:
        return [Note("The labels were not used: no output of the model gives a sample one row of class scores.")]
    if not folders:
        return []
    if folders != board.classes:
        text = (
            f"The data has {folders} class folders, but the model has {board.classes} classes, so top-1 may mean "
            "nothing. Name each folder by its class number, or give --labels."
        )
        return [Note(text, "warning")]
    return [Note("Classes are numbered by their folders' names, in alphabetical order.")]
