"""Measures a quantized model against the imported one, and says what is to blame."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.data.annotations import with_boxes, with_masks
from vaikit.data.labels import relabelled, with_labels
from vaikit.data.samples import Batch, Samples
from vaikit.errors import DataError
from vaikit.evaluate.comparison import ModelComparison, UserMetric
from vaikit.evaluate.detection import class_count
from vaikit.evaluate.layouts import evident_detector, find_task
from vaikit.evaluate.outputs import OutputComparison
from vaikit.quantize.comparison import LayerComparison
from vaikit.quantize.network import DpuNetwork
from vaikit.quantize.runs import Ranges, Reservoir, Stream, calibrated_ranges, widen_ranges
from vaikit.records import Accuracy, Evaluation, Note, Progress, Rewrite, no_progress
from vaikit.reference import FloatExecutor, QuantizedExecutor
from vaikit.reference.executors import Feeds
from vaikit.runtime import Json, range_warning
from vaikit.runtime.data.reader import Sample

# Every sample counts towards the outputs' figures. Layers are ranked on a draw, as large as this much work allows.
_RANKING_MACS = 3e11
_MOST_RANKING_SAMPLES = 64
_MOST_SUSPECTS = 64
_APPROXIMATION_SAMPLES = 8
_LAYOUT_SAMPLES = 32
# A compile measures its task on as many calibration samples as this much work allows.
_TASK_MACS = 4e10
_TASK_SAMPLES = 8, 64
# Chosen or sorted outputs also disagree where scores are merely close, so the DPU's own results must be poor too.
_POOR_AGREEMENT, _POOR_DB = 0.5, 15


@dataclasses.dataclass
class Subject:
    """A Subject is a quantized model, with all that it is measured against."""

    imported: ir.Model
    partitioned: ir.Model
    """This is the model just before it was quantized, with which the layers are compared."""
    quantized: ir.Model
    rewrites: Sequence[Rewrite] = ()
    task: Json | None = None


def task_layout(imported: ir.Model, kind: str, samples: Iterable[Feeds]) -> dict[str, Any]:
    """Reads the layout from the first sample for which the model gives anything: a detector may find nothing."""
    executor = FloatExecutor(imported)
    for feeds in itertools.islice(samples, _LAYOUT_SAMPLES):
        outputs = executor.run(feeds)
        if kind != "detect" or all(array.any() for array in outputs.values() if array.dtype.kind == "f"):
            break
    return find_task(imported, kind, dict(feeds), outputs)


def evaluate(
    subject: Subject,
    samples: Samples,
    *,
    labels: Any = None,
    metric: UserMetric | None = None,
    rank_layers: bool = True,
    progress: Progress = no_progress,
) -> Evaluation:
    """Compares the outputs on every sample, and the layers on a draw of them."""
    floats, integers = FloatExecutor(subject.imported), QuantizedExecutor(subject.quantized)
    task = subject.task or evident_detector(subject.imported, next(iter(samples)), floats.run)
    network = DpuNetwork(subject.quantized.graph)
    suspects = min(len(network.values), _MOST_SUSPECTS)
    reservoir = Reservoir(int(np.clip(_RANKING_MACS / (network.macs * suspects + 1), 2, _MOST_RANKING_SAMPLES)))
    comparison, ranges = ModelComparison(floats, integers, task, metric), Ranges()

    def observe(batch: Batch, with_state: Feeds) -> None:
        reservoir.offer(with_state)
        widen_ranges(ranges, batch.feeds)
        progress("Evaluating", comparison.samples, max(samples.expected, comparison.samples + 1))

    comparison.add(_labelled(samples, labels, task).calls(), observe)
    progress("Evaluating", comparison.samples, comparison.samples)

    layers, drawn = LayerComparison(FloatExecutor(subject.partitioned), integers), reservoir.shuffled()
    layers.measure(drawn)
    if rank_layers:
        layers.measure_harm(drawn, suspects, progress)
    accuracy = _with_outputs(Accuracy(comparison.samples, False, {}, layers.ranking(), ranges), comparison)
    accuracy = dataclasses.replace(accuracy, metrics=comparison.metrics())
    calibrated = calibrated_ranges(subject.quantized)
    range_texts = (range_warning(name, calibrated[name], ranges[name]) for name in ranges if name in calibrated)
    notes = (
        *samples.notes,
        *(Note(text, "warning") for text in range_texts if text),
        *_label_notes(comparison, samples, labels is None, metric is not None),
        *_verdict(subject, accuracy, comparison, samples),
    )
    board, ranked = comparison.scoreboard, min(len(drawn) * samples.per_call, comparison.samples)
    return Evaluation(accuracy, board.top_k, board.agreement, notes, ranked)


def judge(
    subject: Subject, samples: Samples, accuracy: Accuracy, held: Sequence[Feeds], unseen: int
) -> tuple[Accuracy, list[Note]]:
    """Completes a compile's accuracy. The weights were not fitted to the first `unseen` of the calls `held`."""
    floats, integers = FloatExecutor(subject.imported), QuantizedExecutor(subject.quantized)
    comparison = ModelComparison(floats, integers, None if samples.synthetic else subject.task)
    batches = [Batch(dict(feeds), [Sample({})] * samples.per_call, samples.per_call) for feeds in held]
    comparison.add(batches[:unseen])
    if not comparison.task and comparison.losses():  # After a softmax, one sample near a tie can pass for a collapse.
        comparison.add(batches[unseen : 4 * unseen])
    accuracy = _with_outputs(accuracy, comparison)
    if (task := comparison.task) and not samples.synthetic:
        # A few samples give a fair SQNR, but too few detections or classes to count.
        count = int(np.clip(_TASK_MACS / (DpuNetwork(subject.quantized.graph).macs + 1), *_TASK_SAMPLES))
        step = max(1, accuracy.samples // count)  # A folder's first files may all be of one class.

        def compared(data: Samples) -> ModelComparison:
            on_task = ModelComparison(floats, integers, task)
            on_task.add(itertools.islice(data.calls(), 0, count * step, step))
            return on_task

        try:
            comparison = compared(_labelled(samples, None, task))
        except DataError:  # Calibration does not need labels, so those of another form are no error here.
            comparison = compared(relabelled(samples, lambda _: None))
        accuracy = dataclasses.replace(accuracy, metrics=(*comparison.metrics(), *comparison.scoreboard.metrics))
    return accuracy, _verdict(subject, accuracy, comparison, samples)


def approximation_sqnr(
    exact: ir.Model, approximate: ir.Model, samples: Iterable[Feeds], *, with_selected: bool = True
) -> dict[str, float]:
    """Measures how close two float models' outputs are, in dB, on the first few samples.

    Selected outputs, such as a detector's best 300, may be left out, since float rounding alone reorders their ties.
    """
    outputs, streams = OutputComparison(exact), [Stream(FloatExecutor(model)) for model in (exact, approximate)]
    for feeds in itertools.islice(samples, _APPROXIMATION_SAMPLES):
        outputs.add(*({name: stack[0] for name, stack in stream.run([feeds]).items()} for stream in streams))
    return outputs.sqnr_db if with_selected else dict(outputs.worst(with_parts=False).values())


def _labelled(samples: Samples, labels: Any, task: Json | None) -> Samples:
    if task and task["kind"] == "detect":
        return with_boxes(samples, labels, class_count(task))
    if task and task["kind"] == "segment":
        return with_masks(samples, labels)
    return samples if labels is None else with_labels(samples, labels)


def _with_outputs(accuracy: Accuracy, comparison: ModelComparison) -> Accuracy:
    return dataclasses.replace(
        accuracy,
        output_sqnr_db=comparison.outputs.sqnr_db,
        part_sqnr_db=comparison.outputs.part_sqnr_db,
        output_agreement=comparison.outputs.agreement,
        measured_samples=min(comparison.samples, accuracy.samples),
    )


def _verdict(subject: Subject, accuracy: Accuracy, comparison: ModelComparison, samples: Samples) -> list[Note]:
    # On noise, a trained model's scores are all but zero, so that their part would always seem lost.
    losses = comparison.losses(with_parts=not samples.synthetic)
    network = DpuNetwork(subject.quantized.graph)
    exits = {network.maker[value].node.name for value in network.exits}
    if not losses and any(layer.sqnr_db < _POOR_DB for layer in accuracy.layers if layer.node in exits):
        poor = ((name, share) for name, share in accuracy.output_agreement.items() if share < _POOR_AGREEMENT)
        losses = [f"only {share:.0%} of output {name!r} agrees with the float model" for name, share in poor]
    blame = _blame(subject, accuracy, comparison, samples) if losses else ""
    return [Note(f"ACCURACY HAS COLLAPSED: {loss}.{blame}", "warning") for loss in losses]


def _blame(subject: Subject, accuracy: Accuracy, comparison: ModelComparison, samples: Samples) -> str:
    """Names the approximations if they fail before any rounding, and otherwise the worst layer."""
    if inexact := [rewrite for rewrite in subject.rewrites if not rewrite.exact]:
        alone = ModelComparison(FloatExecutor(subject.imported), FloatExecutor(subject.partitioned), comparison.task)
        alone.add(itertools.islice(relabelled(samples, lambda _: None).calls(), _APPROXIMATION_SAMPLES))
        errors = [sum(10 ** (-sqnr / 10) for _, sqnr in each.outputs.worst().values()) for each in (alone, comparison)]
        if alone.losses() or errors[0] > errors[1] / 2:
            rules = ", ".join(dict.fromkeys(rewrite.rule for rewrite in inexact))
            return (
                f" An approximation is to blame: most of that is lost before any rounding, by {rules} in "
                f"{len(inexact)} places. Leave out any --approximate, or keep those layers in float with --cpu."
            )
    if not accuracy.layers:
        return ""
    worst = accuracy.layers[0]
    return f" The most harmful layer is {', '.join(worst.layers) or worst.node}. {worst.remedy}"


def _label_notes(comparison: ModelComparison, samples: Samples, are_own: bool, has_metric: bool) -> list[Note]:
    classes = comparison.scoreboard.classes
    is_classifier = not comparison.task or comparison.task["kind"] == "classify"
    if not comparison.labelled or has_metric:
        return []
    if is_classifier and not comparison.scoreboard.labelled:
        text = "The labels were not used: no output is one row of class scores. For boxes or masks, give --task."
        return [Note(text)]
    notes, own_folder = [], samples.reader.folder if are_own else None
    if unlabelled := comparison.samples - comparison.labelled:
        text = f"{unlabelled} of the {comparison.samples} samples have no label"
        if own_folder and own_folder.strays:
            text += f", such as {own_folder.strays[0].name} beside the class folders"
        notes.append(Note(f"{text}. The accuracy is that of the rest.", "warning"))
    if is_classifier and own_folder and own_folder.named_classes:
        if own_folder.named_classes == classes:
            return [*notes, Note("Classes are numbered by their folders' names, in alphabetical order.")]
        text = (
            f"The data has {own_folder.named_classes} class folders, but the model has {classes} classes, so top-1 may "
            "mean nothing. Name each folder by its class number, or give --labels."
        )
        notes.append(Note(text, "warning"))
    return notes
