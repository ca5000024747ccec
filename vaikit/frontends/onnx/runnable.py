"""Refuses a model that could not run, naming every node that is to blame."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, cast

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as onnxruntime_state

from vaikit.errors import ModelError
from vaikit.frontends.onnx.windows import oversized_window
from vaikit.ir.analysis.facts import Fact, static_only
from vaikit.ir.analysis.shapes import ShapeAnalysis
from vaikit.ir.limits import check_tensor_size
from vaikit.ir.metadata import layers_of
from vaikit.ir.nodes import OPSET, bodies_of, is_python, static_shape
from vaikit.ir.ops import Shape
from vaikit.ir.sessions import probe_session


def check_runnable(graph: ir.Graph, facts: ShapeAnalysis, unsupported: Mapping[ir.Node, str]) -> None:
    """onnxruntime is asked once about each kind of node."""
    verdicts: dict[Hashable, str | None] = {}
    layers: dict[str, dict[str, None]] = {}
    for node in graph.all_nodes():
        kind = (node.domain, node.op_type, *(str(facts[value].type) for value in node.inputs))
        if node not in unsupported and kind not in verdicts:
            verdicts[kind] = _refusal(node, facts)
        if problem := unsupported.get(node) or verdicts[kind]:
            layers.setdefault(problem, {})[layers_of(node)[0]] = None
    if layers:
        lines = "".join(f"\n  {problem}: {', '.join(map(repr, names))}" for problem, names in layers.items())
        raise ModelError(
            f"Nothing can run these nodes:{lines}\nGive a NumPy function for each with --bind NODE=file.py:function "
            f"(an operator's name binds all its nodes), cut them off with --inputs or --outputs, or export the model "
            f"with the standard operators of opset {OPSET}."
        )


def _shapeless_probe(node: ir.Node, facts: ShapeAnalysis) -> Any:
    """Without shapes, nothing but the operator itself can object to the inputs."""
    return probe_session(node, [Fact(facts[value].type) for value in node.inputs])


def _refusal(node: ir.Node, facts: ShapeAnalysis) -> str | None:
    if is_python(node) or (bodies_of(node) and not node.domain):
        return None
    name = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
    types = [facts[value].type for value in node.inputs if value is not None]
    if not _is_known(node):
        return f"{name} is an unknown operator"
    if None in types:  # An earlier node is to blame, if any is.
        return None
    try:
        _shapeless_probe(node, facts)
    except Exception as error:  # onnxruntime's errors have no common base.
        given = ", ".join(dict.fromkeys(str(each).lower() for each in types))
        if isinstance(error, onnxruntime_state.NotImplemented):
            return f"onnxruntime has no {name} for {given}"
        return f"{name} is malformed, or does not take {given} ({str(error).rpartition(' : ')[2].strip()[-200:]})"
    return None


def _is_known(node: ir.Node) -> bool:
    return onnx.defs.has(node.op_type, OPSET, node.domain) or (node.domain, node.op_type) in _onnxruntime_operators()


@functools.cache
def _onnxruntime_operators() -> set[tuple[str, str]]:
    return {(kernel.domain, kernel.op_name) for kernel in onnxruntime_state.get_all_opkernel_def()}


def _probe_fails(node: ir.Node, facts: ShapeAnalysis) -> bool:
    """onnxruntime takes more than shape inference allows, so it has the last word."""
    feeds = {}
    for index, value in enumerate(node.inputs):
        fact = facts[value]
        if value is not None:
            if fact.size is None or fact.dtype is None:
                return False
            array = fact.constant
            feeds[f"in{index}"] = np.ones(cast(Shape, fact.dims), fact.dtype.numpy()) if array is None else array
    try:
        _shapeless_probe(node, facts).run(None, feeds)
    except Exception:  # onnxruntime's errors have no common base.
        return True
    return False


def check_shapes(graph: ir.Graph, facts: ShapeAnalysis, shapes_given: bool) -> None:
    """The first misfit is the cause of any others."""
    for node in graph:
        # A branch or a loop that is sure to run is held to the same, or else compiling would find its faults.
        if (node.domain, node.op_type) == ("", "If") and (branch := facts.taken_branch(node)) is not None:
            check_shapes(branch, facts, shapes_given)
        elif bodies_of(node) and facts.runs_at_least_once(node):
            check_shapes(bodies_of(node)[0], facts, shapes_given)
        for value in node.outputs:
            check_tensor_size(f"The output of {layers_of(node)[0]!r}", static_shape(value) or ())
        shape = static_shape(node.inputs[0]) if node.inputs and not node.domain else None
        cause = oversized_window(node, shape) if shape else None
        if cause is None and (node not in facts.misfits or not _probe_fails(node, facts)):
            continue
        shapes = " and ".join(
            str(ir.Shape(static_only(facts[value].dims) or ())) for value in node.inputs if value is not None
        )
        remedy = "Check --shape" if shapes_given else "If the first axis is not a batch, give its size with --shape"
        remedy = "Give a larger input, or use a smaller window" if cause else remedy
        raise ModelError(
            f"Node {layers_of(node)[0]!r} ({node.op_type}) cannot take inputs of shape {shapes}: "
            f"{cause or facts.misfits[node]}. {remedy}; otherwise export the model again."
        )
