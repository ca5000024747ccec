"""Each function here takes one measurement on the board."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from vaikit.probe.on_board import TRIAL_DATA
from vaikit.runtime import Dpu, Json, dequantize, quantize, read_arrays
from vaikit.runtime.sessions import open_session


def try_form(folder: Path, dpu: Dpu, name: str, repeats: int) -> str:
    """Runs a trial again and again on every core, since a hazard need not show each time. It gives the verdict."""
    data = read_arrays(folder / TRIAL_DATA)
    inputs, expected = (
        {key.split("/")[2]: array for key, array in data.items() if key.split("/")[:2] == [name, side]}
        for side in ("in", "out")
    )
    for repeat in range(repeats):
        # The inputs move on by one each time, so that each core meets them all.
        order = (np.arange(len(next(iter(inputs.values())))) + repeat) % len(next(iter(inputs.values())))
        found = dpu.run(name, {key: array[order] for key, array in inputs.items()})
        if not all(np.array_equal(found[key].ravel(), array[order].ravel()) for key, array in expected.items()):
            return "wrong"
    return "passed"


def time_dpu(dpu: Dpu, timings: Json, repeats: int) -> dict[str, float]:
    """Returns the seconds that one call of each timing program takes."""
    seconds = {}
    for name, entry in timings.items():
        inputs = {port: np.zeros(shape, np.int8) for port, shape in entry["inputs"].items()}
        seconds[name] = _best_seconds(partial(dpu.run, name, inputs), repeats)
    return seconds


def time_conversions(repeats: int, clock: Callable[[], float] = time.perf_counter) -> dict[str, float]:
    values = np.random.RandomState(0).normal(size=1 << 19).astype(np.float32)
    work = {
        "quantize_ns": partial(quantize, values, 4, "x"),
        "dequantize_ns": partial(dequantize, quantize(values, 4), 4),
    }
    return {rate: _best_seconds(action, repeats, clock) * 1e9 / values.size for rate, action in work.items()}


def time_operators(
    folder: Path, models: Json, repeats: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Returns the nanoseconds that onnxruntime takes for a unit of each kind of work."""
    seconds, random = {}, np.random.RandomState(0)
    for rate, entry in models.items():
        session = open_session((folder / entry["file"]).read_bytes(), share_memory=True)
        feeds = {name: random.uniform(0.5, 1.5, shape).astype(np.float32) for name, shape in entry["inputs"].items()}
        seconds[rate] = _best_seconds(partial(session.run, None, feeds), repeats, clock)
    # The cost model charges the start of a session apart from the work in it.
    work = {rate: max(total - seconds["step_ns"], total / 2) for rate, total in seconds.items()}
    work["step_ns"] = seconds["step_ns"]
    return {rate: total * 1e9 / models[rate]["units"] for rate, total in work.items()}


def _best_seconds(action: Callable[[], object], repeats: int, clock: Callable[[], float] = time.perf_counter) -> float:
    """Other work on the board can only add time, so the least is the best estimate."""
    action()  # The first call allocates.
    best = math.inf
    for _ in range(repeats):
        start = clock()
        action()
        best = min(best, clock() - start)
    return best
