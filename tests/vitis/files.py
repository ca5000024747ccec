"""Small xmodels in the forms that AMD's quantizer and compiler write."""

import shutil
from pathlib import Path

import h5py
import numpy as np

from tests.shared_data import SHARED
from tests.vitis.graphs import TARGET, placeholder_code
from vaikit import vitis, xmodel
from vaikit.compiler.passes import rewrite
from vaikit.data import synthetic_samples
from vaikit.frontends.bindings import python_node
from vaikit.ir import ops
from vaikit.ir.dpu_graph import DpuGraph, Step, Tensor
from vaikit.ir.interface import interface_of
from vaikit.partition import partition
from vaikit.quantize import quantize
from vaikit.xmodel import DataType, infer_attributes
from vaikit.xmodel.assemble import assemble


def compiled_operator(op_type, arguments, shape, position, **attributes):
    """A compiled file whose DPU subgraph is one operator, with no real code. `arguments` holds lists of Tensors."""
    operands = tuple(tensor for tensors in arguments.values() for tensor in tensors)
    output = Tensor("result", tuple(shape), position)
    computed = tuple(tensor for tensor in operands if tensor.data is None)
    graph = DpuGraph("dpu", computed, (output,), (Step("operator", ops.Concat(), operands, output),))
    file, _ = assemble("net", [(graph, placeholder_code(graph))], TARGET)
    op = file.ops_by_name()["operator"]
    sources = iter(op.inputs)
    op.arguments = {name: [next(sources) for _ in tensors] for name, tensors in arguments.items()}
    op.type, op.attributes = op_type, infer_attributes(**attributes)
    return file


class QuantizedFile:
    """As vai_q_pytorch writes it. Each method returns the name of the operator that it adds."""

    def __init__(self):
        self.graph = xmodel.Graph("net")

    def op(self, op_type, dims, *inputs, arguments=None, name=None, **attributes):
        name = name or f"{op_type.replace(':', '_')}_{len(self.graph.ops)}"
        arguments = ({"input": list(inputs)} if inputs else {}) | (arguments or {})
        output = xmodel.XirTensor(name, tuple(dims), DataType.FLOAT, 32)
        self.graph.ops.append(xmodel.Op(name, op_type, output, arguments, attributes=infer_attributes(**attributes)))
        return name

    def data(self, shape, name="x"):
        return self.op("data", shape, name=name, shape=shape, data_type="FLOAT32")

    def const(self, values):
        values = np.asarray(values, np.float32)
        return self.op("const", values.shape, shape=values.shape, data_type="FLOAT32", data=values.tobytes())

    def fix(self, source, position, name=None, bit_width=8):
        shape = self.graph.ops_by_name()[source].output.shape
        rounding = {"fix_point": position, "bit_width": bit_width, "if_signed": True, "round_mode": "DPU_ROUND"}
        return self.op("fix", shape, source, name=name, **rounding)

    def conv(self, source, channels=4):
        *pixels, depth = self.graph.ops_by_name()[source].output.shape
        weights = np.random.default_rng(len(self.graph.ops)).normal(0, 0.5, (channels, 1, 1, depth))
        arguments = {"weights": [self.fix(self.const(weights), 6)]}
        window = {"kernel": [1, 1], "stride": [1, 1], "pad_mode": "FLOOR"}
        return self.op("conv2d", (*pixels, channels), source, arguments=arguments, **window)

    def save(self, folder):
        return saved(self.graph, folder)


def saved(graph, folder):
    path = folder / "net.xmodel"
    path.write_bytes(xmodel.write_xmodel(graph))
    return path


def gan_as_compiled(folder):
    """gan.quantized.h5 has the weights of gan_b1600.xmodel, but three positions from another calibration."""
    path = Path(shutil.copyfile(SHARED / "vendor/gan.quantized.h5", folder / "gan.h5"))
    with h5py.File(path, "r+") as file:
        for layer, position in (("quant_Input", 4), ("quant_activation1", 5), ("quant_upsampling2", 5)):
            group = file[f"model_weights/{layer}/{layer}"]
            group[next(name for name in group if name.endswith("_pos:0"))][()] = position
    return path


def outline(file):
    """What a program that was written for the file relies on."""
    ports = [
        [(port.name, port.shape, port.position) for port in (*program.inputs, *program.outputs)]
        for program in xmodel.dpu_subgraphs(file)
    ]
    subgraphs = [(child.name, child.get("device")) for child in file.root.children]
    return subgraphs, ports, {op.name: op for op in file.ops if op.get("device") != "DPU"}


def imported(path, **bindings):
    return vitis.read_quantized(xmodel.read_xmodel(path), bindings=bindings, python_node=python_node)


def without_calibration(model):
    """A copy of an imported model, taken through the stages. Its own positions must be enough."""
    model = model.clone()
    rewrite(model, TARGET)
    partition(model, TARGET)
    accuracy, notes = quantize(model, synthetic_samples(interface_of(model)))
    assert (accuracy.samples, notes) == (0, [])
    return model


def rounded(values, position=0):
    return np.clip(np.floor(values * 2.0**position + 0.5), -128, 127).astype(np.int8)
