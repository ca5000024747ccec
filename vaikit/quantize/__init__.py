"""Power-of-two int8 quantization, and the measurement of what it costs."""

from vaikit.quantize.data import Samples, open_samples
from vaikit.quantize.effort import EFFORTS
from vaikit.quantize.evaluation import approximation_sqnr, evaluate
from vaikit.quantize.quantizer import quantize
from vaikit.quantize.runs import calibrated_ranges
from vaikit.quantize.synthetic import synthetic_samples

__all__ = [
    "EFFORTS",
    "Samples",
    "approximation_sqnr",
    "calibrated_ranges",
    "evaluate",
    "open_samples",
    "quantize",
    "synthetic_samples",
]
