"""Translates XIR's float and CPU operators to standard ONNX."""

from vaikit.vitis.to_onnx.call import OnnxCall, XirBuilder
from vaikit.vitis.to_onnx.operators import translator_of, with_activation

__all__ = ["OnnxCall", "XirBuilder", "translator_of", "with_activation"]
