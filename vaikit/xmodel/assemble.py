"""Writes the compiled xmodel: machine code for the board's runtime, beside the quantized graph it was made from."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from vaikit import xmodel
from vaikit.arch import Target
from vaikit.ir.dpu_graph import CONSTANT_REGION, WORKSPACE_REGION, Address, DpuGraph, MachineCode, Step, Tensor
from vaikit.xmodel import Attribute, AttrType, DataType, RegionKind, infer_attributes
from vaikit.xmodel.constants import EXTRA_BITS, ROW_OFFSETS, stored_attributes
from vaikit.xmodel.conventions import fix_attributes
from vaikit.xmodel.names import Names, safe_name
from vaikit.xmodel.operations import operations

Program = tuple[DpuGraph, MachineCode]

_REGION_KINDS = {CONSTANT_REGION: RegionKind.CONST, WORKSPACE_REGION: RegionKind.WORKSPACE}
# `xdputil xmodel -m` fails without this list of the files that AMD's compiler read.
_GRAPH_ATTRIBUTES = {"files_md5sum": Attribute(AttrType.STRING_MAP, {})}
_CPU_RUNNER = dict.fromkeys(("ref", "run", "sim"), "libvart-cpu-runner.so")


@dataclasses.dataclass(frozen=True)
class ModelEnds:
    """This tells the file about the model around its DPU graphs. Both mappings are keyed by (graph, tensor) names."""

    names: Mapping[tuple[str, str], str] = dataclasses.field(default_factory=dict)
    """An input or an output is called so in the file, and not by its own name."""
    finals: Mapping[tuple[str, str], tuple[str, str]] = dataclasses.field(default_factory=dict)
    """An output goes through a last XIR operator on the CPU, of this type and name, which AMD's GraphRunner runs."""


def assemble(
    name: str, programs: Sequence[Program], target: Target, ends: ModelEnds | None = None
) -> tuple[xmodel.Graph, dict[str, dict[str, str]]]:
    """Returns the compiled xmodel and, for each graph's name, what its inputs and outputs are called in the file.

    Each graph lies between inputs and float outputs of its own, as a network of one DPU subgraph does in AMD's files.
    """
    names, ends = Names(), ends or ModelEnds()
    port_names = {}
    for graph, _ in programs:
        own = [tensor.name for tensor in (*graph.inputs, *graph.outputs)]
        wanted = [ends.names.get((graph.name, each), each) for each in own]
        port_names[graph.name] = dict(zip(own, names.for_ports(wanted), strict=True))

    all_ops: list[xmodel.Op] = []
    children = []
    for graph, code in programs:
        ports = port_names[graph.name]
        feeds = {tensor.name: _data_op(ports[tensor.name], tensor) for tensor in graph.inputs}
        downloads = {tensor.name: (ports[tensor.name], ports[tensor.name]) for tensor in graph.outputs}
        writer = _SubgraphWriter(code, names, target)
        subgraph = writer.write(graph, feeds, downloads)
        tails = [
            _cpu_ops(names, ports[tensor.name], tensor, ends.finals.get((graph.name, tensor.name)))
            for tensor in graph.outputs
        ]
        all_ops += [*feeds.values(), *writer.ops, *(op for tail in tails for op in tail)]
        children += [_leaf([op], device="USER") for op in feeds.values()]
        children += [subgraph, *(_leaf(tail, device="CPU", runner=_CPU_RUNNER) for tail in tails)]
    workload = _uint64(sum(child.get("workload") for child in children))
    root = xmodel.XirSubgraph("root", children=children, attributes=infer_attributes(workload=workload))
    return xmodel.Graph(safe_name(name), all_ops, root, attributes=dict(_GRAPH_ATTRIBUTES)), port_names


