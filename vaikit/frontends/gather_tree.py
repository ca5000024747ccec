"""Traces a beam search back. This file is copied into deployments, so it needs only Python 3.9 and NumPy."""

from __future__ import annotations

import numpy as np


def gather_tree(
    values: np.ndarray, parents: np.ndarray, lengths: np.ndarray | None = None, end_token: np.ndarray | None = None
) -> np.ndarray:
    """Follows `parents` from the last step to the first, collecting `values`. Both are (steps, ..., beams).

    With each sample's length and an end token, as TensorFlow Addons takes them, the token fills what follows its
    first use and what lies beyond the length.
    """
    values, parents = np.asarray(values), np.asarray(parents)
    if values.shape != parents.shape or values.ndim < 2:
        raise ValueError(
            f"gather_tree needs values and parents of one shape, (steps, ..., beams): got {values.shape} and "
            f"{parents.shape}"
        )
    steps, beams = values.shape[0], values.shape[-1]
    last = steps if lengths is None else np.asarray(lengths)[..., None]
    result = np.empty_like(values)
    beam = np.broadcast_to(np.arange(beams), values.shape[1:])
    for step in reversed(range(steps)):
        if ((beam < 0) | (beam >= beams)).any():
            raise ValueError(f"gather_tree: a parent at step {step + 1} is outside the {beams} beams")
        found = np.take_along_axis(values[step], beam, axis=-1)
        result[step] = np.where(step < last, found, 0 if end_token is None else end_token)
        beam = np.where(step < last, np.take_along_axis(parents[step], beam, axis=-1).astype(np.int64), beam)
    if end_token is not None:
        result[np.cumsum(result == end_token, axis=0) > 0] = end_token
    return result
