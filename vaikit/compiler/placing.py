"""A placement is found by trials: each lowers and partitions a copy of the model, and the cost model times it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import onnx_ir as ir

from vaikit.arch import Target
from vaikit.compiler.passes import Lowered, Request, lower_model
from vaikit.constraints.fallbacks import Fallback, is_reserved, set_fallback
from vaikit.cost.cpu import node_ms
from vaikit.cost.estimate import RunTimes
from vaikit.cost.loops import runs_of_nodes
from vaikit.cost.macs import macs_of
from vaikit.ir.matching import VIEWS, is_op
from vaikit.ir.memory import release_garbage
from vaikit.ir.metadata import is_on_dpu
from vaikit.ir.nodes import bodies_of
from vaikit.ir.verifier import verify_graph, verify_partitioned
from vaikit.partition import partition
from vaikit.partition.choice import Chooser
from vaikit.records import Note

# A demotion can strand its neighbours, which the next round finds.
_MOST_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class PlacementTrial:
    simplified: ir.Model
    model: ir.Model
    lowered: Lowered
    times: RunTimes
    demoted: dict[str, Fallback]
    notes: tuple[Note, ...] = ()

    @cached_property
    def total_ms(self) -> float:
        return self.times.estimate(cpu_only=0).total_ms

    @property
    def dpu_subgraphs(self) -> int:
        return sum(part.device == "DPU" for part in self.times.parts)

    @cached_property
    def macs(self) -> tuple[float, float]:
        """These are the MACs on the DPU, and all of them."""
        counts = {node: runs * macs_of(node) for node, runs in self.times.runs.items() if not bodies_of(node)}
        return sum(count for node, count in counts.items() if is_on_dpu(node)), sum(counts.values())

    def meets(self, request: Request) -> bool:
        few_enough = request.max_dpu_subgraphs is None or self.dpu_subgraphs <= request.max_dpu_subgraphs
        return few_enough and self.macs[0] >= (request.min_dpu_share or 0) * self.macs[1]


def find_placement(simplified: ir.Model, target: Target, request: Request, alone_ms: float) -> PlacementTrial:
    """Returns a lowered and partitioned copy. Where no trial meets the user's limits, the gates will say so.

    `alone_ms` is the model's time on the CPU alone.
    """
    found = _best_trial(simplified, target, dataclasses.replace(request, peaks={}), alone_ms)
    if not request.peaks:
        return found
    # The data comes in only once the placement is settled, so that `inspect` finds the same one without it.
    refined = _trial(simplified, target, request, found.demoted, widen=found.lowered.is_widened)
    return dataclasses.replace(refined, notes=found.notes)


def _best_trial(simplified: ir.Model, target: Target, request: Request, alone_ms: float) -> PlacementTrial:
    if request.placement != "fastest":
        everything = {node.name or "" for node in simplified.graph.all_nodes() if request.placement == "cpu"}
        return _trial(simplified, target, request, dict.fromkeys(everything, Fallback.BASELINE))
    widest = _trial(simplified, target, request, {}, widen=True)
    # The arithmetic that a quantized source prescribes is the DPU's, so its layers stay there.
    if widest.lowered.keeps_source_rounding:
        return widest
    usual = _trial(simplified, target, request, {}) if widest.lowered.is_widened else widest
    trials = [usual, widest, *_narrowed(simplified, target, request, widest, for_speed=True)]
    paying = [each for each in trials if each.meets(request) and each.dpu_subgraphs and each.total_ms < alone_ms]
    if paying:
        return min(paying, key=lambda each: each.total_ms)

    # The CPU alone wins. The user came for the DPU, so it gets all that the limits allow.
    kept = next((each for each in (usual, widest) if each.meets(request)), None)
    narrowed = () if kept else _narrowed(simplified, target, request, widest, for_speed=False)
    kept = kept or next((each for each in narrowed if each.meets(request)), usual)
    text = (
        "This model is estimated to run faster on the board's CPU alone. It uses the DPU all the same: "
        "to compare, also build it with --placement cpu."
    )
    is_slower = kept.dpu_subgraphs and kept.total_ms >= alone_ms
    return dataclasses.replace(kept, notes=(Note(text),) if is_slower else ())


def _narrowed(
    simplified: ir.Model, target: Target, request: Request, trial: PlacementTrial, *, for_speed: bool
) -> Iterator[PlacementTrial]:
    """Yields trials with less and less on the DPU."""
    original_ms = _original_ms(simplified, target)
    demoted: dict[str, Fallback] = {}
    for _ in range(_MOST_ROUNDS):
        chooser = Chooser(trial.times, trial.lowered.origins, original_ms)
        least_macs, most = (request.min_dpu_share or 0) * trial.macs[1], request.max_dpu_subgraphs
        slower = chooser.choose(least_macs, None) if for_speed else frozenset()
        surplus = frozenset() if most is None else chooser.choose(least_macs, most, for_speed=for_speed)
        chosen = {name: Fallback.SLOWER if name in slower else Fallback.OVER_LIMIT for name in surplus or slower}
        if chosen.keys() <= demoted.keys():
            return
        demoted = chosen | demoted
        trial = _trial(simplified, target, request, demoted, widen=True)
        yield trial


def _original_ms(simplified: ir.Model, target: Target) -> dict[str, float]:
    return {node.name or "": runs * node_ms(node, target) for node, runs in runs_of_nodes(simplified.graph).items()}


def times_as_written(trial: PlacementTrial, target: Target) -> dict[str, float]:
    """Returns each DPU node's share of the CPU's time for the nodes that it came from, by its name.

    Its own form may suit the CPU far worse, as that of a resize does.
    """
    original_ms = _original_ms(trial.simplified, target)
    origins = {
        node: sorted(names)
        for node, names in trial.lowered.origins.items()
        if node.graph is not None and is_on_dpu(node)
    }
    heirs = Counter(name for names in origins.values() for name in names)
    return {
        node.name or "": sum(original_ms.get(name, 0) / heirs[name] for name in names)
        for node, names in origins.items()
    }


def _trial(
    simplified: ir.Model, target: Target, request: Request, demoted: dict[str, Fallback], *, widen: bool = False
) -> PlacementTrial:
    release_garbage(simplified)
    model = simplified.clone()
    for node in model.graph.all_nodes():
        why = demoted.get(node.name or "")
        # A view may also serve nodes that stay on the DPU, and costs nothing where it does not.
        if why and not is_reserved(node) and (why is Fallback.BASELINE or not is_op(node, *VIEWS)):
            set_fallback(node, why)
    lowered = lower_model(model, target, request, widen=widen)
    verify_graph(model.graph)
    partition(model, target, cpu_layers=request.cpu_layers)
    verify_partitioned(model.graph)
    return PlacementTrial(simplified, model, lowered, RunTimes(model, target), demoted)
