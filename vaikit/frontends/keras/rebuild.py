"""Makes the Keras object, or finds the TensorFlow function, for a layer that has no handler.

The file only chooses among Keras's own classes, TensorFlow's arithmetic and the user's own code. Keras's loader is
given nothing that names a module, a file or bytecode.
"""

import contextlib
import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from vaikit.errors import ModelError
from vaikit.frontends.advice import binding_flag, start_flags
from vaikit.frontends.explanations import explained
from vaikit.frontends.keras import functions
from vaikit.frontends.keras.assign import load_weights
from vaikit.frontends.keras.call import TRAINING_SETTING
from vaikit.frontends.keras.config import decode
from vaikit.frontends.keras.frameworks import keras_of
from vaikit.frontends.keras.network import Dialect, KerasLayer, leaves, lone_or_list
from vaikit.frontends.keras.user_code import UserCode
from vaikit.frontends.options import ReadOptions

# These load files, or run other frameworks' code.
_UNSAFE_LAYERS = re.compile(r"Lambda|TFSMLayer|Torch.*|[JF]l?axLayer|.*Lookup|TextVectorization|.*OpLambda|.*OpLayer")
_OPERATION_MODULES = ("numpy", "nn", "math", "linalg", "image", "core")
_SIZE_SETTINGS = ("units", "filters", "input_dim", "output_dim", "num_heads", "key_dim", "head_dim", "lora_rank")
_PLAIN_TAGS = ("__tuple__", "TensorShape", "__numpy__", "__tensor__", "__slice__", "__ellipsis__")


def rebuild(layer: KerasLayer, user_code: UserCode) -> Callable[..., Any]:
    """Returns something to call as the layer is called. A Keras layer still needs building, and then `load_weights`."""
    if layer.kind == "Lambda" and not layer.custom:
        return functions.lambda_function(layer, user_code)
    if layer.dialect is Dialect.TF_FUNCTION:
        return functions.tensorflow_function(layer)
    if layer.dialect is Dialect.TF_NODE:
        return functions.tensorflow_node(layer)
    found = user_code.find(layer.symbol)
    if found is None:
        found = _built_in_class(layer)
        _check_sizes(layer)
    config = _vetted(layer.stored["config"], layer.generation, user_code)
    config.pop("batch_input_shape", None)
    if isinstance(config.get("name"), str):  # TensorFlow takes fewer names for a scope than Keras does.
        config["name"] = re.sub(r"(?a)\W", "_", config["name"]).lstrip("_") or "layer"
    remedy = f"{functions.binding_advice(layer)}, or check that --custom-layers defines it as it was saved"
    with explained("Keras cannot rebuild it from its settings", remedy), _custom_objects(user_code):
        return found.from_config(config)


def _built_in_class(layer: KerasLayer) -> Any:
    found = None if layer.custom else _find_built_in(layer.symbol, layer.generation, layer.dialect)
    if found is not None:
        return found
    name = layer.symbol
    if _UNSAFE_LAYERS.fullmatch(name):
        raise ModelError(
            "such a layer can load other files or code, so vaikit does not build it. Start after it with "
            f"{start_flags(layer.label)}, or replace it with {binding_flag(layer.label)}"
        )
    if name.startswith("Vitis"):
        raise ModelError("it is a training form of Vitis AI's quantizer. Save the result of get_deploy_model instead")
    raise ModelError(
        f"it is a custom layer. Give the file that defines {name.rpartition('>')[2]} with --custom-layers FILE.py, or "
        f"replace it with {binding_flag(layer.label)}"
    )


def _find_built_in(name: str, generation: int, dialect: Dialect = Dialect.LAYER) -> Any:
    keras = keras_of(generation)
    if dialect is Dialect.KERAS_OP:
        modules = [vars(importlib.import_module(f"keras.src.ops.{module}")) for module in _OPERATION_MODULES]
        found = next((module[name] for module in modules if name in module), None)
        return found if isinstance(found, type) and issubclass(found, keras.Operation) else None
    found = next((item for item in vars(keras.layers).values() if getattr(item, "__name__", None) == name), None)
    is_layer = isinstance(found, type) and issubclass(found, keras.layers.Layer)
    return found if is_layer and not _UNSAFE_LAYERS.fullmatch(name) else None


