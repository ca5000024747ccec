"""Executors that define what a model computes, in float and in the DPU's exact arithmetic."""

from vaikit.reference.exact import ReferenceExecutor, execute
from vaikit.reference.executors import FloatExecutor, QuantizedExecutor

__all__ = ["FloatExecutor", "QuantizedExecutor", "ReferenceExecutor", "execute"]
