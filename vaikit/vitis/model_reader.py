"""Translates an xmodel's float and CPU operators into a model, for quantized and for compiled files alike."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import onnx_ir as ir

from vaikit import xmodel
from vaikit.errors import ModelError
from vaikit.ir.interface import Interface, Port, set_interface
from vaikit.ir.names import as_typed, natural_key, suggestion
from vaikit.ir.nodes import DOMAIN, PYTHON, constant_of, known_shape, static_shape
from vaikit.ir.traversal import reachable
from vaikit.vitis.to_onnx import OnnxCall, XirBuilder, translator_of, with_activation
from vaikit.xmodel import DataType
from vaikit.xmodel.conventions import MALFORMED, UnsupportedFormError, checked_shape, stated_position, unreadable

# Makes the node for a user's function from (its spec, inputs, name, the outputs' types and shapes).
PythonNodeMaker = Callable[[str, Sequence[ir.Value], str, Any], ir.Node]

_INPUT_TYPES = ("data", "data-fix")
_CONSTANT_TYPES = ("const", "const-fix")
_NUMPY_KINDS: dict[int, str] = {DataType.INT: "i", DataType.XINT: "i", DataType.UINT: "u", DataType.FLOAT: "f"}
_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "DPU_ROUND": lambda values: np.floor(values + 0.5),
    "PY3_ROUND": np.rint,
    "STD_ROUND": lambda values: np.copysign(np.floor(np.abs(values) + 0.5), values),
}


def is_custom(op: xmodel.Op) -> bool:
    """Tells whether only the user can say what the operator computes."""
    return op.type not in (*_INPUT_TYPES, *_CONSTANT_TYPES, "fix2float") and translator_of(op) is None


def _value_arguments(op: xmodel.Op) -> dict[str, list[str]]:
    """Every shape in the file is static, so the operators that compute shapes need not run."""
    return {name: sources for name, sources in op.arguments.items() if is_custom(op) or name not in ("shape", "size")}


def needed_ops(graph: xmodel.Graph, results: Sequence[xmodel.Op]) -> list[xmodel.Op]:
    """Returns the inputs, and the operators that the results depend on, in an order that can run."""
    by_name = graph.ops_by_name()
    needed = reachable((op.name for op in results), lambda name: chain(*_value_arguments(by_name[name]).values()))
    return [op for op in graph.sorted_ops() if op.name in needed or op.type in _INPUT_TYPES]


def bind_advice(custom_ops: Sequence[xmodel.Op]) -> str:
    listed = ", ".join(f"{op.name!r} (type {op.type})" for op in custom_ops)
    flags = " ".join(dict.fromkeys(as_typed("--bind", f"{op.type}=file.py:function") for op in custom_ops))
    return (
        f"Only you can say what these custom operators compute: {listed}. Write a NumPy function for each, from its "
        f"inputs to its output, and compile with {flags} (an operator's name will do for its type)."
    )


class ModelReader:
    """Operators are added in an order that can run. A value has the name of the tensor that it stands for."""

    def __init__(self, graph: xmodel.Graph, bindings: Mapping[str, str], python_node: PythonNodeMaker) -> None:
        self.source = graph
        self.builder = XirBuilder([op.output.name for op in graph.ops])
        self.values: dict[str, ir.Value] = {}
        """The keys are the operators' names."""
        self._inputs: list[ir.Value] = []
        self._by_name = graph.ops_by_name()
        self._bindings = bindings
        self._python_node = python_node
        if len({op.output.name for op in graph.ops}) < len(graph.ops):
            raise ModelError("The xmodel is damaged: two of its tensors have one name. Copy or download it again.")
        known = [name for op in graph.ops for name in (op.name, op.type)]
        for name in sorted(set(bindings) - set(known)):
            raise ModelError(f"--bind names {name!r}, but the xmodel has no such operator.{suggestion(name, known)}")

    def binding(self, op: xmodel.Op) -> str | None:
        return self._bindings.get(op.name) or self._bindings.get(op.type)

    def add(self, op: xmodel.Op) -> None:
        try:
            self.values[op.name] = self._translate(op)
        except (UnsupportedFormError, *MALFORMED) as error:
            raise unreadable(op, error) from error

    def add_stand_in(self, op: xmodel.Op) -> None:
        """Adds an operator that cannot be read, as a function that fails with advice."""
        source = f"def unbound(*inputs):\n    raise NotImplementedError({bind_advice([op])!a})\n"
        node = ir.node(PYTHON, self._call(op).operands, {"function": "unbound", "source": source}, domain=DOMAIN)
        (result,) = node.outputs
        result.dtype, result.shape = ir.DataType.FLOAT, ir.Shape(op.output.shape)
        self.builder.add(node)
        result.name = op.output.name
        self.values[op.name] = result

    def finish(self, results: Sequence[xmodel.Op]) -> ir.Model:
        # The file's own order is arbitrary, but the quantizer numbers the arguments of `forward`.
        inputs = sorted(self._inputs, key=lambda value: natural_key(value.name or ""))
        outputs = dict.fromkeys(self.values[op.name] for op in self._in_returned_order(results))
        computed = [value for value in outputs if value.producer() is not None]
        if not inputs or not computed:
            raise ModelError("The xmodel computes nothing from an input. Export the model again.")
        model = self.builder.finish(self.source.name or "model", inputs, computed)
        batched = all(known_shape(value)[:1] == (1,) for value in (*inputs, *computed))

        def ports(values: Sequence[ir.Value]) -> tuple[Port, ...]:
            return tuple(Port(value.name or "", "float32", known_shape(value), batched) for value in values)

        set_interface(model, Interface(ports(inputs), ports(computed), independent_samples=batched))
        return model

    def _in_returned_order(self, results: Sequence[xmodel.Op]) -> list[xmodel.Op]:
        places = {name: place for place, name in enumerate(returned_names(self.source))}
        return sorted(results, key=lambda op: places.get(op.name, places.get(self.values[op.name].name, len(places))))

    def _translate(self, op: xmodel.Op) -> ir.Value:
        shape = ir.Shape(checked_shape(op.output.shape))
        if op.type in _INPUT_TYPES:
            value = ir.val(op.output.name, ir.DataType.FLOAT, shape)
            self._inputs.append(value)
            return value
        if op.type in _CONSTANT_TYPES:
            return self.builder.initializer(_constant(op), op.name)
        call = self._call(op)
        if op.type == "fix2float":
            return call.source
        first_new = len(self.builder.graph)
        if spec := self.binding(op):
            node = self._python_node(spec, call.operands, op.name, [(ir.DataType.FLOAT, shape)])
            (result,) = self.builder.add(node).outputs
        elif translator := translator_of(op):
            result = with_activation(call, translator(call))
        else:
            raise ModelError(bind_advice([op]))
        result = self._rounded(op, _with_declared_shape(call, result))
        if result.const_value is None:
            if len(self.builder.graph) == first_new:
                result = call.emit("Identity", result)
            result.name = op.output.name
        return result

    def _call(self, op: xmodel.Op) -> OnnxCall:
        self.builder.layer = op.name
        arguments = {name: [self._read(each) for each in sources] for name, sources in _value_arguments(op).items()}
        return OnnxCall(op, arguments, self.builder)

    def _read(self, name: str) -> ir.Value:
        """The user gives floats even where the file takes integers."""
        source = self._by_name[name]
        if source.type == "data-fix":
            return self.builder.fix_point(self.values[name], stated_position(source.output))
        return self.values[name]

    def _rounded(self, op: xmodel.Op, value: ir.Value) -> ir.Value:
        if op.type != "fix" and op.output.data_type != DataType.XINT:
            return value
        stated = op if op.type == "fix" else op.output
        position, constant = stated_position(stated), constant_of(value)
        if stated.get("bit_width", 8) != 8 or not stated.get("if_signed", True):
            raise UnsupportedFormError("it rounds to something other than signed 8-bit integers, which the DPU lacks")
        if constant is None:
            return self.builder.fix_point(value, position)
        integers = _ROUNDINGS[stated.get("round_mode", "DPU_ROUND")](np.ldexp(constant.astype(np.float64), position))
        return self.builder.initializer(np.ldexp(integers.clip(-128, 127), -position).astype(np.float32), op.name)