def _check_sizes(layer: KerasLayer) -> None:
    """Building a layer allocates whatever its settings ask for."""
    largest = max((size for weight in layer.weights for size in weight.read().shape), default=0)
    for name in _SIZE_SETTINGS:
        if isinstance(size := layer.config.get(name), int) and size > largest:
            raise ValueError(f"{name}={size} does not fit its weights")


def _vetted(item: Any, generation: int, user_code: UserCode) -> Any:
    """Returns the settings without those of training. Each object in them is Keras's own or the user's."""
    if isinstance(item, list):
        return [_vetted(part, generation, user_code) for part in item]
    if not isinstance(item, dict):
        return item
    name = item.get("class_name")
    if name is None:
        dropped = {key for key, part in item.items() if TRAINING_SETTING.fullmatch(key) and isinstance(part, dict)}
        kept = {key: part for key, part in item.items() if key not in dropped}
        if "trainable" in kept and "float" in str(kept.get("dtype")):
            kept["dtype"] = "float32"
        return {key: _vetted(part, generation, user_code) for key, part in kept.items()}
    if name in _PLAIN_TAGS:
        plain = decode(item)
        if leaves(plain, str) and "class_name" in str(plain):
            raise ModelError("its settings hold an object inside a tuple, which vaikit does not build")
        return tuple(plain) if isinstance(plain, list) else plain
    if name == "function":
        return functions.named_function(item, generation, user_code)
    config = _vetted(item["config"], generation, user_code)
    if user_code.defines(name):
        return {"class_name": name.rpartition(">")[2], "config": config, "registered_name": name.rpartition(">")[2]}
    if name == "DTypePolicy":
        return config["name"]
    if name not in ("Sequential", "Functional") and _find_built_in(name, generation) is None:
        raise ModelError(f"its settings hold a {name}. Give the file that defines that with --custom-layers FILE.py")
    wiring = {key: item[key] for key in ("name", "inbound_nodes") if key in item and "__lambda__" not in str(item[key])}
    vetted = {"class_name": name, "config": config, **wiring}
    if '"module"' in str(vetted.get("inbound_nodes")).replace("'", '"'):
        raise ModelError("its settings hold a model that is called with objects, which vaikit does not build")
    module = "keras" if name in ("Sequential", "Functional") else "keras.layers"
    return {**vetted, "module": module, "registered_name": None} if "module" in item else vetted


def _custom_objects(user_code: UserCode) -> contextlib.ExitStack:
    """A file written for Keras 2 may import either Keras today, so both are told."""
    scopes = contextlib.ExitStack()
    objects = {name: item for name, item in user_code.names.items() if user_code.defines(name)}
    for package in ("keras", "tf_keras"):
        if package in sys.modules:
            scopes.enter_context(sys.modules[package].utils.custom_object_scope(objects))
    return scopes


def rebuild_subclassed_model(model: KerasLayer, user_code: UserCode, options: ReadOptions) -> Any:
    if not user_code.defines(model.symbol):
        raise ModelError(
            f"This model is of the user's own class {model.kind}, and the file holds no description of its layers. "
            "Give the file that defines that class with --custom-layers FILE.py."
        )
    built = rebuild(model, user_code)
    recorded = decode(model.stored.get("build_config") or {})
    shape = recorded.get("input_shape")
    shapes = list(options.shapes.values()) or (shape if shape and isinstance(shape[0], list) else [shape])
    if None in shapes:
        raise ModelError("This subclassed model does not record its input shapes. Give each with --shape NAME=...")
    samples = [np.zeros([size or 1 for size in sizes], np.float32) for sizes in shapes]
    with explained(f"The model fails on inputs of shape {shapes}", "Check --shape."):
        built(lone_or_list(samples))
    load_weights(built, model.weights)
    return built
