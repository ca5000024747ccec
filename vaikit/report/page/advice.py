"""Words the next steps that concern accuracy and the board. Those that concern time are in `verdict.py`."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from vaikit.records import main_layer
from vaikit.report.figures import decibels
from vaikit.report.page.facts import Facts, Part

# Below this, the error at an output is more than a tenth of its signal.
LOW_SQNR_DB = 20


@dataclass(frozen=True)
class Advice:
    title: str
    text: str
    section: str = ""
    """This is the id of the part of the page that has the details."""


def cpu_flags(facts: Facts) -> dict[str, str]:
    """Returns the flags that move each DPU subgraph that is too small, unless they would move a larger one too."""
    needed = {layer for part in facts.parts if part.on_dpu and not part.is_too_small for layer in part.layers}
    return {part.subgraph.name: _flags(part) for part in facts.too_small if needed.isdisjoint(part.layers)}


def _flags(part: Part) -> str:
    return shlex.join(word for layer in part.layers for word in ("--cpu", layer))


def next_steps(facts: Facts) -> Iterator[Advice]:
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
    if not facts.report.placement.dpu_subgraphs:
        yield Advice("Nothing runs on the DPU", "`vaikit compile --allow-cpu-only` makes a folder for the CPU alone.")
    elif not facts.report.programs:
        text = "`vaikit compile` with `--calib DATA` adds the cycles and the accuracy to this page."
        yield Advice("Compile it", text)
    else:
        text = "`vaikit verify DIR` checks this folder. Then copy it to the board, and run `python3 run.py --selftest`."
        yield Advice("Try it on the board", text)
