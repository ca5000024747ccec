"""Vitis AI's files: reading quantized and compiled xmodels, and writing the compiled xmodel that the board runs."""

from vaikit.vitis.assemble import assemble, companion_files, reassemble
from vaikit.vitis.compiled_model import read_compiled
from vaikit.vitis.decompile import dpu_graphs
from vaikit.vitis.export import export_quantized
from vaikit.vitis.model_reader import has_dpu_code
from vaikit.vitis.outcome import left_to_cpu, pieces
from vaikit.vitis.quantized import read_quantized
from vaikit.vitis.retarget import retarget
from vaikit.vitis.tool import run_compiler

__all__ = [
    "assemble",
    "companion_files",
    "dpu_graphs",
    "export_quantized",
    "has_dpu_code",
    "left_to_cpu",
    "pieces",
    "read_compiled",
    "read_quantized",
    "reassemble",
    "retarget",
    "run_compiler",
]
