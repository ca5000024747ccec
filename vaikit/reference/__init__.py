"""Executors that define what a model computes, in float and in the DPU's exact arithmetic."""

from vaikit.reference.exact import ReferenceExecutor, execute

__all__ = ["ReferenceExecutor", "execute"]
