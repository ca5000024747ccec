"""Imports TensorFlow, Keras 2 and tensorflow-model-optimization, which only training needs."""

import os

from vaikit.errors import VaikitError

__all__ = ["QuantizeConfig", "QuantizeWrapperV2", "Quantizer", "keras", "tf", "tfmot"]

_LEGACY = "TF_USE_LEGACY_KERAS"
_was_legacy = os.environ.get(_LEGACY)
try:
    import tensorflow as tf
    import tf_keras as keras

    tf.keras.layers  # noqa: B018  # This settles what tf.keras means, which importing tfmot would otherwise change.
    import tensorflow_model_optimization as tfmot
    from tensorflow_model_optimization.quantization.keras import QuantizeConfig, QuantizeWrapperV2
    from tensorflow_model_optimization.quantization.keras.quantizers import Quantizer
except ImportError as error:
    raise VaikitError(
        f'Training needs {error.name}, which cannot be imported. Install it from vaikit\'s folder: pip install ".[qat]"'
    ) from error
finally:
    os.environ.pop(_LEGACY, None)
    os.environ.update({} if _was_legacy is None else {_LEGACY: _was_legacy})
