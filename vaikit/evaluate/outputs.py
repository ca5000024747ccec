"""Compares two models' outputs: by SQNR, with unlike parts apart, or by agreement where values are chosen or sorted."""

import itertools
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from vaikit.constraints.standard import CONVOLUTIONS, PRODUCTS
from vaikit.ir.interface import interface_of
from vaikit.ir.matching import RECURRENT, VIEWS
from vaikit.ir.nodes import bodies_of, static_shape, values_read
from vaikit.quantize.comparison import Noise

# How a value depends on the layers that are quantized. Each kind includes those before it.
_EXACT, _COMPUTED, _CHOSEN, _RANKED = range(4)
_WEIGHTED = (*CONVOLUTIONS, *PRODUCTS, *RECURRENT)
_SELECTORS = dict.fromkeys(("ArgMax", "ArgMin", "Hardmax"), _CHOSEN) | dict.fromkeys(
    ("TopK", "NonMaxSuppression", "NonZero", "Unique", "Compress"), _RANKED
)
_MOST_PARTS = 6
_MOST_ROWS = 1000
# Real numbers agree if they differ by less than this share of their column's largest.
_TOLERANCE = 0.05


def selected_outputs(model: ir.Model) -> dict[str, bool]:
    """Finds the outputs that depend on a choice among computed values, and whether their order does too.

    Where two scores are nearly equal, the least error changes such an output wholly, so its SQNR says nothing.
    """
    kinds: dict[ir.Value, int] = {}
    for node in model.graph:
        kind = max((kinds.get(value, _EXACT) for value in values_read(node)), default=_EXACT)
        for inner in (node, *(each for body in bodies_of(node) for each in body.all_nodes())):
            kind = max(kind, _COMPUTED if inner.op_type in _WEIGHTED else _EXACT)
            kind = max(kind, _SELECTORS.get(inner.op_type, _EXACT)) if kind else kind
        kinds.update(dict.fromkeys(node.outputs, kind))
    chosen = (value for value in model.graph.outputs if kinds.get(value, _EXACT) >= _CHOSEN)
    return {value.name or "": kinds[value] == _RANKED for value in chosen}


def makers_of(value: ir.Value, numbers: dict[ir.Value, int]) -> np.ndarray | None:
    """Numbers each element by the value that computed it, looking through concatenations and changes of shape."""
    node, shape = value.producer(), static_shape(value)
    if shape is None:
        return None
    if node is None or node.op_type not in ("Concat", *VIEWS):
        return np.broadcast_to(np.int16(numbers.setdefault(value, len(numbers))), shape)
    sources = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    inputs = [each for source in sources if source and (each := makers_of(source, numbers)) is not None]
    if len(inputs) < len(sources):
        return None
    if node.op_type == "Concat":
        return np.concatenate(inputs, node.attributes.get_int("axis"))
    if node.op_type == "Transpose":
        return inputs[0].transpose(node.attributes.get_ints("perm"))
    return inputs[0].reshape(shape)


def parts_of(output: ir.Value) -> dict[str, tuple[slice, ...]]:
    """Cuts an output where it was concatenated, along the shortest such axis: a detector's columns, not its levels."""
    makers = makers_of(output, numbers := dict[ir.Value, int]())
    if makers is None or len(numbers) < 2:
        return {}
    for axis in sorted(range(makers.ndim), key=lambda axis: makers.shape[axis]):
        rows = np.moveaxis(makers, axis, 0).reshape(makers.shape[axis], -1)
        cuts = np.flatnonzero((rows[1:] != rows[:-1]).any(1)) + 1
        if 0 < len(cuts) < _MOST_PARTS:  # Many pieces are steps in time or the like, and not unlike things.
            return {
                f"{output.name}[{':, ' * axis}{start}:{stop}]": (*[slice(None)] * axis, slice(start, stop))
                for start, stop in itertools.pairwise([0, *cuts.tolist(), len(rows)])
            }
    return {}


def _agreeing(exact: np.ndarray, found: np.ndarray, in_any_order: bool) -> tuple[int, int]:
    """Counts the elements, or in any order the rows, that agree; and how many there are."""
    is_table = exact.ndim > 2 or (exact.ndim == 2 and exact.shape[0] != 1)
    width = exact.shape[-1] if in_any_order and is_table and exact.shape[-1:] == found.shape[-1:] else 1
    first, second = (array.reshape(-1, width or 1) for array in (exact, found))
    if in_any_order:
        first, second = first[:_MOST_ROWS], second[:_MOST_ROWS]
    common, total = sorted((len(first), len(second)))

    def close(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        if exact.dtype.kind != "f":
            return (left == right).all(-1)
        largest = np.abs(first[np.isfinite(first).all(1)]).max(0, initial=0)
        return np.isclose(left, right, 0, _TOLERANCE * largest).all(-1)

    if not in_any_order:
        return int(close(first[:common], second[:common]).sum()), total
    taken = np.zeros(len(second), bool)
    for row in first:
        taken[np.flatnonzero(close(row, second) & ~taken)[:1]] = True
    return int(taken.sum()), total


class OutputComparison:
    """An OutputComparison sums, call after call, how another model's outputs differ from those of `model`."""

    def __init__(self, model: ir.Model) -> None:
        self._ports = {port.name: port for port in interface_of(model).outputs}
        self._selected = selected_outputs(model)
        self._parts = {
            value.name: parts_of(value)
            for value in model.graph.outputs
            if value.name in self._ports and np.dtype(self._ports[value.name].dtype).kind == "f"
        }
        self._whole: dict[str, Noise] = defaultdict(Noise)
        self._of_part: dict[tuple[str, str], Noise] = defaultdict(Noise)
        self._counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2, int))

    def add(self, exact: Mapping[str, np.ndarray], found: Mapping[str, np.ndarray]) -> None:
        for name in self._ports:
            first, second = np.asarray(exact[name]), np.asarray(found[name])
            if first.dtype.kind in "fc":
                self._whole[name].add(first, second)
            if name in self._selected or first.dtype.kind not in "fc":
                self._counts[name] += _agreeing(first, second, self._selected.get(name, False))
            elif first.shape == second.shape:
                for part, index in self._parts.get(name, {}).items():
                    self._of_part[name, part].add(first[index], second[index])

    @property
    def sqnr_db(self) -> dict[str, float]:
        return {name: noise.sqnr_db for name, noise in self._whole.items()}

    @property
    def part_sqnr_db(self) -> dict[str, float]:
        return {part: noise.sqnr_db for (_, part), noise in self._of_part.items() if noise.signal}

    @property
    def agreement(self) -> dict[str, float]:
        return {name: float(same / total) if total else 1.0 for name, (same, total) in self._counts.items()}

    def worst(self, with_parts: bool = True) -> dict[str, tuple[str, float]]:
        """Gives the name and the SQNR of each output's worst part, for those outputs whose SQNR means something."""
        worst = {name: (name, sqnr) for name, sqnr in self.sqnr_db.items() if name not in self._selected}
        for (name, part), noise in self._of_part.items():
            if with_parts and noise.signal and noise.sqnr_db < worst[name][1]:
                worst[name] = part, noise.sqnr_db
        return worst