def reassemble(original: xmodel.Graph, programs: Sequence[Program], target: Target) -> xmodel.Graph:
    """Gives a compiled file new DPU subgraphs. Their names, those of their inputs and outputs, and all else stay."""
    assert original.root is not None
    by_name = {graph.name: (graph, code) for graph, code in programs}
    replaced = {name for child in original.root.children if child.name in by_name for name in child.all_op_names()}
    all_ops = [op for op in original.ops if op.name not in replaced]
    producers = {op.output.name: op for op in original.ops}
    outputs = [producers[tensor.name] for graph, _ in programs for tensor in graph.outputs]
    names = Names(name for op in (*all_ops, *outputs) for name in (op.name, op.output.name))

    children = []
    for child in original.root.children:
        if child.name in by_name:
            graph, code = by_name[child.name]
            writer = _SubgraphWriter(code, names, target)
            feeds = {tensor.name: producers[tensor.name] for tensor in graph.inputs}
            downloads = {tensor.name: (producers[tensor.name].name, tensor.name) for tensor in graph.outputs}
            child = writer.write(graph, feeds, downloads)
            all_ops += writer.ops
        children.append(child)
    # `libs_info` names the compiler that made the code.
    attributes = _GRAPH_ATTRIBUTES | {name: value for name, value in original.attributes.items() if name != "libs_info"}
    root = dataclasses.replace(original.root, children=children)
    rebuilt = dataclasses.replace(original, ops=all_ops, root=root, attributes=attributes)
    rebuilt.ops = rebuilt.sorted_ops()
    return rebuilt


def companion_files(graph: xmodel.Graph, file_name: str, contents: bytes) -> dict[str, str]:
    """Returns the texts of `meta.json` and `md5sum.txt`, which AMD's compiler writes beside an xmodel."""
    programs = xmodel.dpu_subgraphs(graph)
    meta = {
        "lib": "libvart-dpu-runner.so",
        "filename": file_name,
        "kernel": [program.name for program in programs],
        "target": programs[0].target.name,
    }
    digest = hashlib.md5(contents, usedforsecurity=False).hexdigest()
    return {"meta.json": json.dumps(meta, indent=4), "md5sum.txt": f"{digest}\n"}


class _SubgraphWriter:
    """This class writes the operators of one DPU subgraph, with a leaf subgraph for each step."""

    def __init__(self, code: MachineCode, names: Names, target: Target) -> None:
        self.code = code
        self.target = target
        self.last_offset = 0
        self.names = names
        self.ops: list[xmodel.Op] = []
        self.producers: dict[Tensor, xmodel.Op] = {}
        self.leaves: list[xmodel.XirSubgraph] = []

    def write(
        self, graph: DpuGraph, feeds: Mapping[str, xmodel.Op], downloads: Mapping[str, tuple[str, str]]
    ) -> xmodel.XirSubgraph:
        """By tensor name, `feeds` has the operator outside, and `downloads` the names of an operator and its tensor."""
        for tensor in graph.inputs:
            upload = self._add(f"{feeds[tensor.name].name}_upload", "upload", tensor, {"input": [feeds[tensor.name]]})
            _place(upload.output, self.code.addresses[tensor.name])
            self.leaves.append(_leaf([upload], skip_code_gen=True))
        first_step = len(self.leaves)
        for step in graph.steps:
            self._write_step(step)
        order = [leaf.name for leaf in self.leaves[first_step:]]
        # With XLNX_ENABLE_DEBUG_MODE=1, VART runs only the leaves' code. Steps overlap, so the last leaf has it all.
        self.leaves[-1].attributes |= infer_attributes(mc_code=self.code.code)
        for tensor in graph.outputs:
            self._write_download(tensor, *downloads[tensor.name])
        attributes = xmodel.program_attributes(self._program(graph)) | infer_attributes(
            workload=_uint64(sum(leaf.get("workload") for leaf in self.leaves)),
            children_topological_sort=Attribute(AttrType.STRING_LIST, order),
        )
        return xmodel.XirSubgraph(graph.name, children=self.leaves, attributes=attributes)

    def _write_step(self, step: Step) -> None:
        first = len(self.ops)
        for operation in operations(step):
            arguments = {name: list(map(self._producer, tensors)) for name, tensors in operation.arguments.items()}
            self._add(step.name, operation.type, operation.output, arguments, **operation.attributes)
        self.leaves.append(_leaf(self.ops[first:], workload=2 * step.macs))

    def _write_download(self, tensor: Tensor, op_name: str, tensor_name: str) -> None:
        source = self.producers[tensor]
        _place(source.output, self.code.addresses[tensor.name])
        output = _fixed_tensor(tensor_name, tensor)
        attributes = infer_attributes(device="DPU")
        self.ops.append(xmodel.Op(op_name, "download", output, {"input": [source.name]}, attributes=attributes))
        self.leaves.append(_leaf(self.ops[-1:], skip_code_gen=True))

    def _producer(self, tensor: Tensor) -> xmodel.Op:
        if tensor.data is not None and tensor not in self.producers:
            stored = stored_attributes(tensor.data, self.code.constants, self.target.channel_parallel, self.last_offset)
            self.last_offset = max(stored.get(ROW_OFFSETS, [self.last_offset]))
            if tensor.extra_bits:
                stored[EXTRA_BITS] = tensor.extra_bits
            self._add(tensor.name, "const-fix", tensor, {}, shape=tensor.shape, data_type="XINT8", **stored)
        return self.producers[tensor]

    def _add(
        self, wanted: str, op_type: str, tensor: Tensor, sources: Mapping[str, list[xmodel.Op]], /, **attributes: Any
    ) -> xmodel.Op:
        name = self.names.new(wanted)
        # The runtime reads these three of every tensor. Location 0 tells it not to look for the values in DDR.
        output = _fixed_tensor(name, tensor, location=0, reg_id=0, ddr_addr=0)
        arguments = {argument: [op.name for op in source_ops] for argument, source_ops in sources.items()}
        op = xmodel.Op(name, op_type, output, arguments, attributes=infer_attributes(device="DPU", **attributes))
        self.ops.append(op)
        self.producers[tensor] = op
        return op

    def _program(self, graph: DpuGraph) -> xmodel.DpuProgram:
        regions = {}
        for number, size in self.code.region_sizes.items():
            data = self.code.constants.ljust(size, b"\0") if number == CONSTANT_REGION else b""
            if size:
                regions[number] = xmodel.DdrRegion(_REGION_KINDS.get(number, RegionKind.INTERFACE), size, data)
        return xmodel.DpuProgram(graph.name, self.target.fingerprint, self.code.code, regions, (), ())


