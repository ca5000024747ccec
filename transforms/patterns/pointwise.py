"""Exporters write activations as several nodes. These are matched by their values, however they are written."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, reduce

import numpy as np
import onnx_ir as ir

from vaikit.constraints.fallbacks import is_reserved
from vaikit.ir.matching import attributes_of, computed_operands, is_op
from vaikit.ir.nodes import constant_of
from vaikit.transforms.driver import Edit, rule

_MAX_NODES = 16
# Dense where activations bend, and wide enough to notice a far bound or a tiny threshold.
_POSITIVE = np.concatenate([2.0 ** np.arange(-40, -5), np.arange(1, 257) / 32, 2.0 ** np.arange(3.25, 40, 0.25)])
PROBE = np.concatenate([-_POSITIVE[::-1], [0], _POSITIVE])

_erf = np.vectorize(math.erf)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _hard_sigmoid(x: np.ndarray, alpha: float = 0.2, beta: float = 0.5) -> np.ndarray:
    return np.clip(alpha * x + beta, 0, 1)


_LINEAR_PIECES: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
    "Abs": np.abs,
    "Relu": lambda x: np.maximum(x, 0),
    "LeakyRelu": lambda x, alpha=0.01: np.where(x > 0, x, alpha * x),
    "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
    "Max": lambda *xs: reduce(np.maximum, xs),
    "Min": lambda *xs: reduce(np.minimum, xs),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6),
    "Where": np.where,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}
_CURVES: dict[str, Callable[..., np.ndarray]] = {
    "Sigmoid": _sigmoid,
    "Tanh": np.tanh,
    "Erf": _erf,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Exp": np.exp,
    "Log": np.log,
    "Reciprocal": np.reciprocal,
    "Pow": np.power,
}
_FUNCTIONS = _LINEAR_PIECES | _CURVES
POINTWISE = tuple(_FUNCTIONS)


@dataclass(frozen=True)
class PointwiseChain:
    """These nodes together compute a function of each element of one value. The last gives the result."""

    root: ir.Value
    nodes: tuple[ir.Node, ...]

    @property
    def is_curved(self) -> bool:
        return any(node.op_type in _CURVES for node in self.nodes)

    def sample(self) -> np.ndarray:
        values: dict[ir.Value | None, np.ndarray | None] = {self.root: PROBE, None: None}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                inputs = [values[value] if value in values else _scalar(value) for value in node.inputs]
                result = values[node.outputs[0]] = _FUNCTIONS[node.op_type](*inputs, **attributes_of(node))
        return result


def _scalar(value: ir.Value | None) -> np.ndarray:
    return np.asarray(constant_of(value), np.float64).reshape(())


def _is_pointwise(node: ir.Node | None, kinds: Sequence[str]) -> bool:
    if not is_op(node, *kinds) or is_reserved(node):
        return False
    constants = [value.const_value for value in node.inputs if value is not None and value.const_value is not None]
    return all(constant.size == 1 for constant in constants) and len(constants) < len(node.inputs)


def chains_ending_at(last: ir.Node, kinds: Sequence[str] = POINTWISE) -> Iterator[PointwiseChain]:
    """Yields, from the shortest to the longest, the chains whose inner values nothing else reads."""
    nodes: list[ir.Node] = []
    frontier = [last.outputs[0]]
    while len(nodes) < _MAX_NODES:
        ready = (value for value in frontier if not nodes or _read_only_by(value, nodes))
        value = next((value for value in ready if _is_pointwise(value.producer(), kinds)), None)
        if value is None or (node := value.producer()) is None:
            return
        nodes.insert(0, node)
        frontier = list(dict.fromkeys([*(other for other in frontier if other is not value), *computed_operands(node)]))
        if len(frontier) == 1 and _alike(frontier[0], last.outputs[0]):
            yield PointwiseChain(frontier[0], tuple(nodes))


def _read_only_by(value: ir.Value, nodes: list[ir.Node]) -> bool:
    return not value.is_graph_output() and all(user in nodes for user in value.consumers())


def _alike(root: ir.Value, result: ir.Value) -> bool:
    ranks = [None if value.shape is None else len(value.shape) for value in (root, result)]
    return root.dtype == result.dtype == ir.DataType.FLOAT and ranks[0] == ranks[1]


def _equal(samples: np.ndarray, expected: np.ndarray) -> bool:
    """Compares to the precision with which models write 1/6. An epsilon that guards a division is a difference."""
    return bool(np.allclose(samples, expected, rtol=3e-5, atol=0))


@rule(*_LINEAR_PIECES)
def respell_activation(node: ir.Node, edit: Edit) -> ir.Value | None:
    """Several nodes that compute a hard swish, a hard sigmoid, a leaky ReLU or a clip become that one operator."""
    for chain in reversed([chain for chain in chains_ending_at(node) if len(chain.nodes) > 1]):
        if chain.is_curved:
            continue
        samples, root = chain.sample(), chain.root
        slope, low, high = float(np.float32(samples[0] / PROBE[0])), samples[0], samples[-1]
        if _equal(samples, _FUNCTIONS["HardSwish"](PROBE)):
            return edit.elementwise("HardSwish", root)
        if _equal(samples, _hard_sigmoid(PROBE, 1 / 6)):
            return edit.elementwise("HardSigmoid", root, alpha=1 / 6, beta=0.5)
        if slope != 1 and _equal(samples, _FUNCTIONS["LeakyRelu"](PROBE, slope)):
            return edit.elementwise("LeakyRelu", root, alpha=slope)
        if max(-low, high) < PROBE[-1] and low < high and _equal(samples, np.clip(PROBE, low, high)):
            return edit.elementwise("Clip", root, low, high)
    return None


@cache
def _curves() -> dict[str, np.ndarray]:
    return {
        "sigmoid": _sigmoid(PROBE),
        "tanh": np.tanh(PROBE),
        "swish": PROBE * _sigmoid(PROBE),
        "GELU": PROBE * (1 + _erf(PROBE / math.sqrt(2))) / 2,
        "Mish": PROBE * np.tanh(np.logaddexp(PROBE, 0)),
    }


@dataclass(frozen=True)
class Curve:
    name: str
    chain: PointwiseChain


def find_curves(graph: ir.Graph) -> list[Curve]:
    """Finds the well-known activations, which are placed as a whole. GELU is known in all of its forms."""
    found: list[Curve] = []
    taken: set[ir.Node] = set()
    for node in reversed(graph):
        if node in taken or not is_op(node, *POINTWISE):
            continue
        for chain in reversed([chain for chain in chains_ending_at(node) if chain.is_curved]):
            samples = chain.sample()
            names = [name for name, curve in _curves().items() if np.allclose(samples, curve, rtol=1e-3, atol=0.021)]
            if names and any(is_op(part, "Sigmoid", "Tanh", "Erf", "Exp") for part in chain.nodes):
                found.append(Curve(names[0], chain))
                taken.update(chain.nodes)
                break
    return found


RULES = (respell_activation,)
