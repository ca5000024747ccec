"""Compares the estimate of the CPU's share with its measured time, with this host's rates in the cost model.

    OMP_NUM_THREADS=1 python -m benchmarks.host_estimate build/host_estimate [MODEL...]

Each model is deployed with --placement fastest and cpu, and run with a DPU that costs nothing. The default models are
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
from typing import Any

import numpy as np

import vaikit
from tests.shared_data import SHARED
from vaikit import runtime
from vaikit.arch import resolve_target
from vaikit.cost.estimate import RunTimes
from vaikit.deployment.host import load_graph
from vaikit.deployment.manifest import read_manifest
from vaikit.errors import VaikitError
from vaikit.probe.folder import write_cpu_models
from vaikit.probe.on_board.measuring import time_conversions, time_operators
from vaikit.runtime.manifest import Arrays, Json, nested_steps

BOARD = "ZCU104"
FACTOR, LEAST_MS = 1.5, 1.0
ROUNDS, REPEATS = 20, 4

# A bound function's own time is not estimated, so those that stand in here do next to nothing.
FUNCTIONS = """import numpy
canvas = numpy.zeros((1, 64, 496, 432), "float32")
def scatter(*_): return canvas
def same(x, *_): return x
def squeeze(x): return x[..., 0]
def last(x): return x[:, -1]
"""
BINDINGS = {
    "beam_py_func.pb": {"PyFunc": "gather_tree"},
    "beam_numpy_function": {"PyFunc": "gather_tree"},
    "beam_py_function": {"EagerPyFunc": "gather_tree"},
    "speech_attention_rnn.h5": {"squeeze_last_dim": "{}:squeeze", "lambda": "{}:last"},
    "pointpillars_int.xmodel": {"PPScatterV2": "{}:scatter"},
    "mnist_custom_op.quantized.h5": {"custom_layer": "{}:same"},
}
SHAPES = {"speech_attention_rnn.h5": (1, 16000)}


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
    """Measures this host as `vaikit probe` does a board, but in CPU time."""
    return time_operators(folder, probes, REPEATS, time.process_time) | time_conversions(REPEATS, time.process_time)


class Subject:
    """A Subject is a deployment that is open, with inputs to time it on."""

    def __init__(self, folder: Path, recorded: Arrays) -> None:
        self.folder, manifest = folder, read_manifest(folder)
        self.variant, random = manifest["variants"][-1], np.random.default_rng(0)
        self.runner = runtime.Runner(folder, manifest, FreeDpu(manifest))
        self.feeds = recorded or {
            port["name"]: random.random([size or 1 for size in port["shape"]]).astype(port["dtype"])
            for port in self.variant["inputs"]
        }

    def measure_ms(self) -> float:
        """Returns the best of a few runs, as the probes do. A run that far outlasts the caches is made once."""
        times: list[float] = []
        while len(times) <= REPEATS and sum(times) < 0.02:
            start = time.process_time()
            self.runner.run(self.feeds)
            times.append(time.process_time() - start)
        return 1000 * min(times)


def recorded_inputs(model: Path) -> Arrays:
    """Returns the inputs that lie beside a model, if any do. They fix its open sizes and its loops' lengths."""
    if not (path := model.with_suffix(".npz")).exists():
        return {}
    return {key.removeprefix("in_"): array for key, array in runtime.read_arrays(path).items() if key.startswith("in_")}


def subjects(output: Path, models: list[Path]) -> Iterator[Subject]:
    output.mkdir(parents=True, exist_ok=True)
    (code := output / "functions.py").write_text(FUNCTIONS)
    for model in models:
        recorded = recorded_inputs(model)
        flags: dict[str, Any] = {
            "shape": {name: array.shape for name, array in recorded.items() if array.ndim} or SHAPES.get(model.name),
            "bind": {node: name.format(code) for node, name in BINDINGS.get(model.name, {}).items()},
            "trust": model.is_relative_to(SHARED),
            "allow_cpu_only": True,
        }
        for placement in ("fastest", "cpu"):
            if not (folder := output / f"{model.name}_{placement}").exists():
                try:
                    vaikit.compile(model, BOARD, output=folder, placement=placement, **flags)
                except VaikitError as error:
                    print(f"{model.name} is refused: {str(error).splitlines()[0]:.90}")
                    break
            subject = Subject(folder, recorded)
            subject.measure_ms()  # The first run opens the sessions.
            if subject.measure_ms() > LEAST_MS / 2:
                yield subject
            if not subject.runner.dpu_steps():  # The other placement would be the same.
                break


def main(output: Path, models: list[Path]) -> None:
    warnings.simplefilter("ignore")
    timed = list(subjects(output, models))
    # Other work slows a core by up to a half even in CPU time, from one moment to the next. So the probes and the
    # models take turns in many short rounds, and both are averaged: a best would favour whichever is shorter.
    with tempfile.TemporaryDirectory() as scratch:
        probes = write_cpu_models(Path(scratch))
        rounds = [(measure_rates(Path(scratch), probes), [each.measure_ms() for each in timed]) for _ in range(ROUNDS)]
    rates = {name: statistics.mean(each[name] for each, _ in rounds) for name in rounds[0][0]}
    print("This host, in ns:", ", ".join(f"{name} {rate:.3g}" for name, rate in rates.items()))
    target = resolve_target(BOARD)
    host = replace(target, costs=replace(target.costs, host=replace(target.costs.host, **rates)))

    errors = []
    for index, subject in enumerate(timed):
        if (measured := statistics.mean(times[index] for _, times in rounds)) > LEAST_MS:
            model = load_graph(subject.folder, subject.variant, "quantized")
            ratio = RunTimes(model, host).estimate().cpu_ms / measured
            print(f"{subject.folder.name:40} {measured:8.2f} ms, estimated {ratio:.2f} times")
            errors.append(max(ratio, 1 / ratio))
    print(
        f"{sum(error <= FACTOR for error in errors)} of {len(errors)} are within a factor of {FACTOR}. "
        f"The median factor is {statistics.median(errors):.2f}, and the worst {max(errors):.2f}."
    )


if __name__ == "__main__":
    patterns = ("models/public/*", "models/cases/*", "vendor/*_int.*", "vendor/*.quantized.h5")
    shared = [path for each in patterns for path in sorted(SHARED.glob(each)) if path.suffix not in (".npz", ".json")]
    main(Path(sys.argv[1]), [*map(Path, sys.argv[2:])] or shared)
