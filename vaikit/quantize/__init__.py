"""Power-of-two int8 quantization, and the measurement of what it costs."""

from vaikit.quantize.effort import EFFORTS, Effort, effort_of
from vaikit.quantize.quantizer import quantize, quantize_body
from vaikit.quantize.runs import calibrated_ranges

__all__ = ["EFFORTS", "Effort", "calibrated_ranges", "effort_of", "quantize", "quantize_body"]
