"""Vitis AI's files: reading quantized and compiled xmodels, and writing the compiled xmodel that the board runs."""

from vaikit.vitis.assemble import assemble, companion_files, reassemble
from vaikit.vitis.decompile import dpu_graphs

__all__ = ["assemble", "companion_files", "dpu_graphs", "reassemble"]
