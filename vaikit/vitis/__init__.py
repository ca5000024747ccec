"""Vitis AI's files: reading quantized and compiled xmodels, and writing the compiled xmodel that the board runs."""

from vaikit.vitis.decompile import dpu_graphs

__all__ = ["dpu_graphs"]
