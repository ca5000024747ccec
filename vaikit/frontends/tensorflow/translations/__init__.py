"""ONNX for each plain, real-valued TensorFlow operator. Importing a module registers its own."""

from vaikit.frontends.tensorflow.translations import elementwise, images, movement, reductions  # noqa: F401
from vaikit.frontends.tensorflow.translations.site import TRANSLATIONS, Site

__all__ = ["TRANSLATIONS", "Site"]
