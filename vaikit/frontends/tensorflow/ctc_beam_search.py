"""This is TensorFlow's CTC beam search. It is copied into deployments, so it needs only Python 3.9 and NumPy."""

from __future__ import annotations

import heapq
import itertools

import numpy as np


def ctc_beam_search(
    logits: np.ndarray, lengths: np.ndarray, width: np.ndarray, count: np.ndarray, merges: np.ndarray
) -> tuple[np.ndarray, ...]:
    """`logits` are (steps, samples, classes), with the blank last.

    Gives the best `count` paths as sparse tensors (all indices, then values, then shapes), and their scores.
    """
    if np.any(lengths > len(logits)):
        raise ValueError(f"ctc_beam_search: a length is beyond the {len(logits)} steps")
    shifted = logits - logits.max(-1, keepdims=True)
    scores = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    found = []
    for sample, length in enumerate(lengths):
        beams = {(): (0.0, 0.0, -np.inf)}
        for step in scores[:length, sample]:
            beams = _advance(beams, step.astype(np.float64), int(width))
        if len(beams) < count:
            raise ValueError(f"ctc_beam_search: a sample has fewer than {count} paths")
        found.append([(path, total) for path, (total, _, _) in beams.items()][: int(count)])
    tensors = [_sparse([path for path, _ in ranked], bool(merges)) for ranked in zip(*found)]  # noqa: B905
    return (*itertools.chain(*zip(*tensors)), np.array([[total for _, total in best] for best in found]))  # noqa: B905


def _advance(old: dict, scores: np.ndarray, width: int) -> dict:
    """Each path has three log-probabilities: in all, ending in a blank, and ending in its label. The best is first."""

    def extended(path: tuple, label: int) -> float:
        return old[path][path[-1:] == (label,)] + scores[label]

    new = {}
    for path, (total, _, on_label) in old.items():
        if path:
            arriving = extended(path[:-1], path[-1]) if path[:-1] in old else -np.inf
            on_label = np.logaddexp(on_label + scores[path[-1]], arriving)
        new[path] = (np.logaddexp(total + scores[-1], on_label), total + scores[-1], on_label)
    worst_first = sorted((total, path) for path, (total, _, _) in new.items())
    # As in TensorFlow, a path that is pushed out and then fails to return from its parent grows no further.
    dropped = set()

    def bar() -> float:
        return worst_first[0][0] if len(new) == width else -np.inf

    for path, (total, _, _) in old.items():
        if path in dropped or total <= bar():
            continue
        for label in range(len(scores) - 1):
            child = (*path, label)
            if child in new:
                continue
            score = extended(path, label)
            if score <= bar():
                dropped.add(child)
                continue
            if len(new) == width:
                del new[heapq.heappop(worst_first)[1]]
            heapq.heappush(worst_first, (score, child))
            new[child] = (score, -np.inf, score)
    return dict(sorted(new.items(), key=lambda item: -item[1][0]))


def _sparse(paths: list, merges: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    paths = [[label for label, _ in itertools.groupby(path)] if merges else path for path in paths]
    indices = [(sample, place) for sample, path in enumerate(paths) for place in range(len(path))]
    values, shape = list(itertools.chain(*paths)), (len(paths), max(map(len, paths)))
    return np.array(indices, np.int64).reshape(-1, 2), np.array(values, np.int64), np.array(shape, np.int64)
