"""Power-of-two int8 quantization, and the measurement of what it costs."""

from vaikit.quantize.effort import EFFORTS
from vaikit.quantize.quantizer import quantize, quantize_body
from vaikit.quantize.runs import calibrated_ranges

__all__ = [
    "EFFORTS",
    "calibrated_ranges",
    "quantize",
    "quantize_body",
]
