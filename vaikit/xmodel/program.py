"""This module reads a DPU subgraph as VART sees it: code, DDR regions, and where inputs and outputs lie."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from vaikit.arch import Target
from vaikit.errors import ModelError
from vaikit.xmodel.attributes import Attribute, Attributes, AttrType, infer_attributes
from vaikit.xmodel.graph import Graph, Op, XirSubgraph, XirTensor


class RegionKind(StrEnum):
    CONST = "CONST"
    WORKSPACE = "WORKSPACE"
    INTERFACE = "INTERFACE"


# Files from before the second table of kinds call workspace and interface alike DATA.
_KINDS_BY_NAME = {**RegionKind.__members__, "DATA": RegionKind.INTERFACE}


@dataclass(frozen=True)
class DdrRegion:
    """A region is a range of DDR that the runtime allocates. Only a CONST region has `data`."""

    kind: RegionKind
    size: int
    data: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class DdrTensor:
    """An input or output is dense in DDR, and its real value is `integer * 2**-position`."""

    name: str
    shape: tuple[int, ...]
    position: int
    region: int
    address: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class DpuProgram:
    """A program holds all that is needed to run one DPU subgraph. `regions` is keyed by the instructions' `reg_id`."""

    name: str
    fingerprint: int
    code: bytes = field(repr=False)
    regions: dict[int, DdrRegion]
    inputs: tuple[DdrTensor, ...]
    outputs: tuple[DdrTensor, ...]

    @property
    def target(self) -> Target:
        return Target.from_fingerprint(self.fingerprint)


class RuntimeCheckError(ModelError):
    """The xmodel has something that the board's runtime would abort on."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"The xmodel cannot be run: {problem}. Compile it again.")
        self.problem = problem


def dpu_subgraphs(graph: Graph) -> list[DpuProgram]:
    """Returns the DPU subgraphs' programs, in an order that can run. Their tensors are sorted by name, as in VART."""
    wiring = Wiring(graph)
    return [read_program(child, wiring) for child in graph.sorted_subgraphs() if child.get("device") == "DPU"]


def program_attributes(program: DpuProgram) -> Attributes:
    """Returns a DPU subgraph's attributes, apart from the two that depend on its ops."""
    regions = {f"REG_{number}": region for number, region in program.regions.items()}
    constants = {name: region.data for name, region in regions.items() if region.kind == RegionKind.CONST}
    return infer_attributes(
        device="DPU",
        dpu_name=program.target.name,
        dpu_fingerprint=Attribute(AttrType.UINT64, program.fingerprint),
        mc_code=program.code,
        reg_id_to_size={name: region.size for name, region in regions.items()},
        reg_id_to_context_type={name: "CONST" if name in constants else "DATA" for name in regions},
        reg_id_to_context_type_v2={name: region.kind.value for name, region in regions.items()},
        reg_id_to_hw_segment={name: "W0" if name in constants else "D0" for name in regions},
        reg_id_to_parameter_value=Attribute(AttrType.BYTES_MAP, constants),
        runner={"ref": "libvart-cpu-runner.so", "run": "libvart-dpu-runner.so", "sim": "libvart-sim-runner.so"},
    )


class Wiring:
    """The wiring tells which ops feed and read each op."""

    def __init__(self, graph: Graph) -> None:
        self.ops = graph.ops_by_name()
        self.readers: dict[str, set[str]] = {name: set() for name in self.ops}
        for op in graph.ops:
            for source in op.inputs:
                self.readers[source].add(op.name)

    def inputs(self, subgraph: XirSubgraph) -> Iterator[tuple[XirTensor, XirTensor]]:
        """Yields, for each input, the tensor that names it and the tensor that has its address."""
        inside = set(subgraph.all_op_names())
        for source in sorted({source for name in inside for source in self.ops[name].inputs} - inside):
            tensor = self.ops[source].output
            readers = [self.ops[name] for name in self.readers[source] & inside]
            if [reader.type for reader in readers] != ["upload"]:
                raise RuntimeCheckError(f"input {tensor.name!r} must feed exactly one upload and nothing else")
            yield tensor, readers[0].output

    def outputs(self, subgraph: XirSubgraph) -> Iterator[tuple[XirTensor, XirTensor]]:
        """Yields the same for outputs, which are the tensors that are read outside the subgraph or not at all."""
        inside = set(subgraph.all_op_names())
        for name in sorted(inside):
            if not self.readers[name] or not self.readers[name] <= inside:
                yield self.ops[name].output, self._stored(self.ops[name])

    def _stored(self, op: Op) -> XirTensor:
        if op.type != "download":
            return op.output
        if len(op.arguments.get("input", ())) != 1:
            raise RuntimeCheckError(f"download {op.name!r} must have exactly one input")
        return self.ops[op.arguments["input"][0]].output


