"""The user's NumPy functions stand in for nodes that a model file cannot describe."""

from collections.abc import Callable, Sequence
from importlib.util import decode_source
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.explanations import explained
from vaikit.ir.names import suggestion
from vaikit.ir.nodes import DOMAIN, PYTHON, constant_of, sizes_or
from vaikit.runtime.functions import run_source

BUILT_IN = {"gather_tree": Path(__file__).with_name("gather_tree.py")}

# An output's type and shape, either of which may be unknown.
OutputType = tuple[ir.DataType | None, ir.Shape | None]

# Sizes tried for unknown dimensions. An output dimension that differs between the trials stays unknown.
_TRIAL_SIZES = (8, 12)


def read_binding(spec: str) -> tuple[str, str]:
    """Returns the name of the function that `spec` means, and the text of its file."""
    path, function = _locate(spec)
    with explained(f"Cannot read {path}, which --bind names", "Check the path.", (OSError, SyntaxError, UnicodeError)):
        return function, decode_source(path.read_bytes())


def load_function(spec: str) -> Callable[..., Any]:
    """Runs the file that `spec` names, and gives its function."""
    name, source = read_binding(spec)
    path, _ = _locate(spec)
    with explained(f"{path}, which --bind names, fails to load", "Mend that file."):
        names = run_source(source, str(path))
    function = names.get(name)
    if not callable(function):
        defined = [key for key, value in names.items() if callable(value)]
        raise ModelError(f"{path} defines no function {name!r}.{suggestion(name, defined)} Check --bind.")
    return function


def python_node(
    spec: str, inputs: Sequence[ir.Value], name: str, outputs: Sequence[OutputType] | None = None
) -> ir.Node:
    """Makes a node, in no graph yet, that calls the function. A trial call tells what `outputs` leaves unknown."""
    function = load_function(spec)
    if outputs is None or any(dtype is None for dtype, _ in outputs):
        tried = _trial_outputs(function, inputs, name)
        if outputs is not None and len(outputs) != len(tried):
            raise ModelError(
                f"The function bound to {name!r} returns {len(tried)} arrays, but that node has {len(outputs)} "
                "outputs. Return one array for each."
            )
        outputs = tried
    function_name, source = read_binding(spec)
    attributes = [ir.AttrString("function", function_name), ir.AttrString("source", source)]
    if spec in BUILT_IN:
        attributes.append(ir.AttrString("built_in", spec))
    node = ir.Node(DOMAIN, PYTHON, inputs, attributes, num_outputs=len(outputs), name=name)
    for index, (value, (dtype, shape)) in enumerate(zip(node.outputs, outputs, strict=True)):
        value.name = f"{name}:{index}"
        value.type = ir.TensorType(dtype or ir.DataType.FLOAT)
        value.shape = shape
    return node


def _locate(spec: str) -> tuple[Path, str]:
    if spec in BUILT_IN:
        return BUILT_IN[spec], spec
    file, _, function = spec.rpartition(":")
    if not file or not function.isidentifier():
        raise ModelError(
            f"Cannot bind {spec!r}. Write --bind NODE=file.py:function, or name a built-in: {', '.join(BUILT_IN)}."
        )
    return Path(file), function


def _trial_outputs(function: Callable[..., Any], inputs: Sequence[ir.Value], name: str) -> list[OutputType]:
    trials = [_call(function, inputs, name, size, seed) for seed, size in enumerate(_TRIAL_SIZES)]
    outputs: list[OutputType] = []
    for first, second in zip(*trials, strict=False):
        dtype = ir.DataType.FLOAT if first.dtype.kind == "f" else ir.DataType.from_numpy(first.dtype)
        sizes = [one if one == other else None for one, other in zip(first.shape, second.shape, strict=False)]
        outputs.append((dtype, ir.Shape(sizes) if first.ndim == second.ndim else None))
    return outputs


def _call(
    function: Callable[..., Any], inputs: Sequence[ir.Value], name: str, unknown_size: int, seed: int
) -> list[np.ndarray]:
    random = np.random.default_rng(seed)
    arrays = [_trial_input(value, name, unknown_size, random) for value in inputs]
    given = ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
    remedy = "It must take one NumPy array for each of the node's inputs."
    with explained(f"The function bound to {name!r} failed on trial inputs {given}", remedy):
        returned = function(*arrays)
        results = [np.asarray(part) for part in (returned if isinstance(returned, tuple | list) else [returned])]
    if not results or any(result.dtype.kind not in "fiub" for result in results):
        raise ModelError(f"The function bound to {name!r} must return a real NumPy array, or a tuple of them.")
    return results


def _trial_input(value: ir.Value, name: str, unknown_size: int, random: np.random.Generator) -> np.ndarray:
    constant = constant_of(value)
    if constant is not None:
        return constant.copy()
    if value.shape is None or value.dtype is None:
        raise ModelError(
            f"Cannot try the function bound to {name!r}: the shape of its input {value.name!r} is unknown. "
            "Fix the model's input shapes with --shape."
        )
    shape = sizes_or(value, unknown_size)
    if value.dtype.is_floating_point():
        return random.standard_normal(shape).astype(value.dtype.numpy())
    return np.zeros(shape, value.dtype.numpy())  # Zero is a valid index.
