"""Graphs are reference cycles, so a dropped one keeps its weights until Python's collector happens to run."""

import gc

import onnx_ir as ir

from vaikit.ir.nodes import all_values

# Copies of weights smaller than this are not worth any trouble.
LARGE_BYTES = 1 << 25


def release_garbage(model: ir.Model) -> None:
    """Frees the copies that a stage has left behind, if the model that it has made is large."""
    constants = {value.const_value for value in all_values(model.graph) if value.const_value is not None}
    if sum(constant.nbytes for constant in constants) > LARGE_BYTES:
        gc.collect()
