"""This package reads, writes and checks AMD's xmodel files and the DPU programs inside them."""

# ruff: noqa: F401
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
from vaikit.xmodel.serialize import read_xmodel, sealed, write_xmodel
