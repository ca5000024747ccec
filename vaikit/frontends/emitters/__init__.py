"""Emitters write TensorFlow's real-valued operators as ONNX, for both the Keras and the TensorFlow reader.

An emitter is a function `(graph, *inputs, **attributes)` with the signature of the operator in `tf.raw_ops`. Nothing
here imports TensorFlow. Importing a module registers its emitters.
"""

from vaikit.frontends.emitters import elementwise, images, movement, reductions, resizing, slicing  # noqa: F401
from vaikit.frontends.emitters.registry import EMITTERS, UnsupportedError, emit

__all__ = ["EMITTERS", "UnsupportedError", "emit"]
