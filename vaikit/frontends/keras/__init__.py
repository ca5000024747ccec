"""Reads Keras 2 and Keras 3 models directly. TensorFlow is imported only for a layer that has no handler here."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import onnx_ir as ir

from vaikit.frontends.explanations import explained
from vaikit.frontends.keras import live
from vaikit.frontends.keras.converter import ModelConverter
from vaikit.frontends.keras.files import MALFORMED, open_model
from vaikit.frontends.keras.network import label_layers
from vaikit.frontends.keras.ports import convert_model
from vaikit.frontends.keras.rebuild import rebuild_subclassed_model
from vaikit.frontends.keras.user_code import UserCode
from vaikit.frontends.options import ReadOptions, check_names
from vaikit.records import Note

__all__ = ["read_keras"]


def read_keras(source: Any, options: ReadOptions) -> tuple[ir.Model, list[Note]]:
    """`source` is the Path of an .h5 or .keras file, or a Keras model."""
    opened = open_model(source) if isinstance(source, Path) else nullcontext(live.describe_model(source, options))
    with opened as model, explained("The description of this Keras model is damaged", "Save it again.", MALFORMED):
        converter = ModelConverter(options, UserCode(options, model.generation))
        if model.network is None:
            model = live.describe_model(rebuild_subclassed_model(model, converter.user_code, options), options)
        assert model.network is not None
        label_layers(model)
        labels = [layer.label for layer in model.walk() if layer is not model]
        check_names("--bind", options.bindings, labels, "not a layer of the model")
        return convert_model(model.name, model.network, converter), converter.notes
