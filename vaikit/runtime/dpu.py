"""Runs the steps of a deployment that belong to the DPU, on whatever executes them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from .errors import DataError, DeploymentError
from .int8 import dequantize, quantize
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
    if dpu.tensors(step["subgraph"]) != {
        each["name"]: (math.prod(each["shape"][1:]), each["position"]) for each in listed
    }:
        raise DeploymentError(
            f"{xmodel} does not belong to this deployment: it has no subgraph {step['subgraph']!r} with the tensors "
            "that the manifest lists. Copy the whole folder again, or compile again."
        )


def dpu_step(step: Json, dpu: Dpu) -> Callable[[Arrays], Arrays]:
    def run(feeds: Arrays) -> Arrays:
        inputs = {}
        for tensor in step["tensors_in"]:
            values = feeds[tensor["value"]]
            if np.isnan(values).any():
                raise DataError(f"'{tensor['value']}' holds NaN, which the DPU cannot take. Check the inputs.")
            inputs[tensor["name"]] = quantize(values, tensor["position"]).reshape(tensor["shape"])
        results = dpu.run(step["subgraph"], inputs)
        return {
            tensor["value"]: dequantize(results[tensor["name"]].reshape(tensor["shape"]), tensor["position"])
            for tensor in step["tensors_out"]
        }

    return run
