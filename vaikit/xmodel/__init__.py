"""AMD's xmodel file: its graph, the DPU programs inside it, and what the board's runtime demands of it."""

from vaikit.xmodel.attributes import Attribute, Attributes, AttrType, infer_attributes
from vaikit.xmodel.demands import check_runtime_demands
from vaikit.xmodel.graph import DataType, Graph, Op, Subgraph, Tensor
from vaikit.xmodel.program import DpuProgram, Port, Region, RegionKind, dense_strides, dpu_subgraphs, program_attributes
from vaikit.xmodel.serialize import read_xmodel, write_xmodel

__all__ = [
    "AttrType",
    "Attribute",
    "Attributes",
    "DataType",
    "DpuProgram",
    "Graph",
    "Op",
    "Port",
    "Region",
    "RegionKind",
    "Subgraph",
    "Tensor",
    "check_runtime_demands",
    "dense_strides",
    "dpu_subgraphs",
    "infer_attributes",
    "program_attributes",
    "read_xmodel",
    "write_xmodel",
]
