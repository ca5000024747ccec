"""Compares the estimate of the CPU's share with its measured time, with this host's rates in the cost model.

    OMP_NUM_THREADS=1 python -m benchmarks.host_estimate build/host_estimate [MODEL...]

Each model is deployed with --placement cpu and fastest, and run with a DPU that costs nothing. The default models are
the shared ones. Deployments that the folder already holds are used again.
"""

import math
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import vaikit
from tests.shared_data import SHARED
from vaikit import runtime
from vaikit.arch import resolve_target
from vaikit.cost.estimate import estimate_run
from vaikit.deployment.host import load_graph
from vaikit.deployment.manifest import read_manifest
from vaikit.errors import VaikitError
from vaikit.probe.folder import write_cpu_models
from vaikit.probe.on_board.measuring import time_conversions, time_operators
from vaikit.runtime.manifest import Arrays, Json, nested_steps

BOARD = "ZCU104"
FACTOR, LEAST_MS = 1.5, 1.0
ROUNDS, REPEATS = 8, 8


class FreeDpu:
    """It answers each call at once, with noise."""

    cores = 1

    def __init__(self, manifest: Json) -> None:
        steps = nested_steps(manifest["variants"][-1]["steps"])
        self._steps = {step["subgraph"]: step for step in steps if step["kind"] == "dpu"}
        noise = np.random.default_rng(0).integers
        self._results = {
            name: {each["name"]: noise(1, 64, each["shape"], np.int8) for each in step["tensors_out"]}
            for name, step in self._steps.items()
        }

    def tensors(self, subgraph: str) -> dict[str, tuple[int, int]]:
        listed = (*self._steps[subgraph]["tensors_in"], *self._steps[subgraph]["tensors_out"])
        return {each["name"]: (math.prod(each["shape"][1:]), each["position"]) for each in listed}

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        return self._results[subgraph]


def measure_rates(folder: Path, probes: Json) -> dict[str, float]:
    """Measures this host as `vaikit probe` does a board."""
    return time_operators(folder, probes, REPEATS) | time_conversions(REPEATS)


def measure_ms(folder: Path) -> float:
    """Returns the best of a few runs. Short ones are repeated more, since caches and allocators take some to settle."""
    manifest, random = read_manifest(folder), np.random.default_rng(0)
    feeds = {
        port["name"]: random.random([size or 1 for size in port["shape"]]).astype(port["dtype"])
        for port in manifest["variants"][-1]["inputs"]
    }
    runner, times = runtime.Runner(folder, manifest, FreeDpu(manifest)), list[float]()
    while len(times) < 3 or (sum(times) < 0.1 and len(times) < 50):
        start = time.process_time()
        runner.run(feeds)
        times.append(time.process_time() - start)
    return 1000 * min(times)


def deployments(output: Path, models: list[Path]) -> Iterator[Path]:
    for model in models:
        for placement in ("cpu", "fastest"):
            folder = output / f"{model.name}_{placement}"
            try:
                if not folder.exists():
                    vaikit.compile(model, BOARD, output=folder, placement=placement, allow_cpu_only=True)
            except VaikitError as error:
                print(f"{model.name} needs more flags: {str(error).splitlines()[0]:.60}")
                break
            if measure_ms(folder) < LEAST_MS:
                break
            yield folder


def main(output: Path, models: list[Path]) -> None:
    warnings.simplefilter("ignore")
    folders = list(deployments(output, models))
    # Other work on the host comes and goes, so the rates and the models take turns, and each keeps its best.
    with tempfile.TemporaryDirectory() as scratch:
        probes = write_cpu_models(Path(scratch))
        rounds = [(measure_rates(Path(scratch), probes), list(map(measure_ms, folders))) for _ in range(ROUNDS)]
    rates = {name: min(each[name] for each, _ in rounds) for name in rounds[0][0]}
    print("This host, in ns:", ", ".join(f"{name} {rate:.3g}" for name, rate in rates.items()))
    target = resolve_target(BOARD)
    host = replace(target, costs=replace(target.costs, host=replace(target.costs.host, **rates)))

    errors = []
    for index, folder in enumerate(folders):
        if (measured := min(times[index] for _, times in rounds)) > LEAST_MS:
            model = load_graph(folder, read_manifest(folder)["variants"][-1], "quantized")
            ratio = estimate_run(model, host).cpu_ms / measured
            print(f"{folder.name:36} {measured:8.2f} ms, estimated {ratio:.2f} times")
            errors.append(max(ratio, 1 / ratio))
    print(
        f"{sum(error <= FACTOR for error in errors)} of {len(errors)} are within a factor of {FACTOR}. "
        f"The median factor is {statistics.median(errors):.2f}, and the worst {max(errors):.2f}."
    )


if __name__ == "__main__":
    shared = [
        *sorted(SHARED.glob("models/public/*")),
        *sorted(SHARED.glob("vendor/*_int.*")),
        *SHARED.glob("vendor/gan*.h5"),
    ]
    main(Path(sys.argv[1]), [*map(Path, sys.argv[2:])] or shared)
