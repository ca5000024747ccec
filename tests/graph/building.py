"""Small models for tests, from ONNX's text form or from DPU operators."""

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

from vaikit.frontends import ReadOptions, read_model
from vaikit.ir import ops
from vaikit.ir.analysis.shapes import infer_node
from vaikit.ir.export import to_standard_onnx
from vaikit.ir.nodes import constant_value, dpu_node
from vaikit.ir.sessions import plain_session


def parse(text, opset=17, functions="", **constants):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "custom": 1, "com.microsoft": 1]>'
    proto = onnx.parser.parse_model(f"{header}\n{text}\n{functions}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return proto


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def integers(*values):
    return np.array(values, np.int64)


def read(proto, folder, notes=None, **options):
    """The model as vaikit reads it from a file. Its notes are added to `notes`."""
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    model, found = read_model(folder / "model.onnx", ReadOptions(**options))
    if notes is not None:
        notes.extend(found)
    return model


def run(model, **feeds):
    proto = to_standard_onnx(model) if isinstance(model, ir.Model) else model
    return plain_session(proto).run(None, feeds)


def op_types(graph):
    return [node.op_type for node in graph]


class Net:
    """A model as the rewrites leave it. Each node is named as its output."""

    def __init__(self):
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": 17, "vaikit": 1}, name="net")

    def input(self, name="x", shape=(1, 8, 8, 4)):
        self.graph.inputs.append(ir.val(name, ir.DataType.FLOAT, shape))
        return self.graph.inputs[-1]

    def constant(self, array):
        value = constant_value(array, f"constant_{len(self.graph.initializers)}")
        self.graph.register_initializer(value)
        return value

    def dpu(self, op, *inputs, name=None):
        values = [self.constant(value) if isinstance(value, np.ndarray) else value for value in inputs]
        return self.add(dpu_node(op, values), name)

    def conv(self, x, name=None):
        channels, seed = x.shape[3], len(self.graph)
        return self.dpu(ops.Conv(), x, random(4, 1, 1, channels, seed=seed), random(4, seed=seed), name=name)

    def cpu(self, op_type, *inputs, name=None, **attributes):
        node = ir.node(op_type, inputs, attributes)
        infer_node(node)
        return self.add(node, name)

    def add(self, node, name=None):
        node.name = node.outputs[0].name = name or f"{node.op_type}_{len(self.graph)}"
        self.graph.append(node)
        return node.outputs[0]

    def model(self, *outputs):
        self.graph.outputs.extend(outputs)
        return ir.Model(self.graph, ir_version=8)
