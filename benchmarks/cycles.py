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

# Millions of cycles: our goal, and 300 MHz over the frame rate that AMD publishes for a board.
NETWORKS = {
    "ResNet50": (2.95, 3.00),
    "InceptionV3": (4.4, 4.44),
    "VGG16": (16.3, 13.6),
    "MobileNet": (0.60, 0.710),
    "MobileNetV2": (0.62, 0.887),
    "MobileNetV3Small": (0.38, 0.654),
    "EfficientNetB0": (1.7, 3.44),
}
Goal = tuple[str, float, float]


class Cost(NamedTuple):
    cycles: int
    ddr_bytes: int
    bound: float


def cost_of(path: Path) -> Cost:
    file = xmodel.read_xmodel(path)
    programs = xmodel.dpu_subgraphs(file)
    target = programs[0].target
    timings = [isa.estimate(isa.decode_listing(program.code), target) for program in programs]
    bound = sum(lower_bound(graph, target) for graph in vitis.dpu_graphs(file))
    return Cost(sum(timing.cycles for timing in timings), sum(timing.ddr_bytes for timing in timings), bound)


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
    header("Program", "AMD's cycles", "Ours", "Ratio", "Lower bound", "AMD's DDR MB", "Ours")
    results = {}
    with (SHARED / "vendor" / "programs.tsv").open() as table:
        for program in csv.DictReader(table, delimiter="\t"):
            path = SHARED / "vendor" / f"{program['name']}.xmodel"
            amd, ours = results[path.stem] = cost_of(path), compiled_cost(path, program["fingerprint"])
            cycles = (f"{amd.cycles:,}", f"{ours.cycles:,}", f"{ours.cycles / amd.cycles:.2f}", f"{ours.bound:,.0f}")
            row(path.stem, *cycles, f"{amd.ddr_bytes / 1e6:.2f}", f"{ours.ddr_bytes / 1e6:.2f}")
    ratios = {name: ours.cycles / amd.cycles for name, (amd, ours) in results.items()}
    networks = [name for name in results if not name.startswith("yolox") or name.endswith("b4096")]
    traffic = [sum(results[name][side].ddr_bytes for name in networks) for side in (0, 1)]
    return [
        ("Geometric mean of the ratio", statistics.geometric_mean(ratios[name] for name in networks), 0.75),
        ("Median ratio", statistics.median(ratios[name] for name in networks), 0.85),
        ("Worst ratio at any size", max(ratios.values()), 1),
        ("Total DDR traffic over AMD's", traffic[1] / traffic[0], 1),
    ]


def full_size() -> list[Goal]:
    header("Network", "Our cycles, M", "Lower bound, M", "AMD's board figure, M")
    goals = []
    for name, (goal, published) in NETWORKS.items():
        options = {"calib": zoo.images(name, 2), "approximate": name == "EfficientNetB0"}
        ours = compiled_cost(zoo.application(name), "ZCU104", **options)
        row(name, f"{ours.cycles / 1e6:.3f}", f"{ours.bound / 1e6:.3f}", published)
        goals.append((f"{name}, M cycles", ours.cycles / 1e6, goal))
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
