"""Compares the outputs of an imported model with those of the framework that it came from."""

import numpy as np
import onnx_ir as ir

from vaikit.ir.analysis.evaluate import RANDOM_OPS

TOLERANCE = 1e-3
# This holds for models that round: to half precision, or to a grid.
COARSE_TOLERANCE = 5e-2


def draws_random_numbers(model: ir.Model) -> bool:
    return any(node.op_type in RANDOM_OPS for node in model.graph.all_nodes())


def as_real(array: np.ndarray) -> np.ndarray:
    """Converts an array to the form that a graph holds it in: float32, and pairs of that for complex numbers."""
    array = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
    return array if array.dtype.kind in "iub" else array.astype(np.float32)


def difference(expected: np.ndarray, found: np.ndarray, tolerance: float = TOLERANCE) -> str | None:
    """Floats may differ by a share of their peak, and nothing else may."""
    if expected.shape != found.shape:
        return f"has the shape {list(found.shape)} instead of {list(expected.shape)}"
    if expected.dtype.kind in "iub":
        wrong = np.count_nonzero(expected != found)
        return f"differs in {wrong} of its {expected.size} values" if wrong else None
    expected = expected.astype(np.result_type(found, np.float32))
    peak = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    wrong = ~np.isclose(found, expected, rtol=0, atol=tolerance * peak + 1e-6, equal_nan=True)
    if not wrong.any():
        return None
    return f"differs by {np.abs(found[wrong] - expected[wrong]).max():.3g} where its peak is {peak:.3g}"