def require(element: XirSubgraph | XirTensor, name: str, expected: AttrType) -> Any:
    """Returns an attribute's value, which must be present with exactly this type."""
    attribute = element.attributes.get(name)
    subject = f"{'tensor' if isinstance(element, XirTensor) else 'subgraph'} {element.name!r}"
    if attribute is None:
        raise RuntimeCheckError(f"{subject} lacks the attribute {name} ({expected.name})")
    if attribute.type != expected:
        raise RuntimeCheckError(f"attribute {name} of {subject} is {attribute.type.name}, not {expected.name}")
    return attribute.value


def read_program(subgraph: XirSubgraph, wiring: Wiring) -> DpuProgram:
    regions = _regions(subgraph)

    def ports(pairs: Iterator[tuple[XirTensor, XirTensor]]) -> tuple[DdrTensor, ...]:
        return tuple(sorted((_port(named, stored, regions) for named, stored in pairs), key=lambda port: port.name))

    return DpuProgram(
        name=subgraph.name,
        fingerprint=require(subgraph, "dpu_fingerprint", AttrType.UINT64),
        code=require(subgraph, "mc_code", AttrType.BYTES),
        regions=regions,
        inputs=ports(wiring.inputs(subgraph)),
        outputs=ports(wiring.outputs(subgraph)),
    )


def _regions(subgraph: XirSubgraph) -> dict[int, DdrRegion]:
    def optional(name: str, expected: AttrType) -> dict[str, Any]:
        return require(subgraph, name, expected) if name in subgraph.attributes else {}

    sizes = require(subgraph, "reg_id_to_size", AttrType.INT32_MAP)
    constants = optional("reg_id_to_parameter_value", AttrType.BYTES_MAP)
    kinds = optional("reg_id_to_context_type_v2", AttrType.STRING_MAP)
    regions = {}
    for name, kind in (kinds or require(subgraph, "reg_id_to_context_type", AttrType.STRING_MAP)).items():
        subject = f"region {name} of subgraph {subgraph.name!r}"
        if not re.fullmatch(r"REG_[0-7]", name):
            raise RuntimeCheckError(f"{subject} is not one of REG_0 to REG_7")
        if kind not in _KINDS_BY_NAME:
            raise RuntimeCheckError(f"{subject} has the unknown kind {kind!r}")
        if sizes.get(name, -1) < 0:
            raise RuntimeCheckError(f"{subject} has no size")
        if kind == RegionKind.CONST and name not in constants:
            raise RuntimeCheckError(f"{subject} has no constant values")
        data = constants[name] if kind == RegionKind.CONST else b""
        regions[int(name[-1])] = DdrRegion(_KINDS_BY_NAME[kind], sizes[name], data)
    return regions


def _port(named: XirTensor, stored: XirTensor, regions: dict[int, DdrRegion]) -> DdrTensor:
    port = DdrTensor(
        named.name,
        named.shape,
        position=require(named, "fix_point", AttrType.INT32),
        region=require(stored, "reg_id", AttrType.INT32),
        address=require(stored, "ddr_addr", AttrType.INT32),
    )
    subject = f"input or output {port.name!r}"
    if named.bit_width != 8:
        raise RuntimeCheckError(f"{subject} has {named.bit_width} bits, not 8")
    if not 1 <= len(port.shape) <= 32 or not port.size:
        raise RuntimeCheckError(f"{subject} has the impossible shape {port.shape}")
    if require(stored, "location", AttrType.INT32) != 1:
        raise RuntimeCheckError(f"{subject} does not have location 1 (DDR)")
    region = regions.get(port.region)
    if region is None or region.kind == RegionKind.CONST:
        raise RuntimeCheckError(f"{subject} lies in region {port.region}, which is not a declared data region")
    if not 0 <= port.address <= region.size - port.size:
        raise RuntimeCheckError(f"{subject} does not fit in the {region.size} bytes of region {port.region}")
    for tensor in (named, stored):
        dense = dense_strides(tensor.shape)
        if "stride" in tensor.attributes and require(tensor, "stride", AttrType.INT32_LIST) != dense:
            raise RuntimeCheckError(f"{subject} is not dense in DDR: its strides are {tensor.get('stride')}")
    return port


def dense_strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
