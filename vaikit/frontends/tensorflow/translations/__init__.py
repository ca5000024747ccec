"""ONNX for each plain, real-valued TensorFlow operator: vaikit's own form, or else tf2onnx's."""

from vaikit.frontends.tensorflow.translations import borrowed, elementwise, images, movement, reductions  # noqa: F401
from vaikit.frontends.tensorflow.translations.site import TRANSLATIONS, Site

__all__ = ["TRANSLATIONS", "Site"]
