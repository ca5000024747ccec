"""Power-of-two int8 quantization, and the measurement of what it costs."""

from vaikit.quantize.quantizer import quantize

__all__ = ["quantize"]
