"""Compares the estimate of the CPU's share with its measured time, with this host's rates in the cost model.

    OMP_NUM_THREADS=1 python -m benchmarks.host_estimate build/host_estimate [MODEL...]

Each model is deployed with --placement cpu and fastest, and run with a DPU that costs nothing. The default models are
the shared ones. Deployments that the folder already holds are used again.
"""

import dataclasses
import math
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import vaikit
from tests.shared_data import SHARED
from vaikit import runtime
from vaikit.arch import Target, resolve_target
from vaikit.cost.estimate import estimate_run
from vaikit.deployment.host import load_graph
from vaikit.deployment.manifest import read_manifest
from vaikit.errors import VaikitError
from vaikit.probe.folder import write_cpu_models
from vaikit.probe.on_board.measuring import time_conversions, time_operators
from vaikit.runtime.manifest import Arrays, Json, nested_steps

BOARD = "ZCU104"
FACTOR, LEAST_MS = 1.5, 1.0
REPEATS = 60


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


def best_ns(function: Callable[[], object]) -> float:
    """Short runs are repeated more, since caches and allocators take some to settle."""
    times: list[int] = []
    while len(times) < 5 or (sum(times) < 2e8 and len(times) < 200):
        start = time.process_time_ns()
        function()
        times.append(time.process_time_ns() - start)
    return min(times)


def this_host() -> Target:
    """Measures the rates as `vaikit probe` does on a board."""
    with tempfile.TemporaryDirectory() as folder:
        rates = time_operators(Path(folder), write_cpu_models(Path(folder)), REPEATS) | time_conversions(REPEATS)
    print("This host, in ns:", ", ".join(f"{name} {rate:.3g}" for name, rate in rates.items()))
    target = resolve_target(BOARD)
    costs = dataclasses.replace(target.costs, host=dataclasses.replace(target.costs.host, **rates))
    return dataclasses.replace(target, costs=costs)


def measured_and_estimated_ms(folder: Path, host: Target) -> tuple[float, float]:
    manifest = read_manifest(folder)
    variant, random = manifest["variants"][-1], np.random.default_rng(0)
    feeds = {
        port["name"]: random.random([size or 1 for size in port["shape"]]).astype(port["dtype"])
        for port in variant["inputs"]
    }
    runner = runtime.Runner(folder, manifest, FreeDpu(manifest))
    return best_ns(lambda: runner.run(feeds)) / 1e6, estimate_run(load_graph(folder, variant, "quantized"), host).cpu_ms


def main(output: Path, models: list[Path]) -> None:
    warnings.simplefilter("ignore")
    host, ratios = this_host(), []
    for model in models:
        for placement in ("cpu", "fastest"):
            folder = output / f"{model.name}_{placement}"
            try:
                if not folder.exists():
                    vaikit.compile(model, BOARD, output=folder, placement=placement, allow_cpu_only=True)
                measured, estimated = measured_and_estimated_ms(folder, host)
            except VaikitError as error:
                print(f"{model.name:28} needs more flags: {str(error).splitlines()[0]:.60}")
                break
            note = "" if measured > LEAST_MS else "  (too short to count)"
            print(f"{model.name:28} {placement:8} {measured:9.2f} ms, estimated {estimated / measured:.2f} times{note}")
            if measured <= LEAST_MS:
                break
            ratios.append(estimated / measured)
    errors = [max(ratio, 1 / ratio) for ratio in ratios]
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
