"""Rewrites a standard ONNX model so that all the DPU can run is a DPU operator within the target's limits."""

from vaikit.transforms.stages import rewrite

__all__ = ["rewrite"]
