"""Accuracy is bought with time: a little for every transformer, and as much as --min-sqnr asks for in any model."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.compiler import stages
from vaikit.compiler.options import Options
from vaikit.compiler.preparing import spread_samples
from vaikit.compiler.variant import Variant
from vaikit.constraints.fallbacks import Fallback, fallback_of, set_fallback
from vaikit.cost.estimate import RunTimes
from vaikit.data import Samples
from vaikit.errors import DataError, ModelError
from vaikit.ir import ops
from vaikit.ir.matching import downstream
from vaikit.ir.metadata import is_on_dpu, joined_layers, layers_of
from vaikit.ir.nodes import bodies_of, dpu_op, known_shape, remove_dead_nodes, values_read
from vaikit.partition import partition
from vaikit.precision.planning import Planner, PrecisionPlan
from vaikit.precision.sensitivity import Grids, measure_harms, roundings_of
from vaikit.precision.widening import Widening, can_widen, widen
from vaikit.quantize.comparison import OutputNoise
from vaikit.quantize.network import DpuNetwork
from vaikit.quantize.runs import Stream
from vaikit.records import Note, Progress, Rewrite
from vaikit.reference import FloatExecutor, QuantizedExecutor
from vaikit.report.figures import count
from vaikit.transforms.transformers.editing import marked_positions

# With no --min-sqnr, a transformer's layers are widened towards this, for at most this share of its time.
_DEFAULT_DB, _DEFAULT_SHARE = 30, 0.15
# Attention on the DPU loses about this much itself, so more would gain little.
_BESIDE_ATTENTION_DB = 24
# Other data than the calibration set comes out a little worse.
_MARGIN_DB = 0.5
_MOST_ROUNDS = 6
# A result that is this much better than was asked for is worth one more try at a cheaper plan.
_OVERSHOOT_DB = 1.5

_WIDENED = "A convolution gets more than eight bits of its input, its weights or its result, for more work on the DPU."


def widen_transformer(variant: Variant, samples: Samples, target: Target, progress: Progress) -> None:
    """A few layers of a trained transformer do most of the harm, and only data can tell which."""
    if variant.is_finished or samples.synthetic or not marked_positions(variant.model.graph):
        return
    probed = _before_decisions(variant.model)
    network, grids = DpuNetwork(probed.graph), Grids(marked_positions(probed.graph))
    convolved = {value for layer in network.layers if layer.is_convolution for value in (layer.inputs[0], layer.output)}
    convolved |= {value for value in network.entries if not any(map(_is_attention, value.consumers()))}
    if not (roundings := [each for each in roundings_of(network, grids) if each.values[0] in convolved]):
        return
    harms = measure_harms(probed, roundings, grids, spread_samples(samples, probed), progress)
    planner = Planner(times := RunTimes(probed, target), harms, grids)
    wanted = _BESIDE_ATTENTION_DB if any(map(_is_attention, probed.graph)) else _DEFAULT_DB
    plan = planner.widest(_noise(wanted), _DEFAULT_SHARE * times.estimate().total_ms)
    _apply(variant, planner.widenings(plan), target)


def _is_attention(node: ir.Node) -> bool:
    return isinstance(dpu_op(node), ops.BatchMatMul)


def _before_decisions(model: ir.Model) -> ir.Model:
    """Returns a copy that ends at real values. An argmax or a decoder would hide small errors, and magnify others."""
    copy = model.clone()
    graph, decided = copy.graph, downstream(copy.graph, lambda node: bool(bodies_of(node)))
    ends, reached = [], list(graph.outputs)
    for value in reached:
        if value.dtype == ir.DataType.FLOAT and value.producer() not in decided:
            ends += [value] if value.producer() else []
        elif (producer := value.producer()) is not None:
            reached += [each for each in values_read(producer) if each not in reached]
    graph.outputs.clear()
    graph.outputs.extend(ends)
    remove_dead_nodes(graph)
    return copy


def _noise(sqnr_db: float) -> float:
    return 10 ** (-sqnr_db / 10)


def _apply(variant: Variant, widenings: Sequence[Widening], target: Target) -> int:
    """Widens the layers that match those of another copy or placement of the model. Returns how many there were."""

    def key(node: ir.Node) -> tuple[object, ...]:
        return layers_of(node), dpu_op(node), *(known_shape(value) for value in node.inputs)

    alike: dict[tuple[object, ...], list[ir.Node]] = {}
    for node in filter(is_on_dpu, variant.model.graph):
        alike.setdefault(key(node), []).append(node)

    def match(node: ir.Node) -> ir.Node | None:
        found = alike.get(key(node), [])
        return found[0] if len(found) == 1 else next((each for each in found if each.name == node.name), None)

    matched = []
    for each in widenings:
        nodes = [found for node in each.nodes if (found := match(node)) is not None]
        if len(nodes) == len(each.nodes) and can_widen(nodes, each.widths, target):
            matched.append(dataclasses.replace(each, nodes=nodes))
    if matched:
        widened = [layers_of(node) for each in matched for node in each.nodes]
        variant.history.rewrites += tuple(Rewrite("widen", _WIDENED, layers) for layers in widened)
        widen(variant.model, matched)
        partition(variant.model, target, cpu_layers=variant.history.cpu_layers)
        stages.add_suffix(variant)
    return sum(len(each.nodes) for each in matched)


class SqnrSearch:
    """The search plans from each rounding's harm, measures the plan, and corrects its forecast by what it found."""

    def __init__(self, placed: Variant, samples: Samples, target: Target, options: Options, progress: Progress) -> None:
        """`placed` is not quantized yet."""
        assert options.min_sqnr is not None and placed.imported is not None
        self._samples, self._target, self._options = samples, target, options
        self._wanted, self._progress, self._imported = options.min_sqnr, progress, placed.imported
        self._placed, self._feeds = placed, spread_samples(samples, placed.imported)
        if samples.synthetic:
            raise DataError("--min-sqnr measures accuracy, which needs real inputs. Give them with --calib.")
        if all(value.dtype != ir.DataType.FLOAT for value in placed.imported.graph.outputs):
            raise ModelError(
                "--min-sqnr needs an output of real numbers. Name one, such as the scores, with --outputs."
            )

    def run(self) -> Variant:
        """Returns the quantized variant that is estimated fastest, of those tried that are accurate enough."""
        first, _ = self._built((), ())
        if (start_db := self._measured(first)) >= self._wanted:
            return self._noting(first, f"was met with no change: {start_db:.1f} dB.")
        model, grids = self._placed.model, Grids({}, first.model)
        harms = measure_harms(model, roundings_of(DpuNetwork(model.graph), grids), grids, self._feeds, self._progress)
        planner = Planner(times := RunTimes(model, self._target), harms, grids)
        in_loops = [node for body in model.graph.subgraphs() for node in body if is_on_dpu(node)]
        sqnr_db, best_db, plan, tried, looped = start_db, start_db, PrecisionPlan(), [PrecisionPlan()], list[ir.Node]()
        passing: list[tuple[float, Variant, str]] = []
        for _ in range(_MOST_ROUNDS):
            # Layers in loops are not probed. They are to blame where the others cannot explain the error.
            leaves_loops = bool(in_loops) and not looped and not passing and 4 * planner.noise(plan) < _noise(sqnr_db)
            looped = in_loops if leaves_loops else looped
            if not leaves_loops:
                allowed = planner.noise(plan) * _noise(self._wanted + _MARGIN_DB * len(tried) - sqnr_db)
                may_empty = self._options.allow_cpu_only or bool(in_loops)
                plan = planner.cheapest(allowed, may_widen=self._options.backend == "native", may_empty=may_empty)
                if plan in tried:
                    break
                tried.append(plan)
            variant, changes = self._built(planner.widenings(plan), (*plan.moved, *looped))
            if not any(map(is_on_dpu, variant.model.graph.all_nodes())) and not self._options.allow_cpu_only:
                break
            best_db = max(best_db, sqnr_db := self._measured(variant))
            if sqnr_db >= self._wanted:
                total_ms = RunTimes(variant.model, self._target).estimate().total_ms
                passing.append((total_ms, variant, f"{changes} That gave {sqnr_db:.1f} dB, from {start_db:.1f}"))
            if len(passing) > 1 or (passing and sqnr_db < self._wanted + _OVERSHOOT_DB):
                break
        if not passing:
            raise ModelError(
                f"--min-sqnr {self._wanted:g} cannot be reached with the DPU: the best that was tried gave "
                f"{best_db:.1f} dB, and no change gives {start_db:.1f}. Ask for less, or compile with --placement cpu."
            )
        total_ms, variant, text = min(passing, key=lambda each: each[0])
        before = times.estimate().total_ms
        return self._noting(variant, f"{text}, and a run is estimated at {total_ms:.3g} ms, from {before:.3g}.")

    def _noting(self, variant: Variant, text: str) -> Variant:
        variant.history.notes += (Note(f"--min-sqnr {self._wanted:g} {text}"),)
        return variant

    def _built(self, widenings: Sequence[Widening], moved: Collection[ir.Node]) -> tuple[Variant, str]:
        """Returns a quantized variant with those changes, and a phrase that tells them."""
        placed, layers = self._placed, sorted(joined_layers(moved))
        variant = dataclasses.replace(placed, model=placed.model.clone(), history=dataclasses.replace(placed.history))
        if layers:
            assert placed.request is not None
            request = dataclasses.replace(placed.request, cpu_layers=(*placed.request.cpu_layers, *layers))
            again = stages.place_variant(placed, self._target, request, self._samples)
            variant.model = again.model
            variant.history.cpu_times, variant.history.rewrites = again.history.cpu_times, again.history.rewrites
            variant.request = None  # What other flags would gain can no longer be told without data.
            for node in variant.model.graph.all_nodes():
                if fallback_of(node) is Fallback.REQUESTED and {*layers_of(node)}.isdisjoint(placed.history.cpu_layers):
                    set_fallback(node, Fallback.ACCURACY)
        widened = _apply(variant, widenings, self._target)
        stages.quantize_variant(variant, self._samples, self._target, self._options, self._progress)
        heavy = sum(isinstance(dpu_op(node), ops.Convolution | ops.BatchMatMul) for node in moved)
        changes = [f"widened {count(widened, 'layer')}"] * bool(widened)
        changes += [f"moved {count(heavy or len(moved), 'layer')} to the CPU"] * bool(moved)
        return variant, " and ".join(changes) + "."

    def _measured(self, variant: Variant) -> float:
        """Returns the worst output's SQNR, on the calibration data and on the samples that the report will show."""
        noise = OutputNoise(self._imported)
        streams = Stream(FloatExecutor(self._imported)), Stream(QuantizedExecutor(variant.model))
        for feeds in self._feeds:
            noise.add(*(stream.run([feeds]) for stream in streams))
        shown = variant.history.accuracy.output_sqnr_db if variant.history.accuracy else {}
        return min(itertools.chain(noise.sqnr_db.values(), shown.values()), default=math.inf)


def quantize_all(
    variants: Sequence[Variant], data: Sequence[Samples], target: Target, options: Options, progress: Progress
) -> list[Variant]:
    stages.record_usage(variants, data, options)
    quantized = []
    for variant, samples in zip(variants, data, strict=True):
        if options.min_sqnr is None:
            if options.backend == "native":
                widen_transformer(variant, samples, target, progress)
            stages.quantize_variant(variant, samples, target, options, progress)
        elif variant.is_finished:
            raise ModelError("This model is quantized already. Give --min-sqnr the float model, or leave it out.")
        else:
            variant = SqnrSearch(variant, samples, target, options, progress).run()
        quantized.append(variant)
    return quantized
