"""A file may name these functions: TensorFlow's arithmetic, Keras's, the user's own, and a Lambda layer's."""

import base64
import inspect
import math
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from vaikit.errors import ModelError
from vaikit.frontends.advice import binding_flag
from vaikit.frontends.keras.frameworks import keras_of, tensorflow_for
from vaikit.frontends.keras.network import KerasLayer, subscript_items
from vaikit.frontends.keras.user_code import UserCode, is_this_pythons, load_bytecode

_TENSORFLOW_FUNCTION = re.compile(
    r"(compat\.v1\.)?((math|nn|linalg|signal|dtypes|quantization|__operators__)\.(?!.*__)[a-z]\w*"
    r"|image\.(?!.*(code|jpeg))[a-z]\w*"
    r"|argsort|batch_to_space|boolean_mask|broadcast_to|cast|clip_by_(norm|value)|concat|convert_to_tensor|einsum"
    r"|ensure_shape|expand_dims|eye|fill|floor_div|gather(_nd)?|identity|linspace|meshgrid|norm|one_hot|ones(_like)?|pad"
    r"|range|rank|realdiv|repeat|reshape|reverse(_sequence)?|roll|scatter_nd|searchsorted|sequence_mask|shape|size|slice"
    r"|sort|space_to_batch(_nd)?|split|squeeze|stack|stop_gradient|strided_slice|tensor_scatter_nd_\w+|tensordot|tile"
    r"|transpose|unstack|where|zeros(_like)?)"
)
_TENSORFLOW_NODE = re.compile(
    r"Abs|A(cos|sin|tan)[h2]?|AddN|Arg(Max|Min)|AvgPool|BatchToSpaceND|BiasAdd|BroadcastTo|Cast|Complex(Abs)?|Conv2D"
    r"|Cosh|Cumsum|DepthwiseConv2dNative|Einsum|Equal|Expm1|Fill|FloorMod|Gather(Nd|V2)|I?R?FFT|Imag|Log1p|LogSoftmax|LRN"
    r"|MaxPool|MirrorPad|NotEqual|OneHot|PadV2|Range|Real|Resize(Bilinear|NearestNeighbor|Bicubic)|ReverseV2|Round"
    r"|Select(V2)?|Sinh|Size|Slice|SpaceToBatchND|SplitV?|TopKV2|Unpack|ZerosLike"
)


def binding_advice(layer: KerasLayer) -> str:
    return f"Replace it with {binding_flag(layer.label)}"


def named_function(setting: Any, generation: int, user_code: UserCode) -> Callable[..., Any]:
    if not _is_named(setting):
        raise ModelError(
            "it holds a lambda as bytecode. Save the model with a named function, or a layer, in its place"
        )
    name, module = (setting, None) if isinstance(setting, str) else (setting["config"], setting.get("module"))
    if user_code.defines(name):
        return user_code.find(name)
    for home in _homes(name, module or "builtins", generation):
        if inspect.isfunction(found := vars(home).get(name)) and name not in ("get", "serialize", "deserialize"):
            return found
    raise ModelError(f"it uses the function {name!r}. Give the file that defines that with --custom-layers FILE.py")


def _is_named(setting: Any) -> bool:
    return isinstance(setting, str) or (isinstance(setting, dict) and setting["class_name"] == "function")


def _homes(name: str, module: str, generation: int) -> list[Any]:
    """Returns the public modules that may hold the function. The file's own word for its module is never imported."""
    keras, tf = keras_of(generation), tensorflow_for(generation)
    if re.fullmatch(r"builtins|(tf_)?keras\.(src\.)?activations.*", module):
        return [keras.activations]
    if re.fullmatch(r"keras\.(src\.)?ops.*", module) and generation >= 3:
        return [keras.ops]
    if module.startswith("tensorflow.python.ops."):
        return [tf.nn, tf.math]
    application = re.fullmatch(r"(?:tf_)?keras\.(?:src\.)?applications\.(\w+)", module)
    if application and name == "preprocess_input" and application[1] in vars(keras.applications):
        return [vars(keras.applications)[application[1]]]
    return []


def tensorflow_function(layer: KerasLayer) -> Callable[..., Any]:
    name, advice = layer.symbol, binding_advice(layer)
    if not _TENSORFLOW_FUNCTION.fullmatch(name):
        raise ModelError(f"it calls a TensorFlow function that is not plain arithmetic. {advice}")
    tf = function = tensorflow_for(2)
    for part in name.split("."):
        function = getattr(function, part)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Keras 2 stores a window function as its name, and then cannot load its own file.
        window = kwargs.get("window_fn")
        if isinstance(window, str):
            if not re.fullmatch(r"[a-z_]+_window", window):
                raise ModelError(f"its window function {window!r} is not one of tf.signal's. {advice}")
            kwargs["window_fn"] = getattr(tf.signal, window)
        if name == "__operators__.getitem":
            return args[0][tuple(subscript_items(kwargs["slice_spec"]))]
        return function(*args, **kwargs)

    return call


def tensorflow_node(layer: KerasLayer) -> Callable[..., Any]:
    if not _TENSORFLOW_NODE.fullmatch(op := layer.symbol):
        raise ModelError(f"vaikit does not read TensorFlow's {op} node here. {binding_advice(layer)}")
    function = getattr(tensorflow_for(2).raw_ops, op)
    parameters = list(inspect.signature(function).parameters)

    def call(*args: Any, **attributes: Any) -> Any:
        given = {name: item for name, item in attributes.items() if name in parameters}
        for name in {"padding", "data_format", "mode", "equation"} & set(given):
            given[name] = base64.b64decode(given[name]).decode()
        return function(
            **given, **dict(zip(parameters, [list(args)] if parameters[0] == "inputs" else args, strict=False))
        )

    return call


def _stored_code(layer: KerasLayer) -> list[Any] | None:
    """Returns a Lambda layer's bytecode, defaults and closure, unless it only names its function."""
    stored = layer.config["function"]
    if _is_named(stored):
        return None
    return stored if isinstance(stored, list) else [stored["config"][key] for key in ("code", "defaults", "closure")]


def check_lambda(layer: KerasLayer, trust: bool) -> None:
    """Raises unless the layer may run. This needs no TensorFlow."""
    stored = _stored_code(layer)
    if stored is not None and not is_this_pythons(stored[0]):
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise ModelError(
            f"it holds bytecode from another Python than this one ({version}), which cannot run even with --trust. "
            + binding_advice(layer)
        )
    if stored is not None and not trust:
        raise ModelError(f"reading it would run code stored in the file. {binding_advice(layer)}, or pass --trust")
    if layer.config.get("mask") is not None:
        raise ModelError(f"it computes a mask of its own. {binding_advice(layer)}")


def lambda_function(layer: KerasLayer, user_code: UserCode) -> Callable[..., Any]:
    check_lambda(layer, user_code.trusts_file)
    stored = _stored_code(layer)
    if stored is None:
        function = named_function(layer.config["function"], layer.generation, user_code)
    else:
        # Bytecode lacks the imports of the script that made it, so it is given the customary ones.
        keras, tf, backend = keras_of(layer.generation), tensorflow_for(layer.generation), keras_of(2).backend
        usual = {"tf": tf, "tensorflow": tf, "np": np, "numpy": np, "math": math, "K": backend, "backend": backend}
        usual |= {"keras": keras, "layers": keras.layers, "ops": getattr(keras, "ops", None)}
        code, defaults, closure = stored
        function = load_bytecode(code, defaults, closure, usual | user_code.names)
    arguments = layer.config.get("arguments") or {}
    return lambda inputs, **_: function(inputs, **arguments)
