"""Generates machine code for a quantized DPU subgraph. docs/code-generation.md follows one through every stage."""

from vaikit.codegen.generator import generate
from vaikit.codegen.search import KnownPlans

__all__ = ["KnownPlans", "generate"]
