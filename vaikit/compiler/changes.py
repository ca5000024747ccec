"""What other flags would gain is found by placing the model again with them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vaikit.arch import Target
from vaikit.compiler.passes import Request
from vaikit.compiler.stages import described, place_variant
from vaikit.compiler.variant import Variant
from vaikit.cost.estimate import cpu_only_ms
from vaikit.records import Change, Estimate, PlacedSubgraph, Placement, with_inner_subgraphs
from vaikit.transforms.simplify import simplify

# A smaller gain is lost in the estimate's own error.
_NOTABLE_SHARE = 0.02

# Each entry has the flags, what they set in the request, and the title and the text for the report.
_ALTERNATIVES: tuple[tuple[tuple[str, ...], dict[str, Any], str, str], ...] = (
    (
        ("--approximate",),
        {"approximate": True},
        "Approximate the activations",
        "The result changes, and the report then says by how much.",
    ),
    (
        ("--attention", "dpu"),
        {"attention": "dpu"},
        "Run attention on the DPU",
        "It costs a few dB, and needs a form that AMD's compiler is not known to use: try `vaikit probe` first.",
    ),
    (
        ("--placement", "fastest"),
        {"placement": "fastest"},
        "Place by time",
        "Each part then runs where it is estimated to finish first.",
    ),
)


def times_on_cpu(variant: Variant, target: Target) -> tuple[float | None, dict[str, float]]:
    """Returns the CPU's time for the whole model as it was written, and for each DPU node, as far as they are known.

    A stored model may have been placed for another board, or may have no float model beside it.
    """
    if (known := variant.history.cpu_times) and known.rates == target.costs.host:
        return known.alone_ms, known.node_ms
    if variant.imported is None:
        return None, {}
    simplify(model := variant.imported.clone())
    return cpu_only_ms(model, target), {}


def possible_changes(
    variant: Variant, target: Target, subgraphs: Sequence[PlacedSubgraph], now: Estimate
) -> tuple[tuple[Change, ...], Placement | None]:
    """Returns the changes that save time, the best first, and the partition that --approximate would give."""
    text = "The DPU's work does not repay its calls and conversions, and float loses no accuracy."
    changes = [Change("Run it on the CPU alone", text, ("--placement", "cpu"), now.total_ms - now.cpu_only_ms)]
    changes, with_approximate = changes if now.calls_ms else [], None
    named = {reason.flag for part in with_inner_subgraphs(subgraphs) for node in part.nodes for reason in node.reasons}
    request = variant.request or Request()
    for flags, fields, title, text in _ALTERNATIVES if variant.request else ():
        other = replace(request, **fields)
        if other == request or flags[0] not in {*named, "--placement"}:
            continue
        placed = place_variant(variant, target, other)
        # Both sides are rough and not yet quantized, so that neither is credited with what it would pay later.
        changes.append(Change(title, text, flags, variant.placed_ms - placed.placed_ms))
        if other.approximate != request.approximate:
            then = Placement.of(described(placed, target))
            with_approximate = None if then == Placement.of(tuple(subgraphs)) else then
    notable = [change for change in changes if change.saves_ms > _NOTABLE_SHARE * now.total_ms]
    return tuple(sorted(notable, key=lambda change: -change.saves_ms)), with_approximate