def _fixed_tensor(name: str, tensor: Tensor, **placement: int) -> xmodel.XirTensor:
    attributes = infer_attributes(**fix_attributes(tensor.position), **placement)
    return xmodel.XirTensor(name, tensor.shape, attributes=attributes)


def _place(tensor: xmodel.XirTensor, address: Address) -> None:
    tensor.attributes |= infer_attributes(
        location=1, reg_id=address.region, ddr_addr=address.offset, stride=xmodel.dense_strides(tensor.shape)
    )


def _data_op(name: str, tensor: Tensor) -> xmodel.Op:
    attributes = infer_attributes(device="USER", shape=tensor.shape, data_type="XINT8")
    return xmodel.Op(name, "data-fix", _fixed_tensor(name, tensor), attributes=attributes)


def _cpu_ops(names: Names, port: str, tensor: Tensor, final: tuple[str, str] | None) -> list[xmodel.Op]:
    """Returns the operators that turn a DPU output into float, and into the model's result where that is simple."""

    def float_op(wanted: str, op_type: str, source: str, **attributes: Any) -> xmodel.Op:
        output = xmodel.XirTensor(names.new(wanted), tensor.shape, DataType.FLOAT, 32)
        typed = infer_attributes(device="CPU", **attributes)
        return xmodel.Op(output.name, op_type, output, {"input": [source]}, attributes=typed)

    real = float_op(f"{port}_float", "fix2float", port, **fix_attributes(tensor.position))
    if final is None:
        return [real]
    op_type, name = final
    return [real, float_op(name, op_type, real.name, **({"axis": -1} if op_type == "softmax" else {}))]


def _leaf(members: Sequence[xmodel.Op], workload: int = 0, **attributes: Any) -> xmodel.XirSubgraph:
    typed = infer_attributes(workload=_uint64(workload), **attributes)
    return xmodel.XirSubgraph(f"subgraph_{members[-1].name}", [op.name for op in members], attributes=typed)


def _uint64(value: int) -> Attribute:
    return Attribute(AttrType.UINT64, int(value))