def read_quantized(graph: xmodel.Graph, *, bindings: Mapping[str, str], python_node: PythonNodeMaker) -> ir.Model:
    """Reads what vai_q_pytorch writes: float operators, with a `fix` wherever a tensor is rounded.

    `bindings` maps an operator's name or type to the user's function.
    """
    returned = set(returned_names(graph))
    results = [op for op in graph.ops if op.name in returned] or unread_ops(graph)
    needed = needed_ops(graph, results)
    reader = ModelReader(graph, bindings, python_node)
    if unbound := [op for op in needed if is_custom(op) and not reader.binding(op)]:
        raise ModelError(bind_advice(unbound))
    for op in needed:
        reader.add(op)
    return reader.finish(results)


def has_dpu_code(graph: xmodel.Graph) -> bool:
    return graph.root is not None and any("mc_code" in child.attributes for child in graph.root.children)


def returned_names(graph: xmodel.Graph) -> list[str | None]:
    """Returns the operators that PyTorch's `forward` returned, where the file says so."""
    attribute = graph.attributes.get("return_ops")
    return attribute.value if attribute and attribute.type == xmodel.AttrType.STRING_LIST else []


def unread_ops(graph: xmodel.Graph) -> list[xmodel.Op]:
    read = {source for op in graph.ops for source in op.inputs}
    return [op for op in graph.ops if op.name not in read]


def _constant(op: xmodel.Op) -> np.ndarray:
    tensor = op.output
    stored = np.frombuffer(op.get("data"), f"<{_NUMPY_KINDS[tensor.data_type]}{tensor.bit_width // 8}")
    values = stored.reshape(tensor.shape).astype(np.float32, copy=False)
    return np.ldexp(values, -stated_position(tensor)) if tensor.data_type == DataType.XINT else values


def _with_declared_shape(call: OnnxCall, value: ir.Value) -> ir.Value:
    found = static_shape(value)
    if found == call.shape:
        return value
    if found is None or math.prod(found) != math.prod(call.shape):
        raise UnsupportedFormError(f"it declares the shape {call.shape}, but its attributes give {found}")
    constant = constant_of(value)
    if constant is not None:
        return call.builder.initializer(constant.reshape(call.shape), call.op.name)
    return call.builder.reshape(value, call.shape)
