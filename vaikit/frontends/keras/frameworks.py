"""TensorFlow and the two generations of Keras are imported only when a layer has to be traced."""

import contextlib
import importlib
import os
import sys
from types import ModuleType
from typing import Any

from vaikit.frontends.extras import import_extra
from vaikit.frontends.tensorflow import quiet_tensorflow


def tensorflow_session() -> contextlib.AbstractContextManager[None]:
    """Inside, TensorFlow is imported and its log is off."""
    if "keras" not in sys.modules:  # Keras 3 reads this once, and the user's default may be JAX or PyTorch.
        os.environ["KERAS_BACKEND"] = "tensorflow"
    return quiet_tensorflow("Tracing a layer that vaikit has no direct reader for")


def keras_of(generation: int) -> ModuleType:
    return import_extra("keras" if generation >= 3 else "tf_keras", "tensorflow", "this")


def tensorflow_for(generation: int) -> Any:
    """Returns TensorFlow, with this generation as its `keras`."""
    tensorflow = importlib.import_module("tensorflow")
    view = ModuleType("tensorflow")
    vars(view).update(keras=keras_of(generation), __getattr__=lambda name: getattr(tensorflow, name))
    return view
