"""What to do next, the most useful first."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from vaikit.records import main_layer
from vaikit.report.figures import count, decibels, describe_share, some
from vaikit.report.page.facts import Facts, Part

# Below this, the error at an output is more than a tenth of its signal.
LOW_SQNR_DB = 20
_NOTABLE_MAC_SHARE = 0.01


@dataclass(frozen=True)
class Advice:
    title: str
    text: str
    section: str = ""
    """The id of the part of the page that has the details."""


def next_steps(facts: Facts) -> list[Advice]:
    return [*_for_accuracy(facts), *_for_placement(facts), _to_proceed(facts)]


def cpu_flags(facts: Facts) -> dict[str, str]:
    """For each DPU subgraph that is too small, the flags that move it, unless they would also move a larger one."""
    needed = {layer for part in facts.parts if part.on_dpu and not part.is_too_small for layer in part.layers}
    return {part.subgraph.name: _flags(part) for part in facts.too_small if needed.isdisjoint(part.layers)}


def _flags(part: Part) -> str:
    return shlex.join(word for layer in part.layers for word in ("--cpu", layer))


def _for_accuracy(facts: Facts) -> Iterator[Advice]:
    accuracy, worst = facts.report.accuracy, facts.worst_output
    if accuracy and accuracy.synthetic:
        yield Advice("Calibrate on real data", "Compile again with `--calib DATA`: a few hundred typical inputs.")
    elif accuracy and accuracy.layers and worst and worst[1] < LOW_SQNR_DB:
        layer = accuracy.layers[0]
        yield Advice(
            f"Win back accuracy at {main_layer(layer.node, layer.layers)}",
            f"Output {worst[0]} has an SQNR of {decibels(worst[1])}, and this layer causes "
            f"{layer.harm_share:.0%} of the error. {layer.remedy}",
            "accuracy",
        )


def _for_placement(facts: Facts) -> Iterator[Advice]:
    now, better = facts.report.placement, facts.report.with_approximate
    if better:
        yield Advice(
            "Try --approximate",
            f"It gives {count(better.dpu_subgraphs, 'DPU subgraph')} and {count(better.cpu_nodes, 'CPU node')}, in "
            f"place of {now.dpu_subgraphs:,} and {now.cpu_nodes:,}, with {describe_share(better.dpu_mac_share)} of the "
            "MACs on the DPU. The result changes, and the report then says by how much.",
        )
    cause = next((cause for cause in facts.causes if not cause.reason.is_benign), None)
    if cause:
        share = facts.mac_share(cause.macs)
        is_heavy = share >= _NOTABLE_MAC_SHARE
        if is_heavy or (now.dpu_subgraphs != 1 and not better):
            kept = f"{describe_share(share)} of the MACs" if is_heavy else count(len(cause.nodes), "node")
            text = f"It keeps {kept} on the CPU. {cause.reason.remedy}"
            yield Advice(f"Move work off the CPU: {cause.reason.cause}", text, "cpu")
    if small := facts.too_small:
        names = some([part.subgraph.name for part in small])
        text = f"Calling the DPU may take longer than doing the work of {names} on the CPU. Time both ways on a board."
        yield Advice(f"Weigh {count(len(small), 'small DPU subgraph')}", text, "small")


def _to_proceed(facts: Facts) -> Advice:
    if not facts.report.placement.dpu_subgraphs:
        return Advice("Nothing runs on the DPU", "`vaikit compile --allow-cpu-only` makes a folder for the CPU alone.")
    if not facts.report.programs:
        return Advice("Compile it", "`vaikit compile` with `--calib DATA` adds the time and the accuracy to this page.")
    text = "`vaikit verify DIR` checks this folder. Then copy it to the board, and run `python3 run.py --selftest`."
    return Advice("Try it on the board", text)
