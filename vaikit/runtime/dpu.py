"""Runs the steps of a deployment that belong to the DPU, on whatever executes them."""

from __future__ import annotations

import functools
import math
from typing import Protocol

from .errors import DeploymentError
from .int8 import Fixed, StepFunction, Values, dense, integers
from .manifest import Arrays, Json


class Dpu(Protocol):
    """A Dpu executes DPU subgraphs. It is VART on a board, and the simulator or the reference executor on a host."""

    cores: int

    def tensors(self, subgraph: str) -> dict[str, tuple[int, int]]:
        """Returns the size and the position of each input and output, or nothing if there is no such subgraph."""

    def run(self, subgraph: str, inputs: Arrays) -> Arrays:
        """Call the subgraph once for each item of axis 0. Tensors are int8, under their names in the xmodel."""


def check_tensors(step: Json, dpu: Dpu, xmodel: str) -> None:
    """An xmodel may be swapped for a rebuilt one, but with other positions it would give wrong numbers."""
    listed = (*step["tensors_in"], *step["tensors_out"])
    # Only sizes count, since AMD's compiler may leave a first or last reshape out of its subgraph.
    wanted = {each["name"]: (math.prod(each["shape"][1:]), each["position"]) for each in listed}
    if dpu.tensors(step["subgraph"]) != wanted:
        raise DeploymentError(
            f"{xmodel} does not belong to this deployment: it has no subgraph {step['subgraph']!r} with the tensors "
            "that the manifest lists. Copy the whole folder again, or compile again."
        )


def dpu_step(step: Json, dpu: Dpu, xmodel: str) -> StepFunction:
    # The check waits for the first call, since on a board it takes the subgraph's contiguous memory.
    check = functools.cache(lambda: check_tensors(step, dpu, xmodel))

    def run(feeds: Values) -> Values:
        check()
        inputs = {
            each["name"]: dense(integers(feeds[each["value"]], each["position"], each["value"])).reshape(each["shape"])
            for each in step["tensors_in"]
        }
        results = dpu.run(step["subgraph"], inputs)
        return {
            each["value"]: Fixed(results[each["name"]].reshape(each["shape"]), each["position"])
            for each in step["tensors_out"]
        }

    return run
