"""AMD's xmodel file: its graph, the DPU programs inside it, and the checks that the board's runtime makes."""

from vaikit.xmodel.attributes import Attribute, Attributes, AttrType, infer_attributes
from vaikit.xmodel.graph import DataType, Graph, Op, XirSubgraph, XirTensor
from vaikit.xmodel.program import (
    DdrRegion,
    DdrTensor,
    DpuProgram,
    RegionKind,
    dense_strides,
    dpu_subgraphs,
    program_attributes,
)
from vaikit.xmodel.runtime_checks import runtime_problems
from vaikit.xmodel.serialize import read_xmodel, write_xmodel

__all__ = [
    "AttrType",
    "Attribute",
    "Attributes",
    "DataType",
    "DdrRegion",
    "DdrTensor",
    "DpuProgram",
    "Graph",
    "Op",
    "RegionKind",
    "XirSubgraph",
    "XirTensor",
    "dense_strides",
    "dpu_subgraphs",
    "infer_attributes",
    "program_attributes",
    "read_xmodel",
    "runtime_problems",
    "write_xmodel",
]
