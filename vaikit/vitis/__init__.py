"""This package reads Vitis AI's quantized and compiled xmodels, and drives AMD's compiler."""

from vaikit.vitis.compiled_model import read_compiled
from vaikit.vitis.decompile import dpu_graphs
from vaikit.vitis.export import export_quantized
from vaikit.vitis.model_reader import has_dpu_code, read_quantized
from vaikit.vitis.outcome import left_to_cpu, pieces
from vaikit.vitis.retarget import retarget
from vaikit.vitis.tool import run_compiler

__all__ = [
    "dpu_graphs",
    "export_quantized",
    "has_dpu_code",
    "left_to_cpu",
    "pieces",
    "read_compiled",
    "read_quantized",
    "retarget",
    "run_compiler",
]
