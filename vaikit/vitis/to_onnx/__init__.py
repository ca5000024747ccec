"""XIR's float and CPU operators as standard ONNX."""

from vaikit.vitis.to_onnx.call import GraphBuilder, OnnxCall
from vaikit.vitis.to_onnx.operators import translator_of, with_activation

__all__ = ["GraphBuilder", "OnnxCall", "translator_of", "with_activation"]
