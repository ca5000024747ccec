"""Estimated DPU cycles: AMD's programs beside ours for the same graphs, then full-size Keras networks.

Prints the two tables of docs/performance.md. Exits with 1 if a goal is missed.
"""

import csv
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import vaikit
from benchmarks.bounds import lower_bound
from tests import zoo
from tests.shared_data import SHARED
from vaikit import isa, vitis, xmodel

# Millions of cycles: 300 MHz over the frame rate that AMD publishes for a board.
NETWORKS = {
    "ResNet50": 3.00,
    "InceptionV3": 4.44,
    "VGG16": 13.6,
    "MobileNet": 0.710,
    "MobileNetV2": 0.887,
    "MobileNetV3Small": 0.654,
    "EfficientNetB0": 3.44,
}
Goal = tuple[str, float, float]


class Cost(NamedTuple):
    cycles: int
    contended: int
    ddr_bytes: int
    bound: float


def cost_of(path: Path) -> Cost:
    file = xmodel.read_xmodel(path)
    programs = xmodel.dpu_subgraphs(file)
    target, listings = programs[0].target, [isa.decode_listing(program.code) for program in programs]
    timings = [isa.estimate(listing, target) for listing in listings]
    return Cost(
        sum(timing.cycles for timing in timings),
        sum(isa.estimate(listing, target, contended=True).cycles for listing in listings),
        sum(timing.ddr_bytes for timing in timings),
        sum(lower_bound(graph, target) for graph in vitis.dpu_graphs(file)),
    )


def compiled_cost(model: Path, arch: str, **options: object) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        vaikit.compile(model, arch=arch, output=Path(folder) / "out", name="net", **options)
        return cost_of(Path(folder) / "out" / "net.xmodel")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    row("---", *["--:"] * (len(titles) - 1))


def against_amd() -> list[Goal]:
    header("Program", "AMD's cycles", "Ours", "Ratio", "Contended ratio", "Lower bound", "AMD's DDR MB", "Ours")
    results = {}
    with (SHARED / "vendor" / "programs.tsv").open() as table:
        for program in csv.DictReader(table, delimiter="\t"):
            path = SHARED / "vendor" / f"{program['name']}.xmodel"
            amd, ours = results[path.stem] = cost_of(path), compiled_cost(path, program["fingerprint"])
            ratios = (f"{ours.cycles / amd.cycles:.2f}", f"{ours.contended / amd.contended:.2f}")
            traffic = (f"{side.ddr_bytes / 1e6:.2f}" for side in (amd, ours))
            row(path.stem, f"{amd.cycles:,}", f"{ours.cycles:,}", *ratios, f"{ours.bound:,.0f}", *traffic)
    networks = [name for name in results if not name.startswith("yolox") or name.endswith("b4096")]
    goals = []
    for title, field, mean in (("Ratio", "cycles", 0.70), ("Contended ratio", "contended", 0.73)):
        ratio = {name: getattr(ours, field) / getattr(amd, field) for name, (amd, ours) in results.items()}
        goals += [
            (f"{title}, geometric mean", statistics.geometric_mean(ratio[name] for name in networks), mean),
            (f"{title}, median", statistics.median(ratio[name] for name in networks), 1),
            (f"{title}, worst at any size", max(ratio.values()), 1),
        ]
    amd_bytes, our_bytes = (sum(results[name][side].ddr_bytes for name in networks) for side in (0, 1))
    return [*goals, ("Total DDR traffic over AMD's", our_bytes / amd_bytes, 1)]


def full_size() -> list[Goal]:
    header("Network", "Our cycles, M", "Contended, M", "Lower bound, M", "AMD's board figure, M")
    goals = []
    for name, published in NETWORKS.items():
        options = {"calib": zoo.images(name, 2), "approximate": name == "EfficientNetB0"}
        ours = compiled_cost(zoo.application(name), "ZCU104", **options)
        row(name, *(f"{cycles / 1e6:.3f}" for cycles in (ours.cycles, ours.contended, ours.bound)), published)
        goals.append((f"{name}, over AMD's board figure", ours.cycles / 1e6 / published, 1))
    return goals


def main() -> int:
    if not SHARED.is_dir():
        print("AMD's programs are not in ../shared/vendor, so there is no comparison with them.")
    goals = [*(against_amd() if SHARED.is_dir() else ()), *full_size()]
    header("Figure", "Found", "Goal")
    for title, found, most in goals:
        row(title, f"{found:.3f}", f"{most}{'' if found <= most else ' MISSED'}")
    return int(any(found > most for _, found, most in goals))


if __name__ == "__main__":
    sys.exit(main())
