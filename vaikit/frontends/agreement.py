"""Compares the outputs of an imported model with those of the framework that it came from."""

import numpy as np

TOLERANCE = 1e-3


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
