"""Makes the Keras object, or finds the TensorFlow function, for a layer that has no handler.

The file only chooses among Keras's own classes, TensorFlow's arithmetic and the user's own code. Keras's loader is
given nothing that names a module, a file or bytecode.
"""

import base64
import contextlib
import importlib
import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from vaikit.errors import ModelError
from vaikit.frontends.keras.call import TRAINING_SETTING
from vaikit.frontends.keras.config import decode, is_keras_module
from vaikit.frontends.keras.network import Layer, Weight, leaves
from vaikit.frontends.keras.user_code import UserCode, is_this_pythons, load_bytecode
from vaikit.frontends.keras.weights import numbered_name
from vaikit.frontends.options import ReadOptions

# These load files, or run other frameworks' code.
_UNSAFE_LAYERS = re.compile(r"Lambda|TFSMLayer|Torch.*|[JF]l?axLayer|.*Lookup|TextVectorization|.*OpLambda|.*OpLayer")
_OPERATION_MODULES = ("numpy", "nn", "math", "linalg", "image", "core")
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
_SIZE_SETTINGS = ("units", "filters", "input_dim", "output_dim", "num_heads", "key_dim", "head_dim", "lora_rank")
_PLAIN_TAGS = ("__tuple__", "TensorShape", "__numpy__", "__tensor__", "__slice__", "__ellipsis__")


def import_framework(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ModelError(
            f"vaikit has no direct reader for it, and tracing it needs {name}. Run: pip install 'vaikit[tensorflow]'"
        ) from error


def keras_of(generation: int) -> ModuleType:
    import_framework("tensorflow")
    return import_framework("keras" if generation >= 3 else "tf_keras")


def rebuild(layer: Layer, user_code: UserCode, trust: bool) -> Callable[..., Any]:
    """Something to call as the layer is called. A Keras layer still needs building, and then `load_weights`."""
    if layer.kind == "Lambda" and not layer.custom:
        return _lambda(layer, user_code, trust)
    if layer.kind.startswith("tf."):
        return _tensorflow_function(layer.kind.removeprefix("tf."))
    if layer.kind.startswith("raw."):
        return _tensorflow_node(layer.kind.removeprefix("raw."))
    found = user_code.find(layer.kind)
    if found is None:
        found = _built_in_class(layer)
        _check_sizes(layer)
    config = _vetted(layer.stored["config"], layer.generation, user_code)
    config.pop("batch_input_shape", None)
    try:
        with _custom_objects(user_code):
            return found.from_config(config)
    except Exception as error:
        raise ModelError(
            f"Keras cannot rebuild it from its settings: {first_line(error)}. {_binding(layer)}"
        ) from error


def first_line(error: Exception) -> str:
    """Keras puts its cause between a heading and a list of arguments."""
    lines = [
        re.sub(r"\x1b\[\d+m", "", line).strip() for line in str(error).partition("Arguments received")[0].split("\n")
    ]
    causes = [
        line for line in lines if line and not line.startswith(("Exception encountered when", "in user code", "File "))
    ]
    return f"{type(error).__name__}: {' '.join(causes)[:400].rstrip('.')}"


def _binding(layer: Layer) -> str:
    return f"Replace it with --bind {layer.label}=file.py:function"


def _built_in_class(layer: Layer) -> Any:
    found = None if layer.custom else _find_built_in(layer.kind, layer.generation)
    if found is not None:
        return found
    name = layer.kind.removeprefix("ops.")
    if _UNSAFE_LAYERS.fullmatch(name):
        raise ModelError(
            "such a layer can load other files or code, so vaikit does not build it. Start after it with --inputs, or "
            f"replace it with --bind {layer.label}=file.py:function"
        )
    if name.startswith("Vitis"):
        raise ModelError("it is a training form of Vitis AI's quantizer. Save the result of get_deploy_model instead")
    raise ModelError(
        f"it is a custom layer. Give the file that defines {name.rpartition('>')[2]} with --custom-layers FILE.py, or "
        f"replace it with --bind {layer.label}=file.py:function"
    )


def _find_built_in(kind: str, generation: int) -> Any:
    keras = keras_of(generation)
    name = kind.removeprefix("ops.")
    if name != kind:
        modules = [vars(importlib.import_module(f"keras.src.ops.{module}")) for module in _OPERATION_MODULES]
        found = next((module[name] for module in modules if name in module), None)
        return found if isinstance(found, type) and issubclass(found, keras.Operation) else None
    found = vars(keras.layers).get(name)
    is_layer = isinstance(found, type) and issubclass(found, keras.layers.Layer)
    return found if is_layer and not _UNSAFE_LAYERS.fullmatch(name) else None


def _check_sizes(layer: Layer) -> None:
    """Building a layer allocates whatever its settings ask for."""
    largest = max((size for weight in layer.weights for size in weight.read().shape), default=0)
    for name in _SIZE_SETTINGS:
        if isinstance(size := layer.config.get(name), int) and size > largest:
            raise ValueError(f"{name}={size} does not fit its weights")


def _vetted(item: Any, generation: int, user_code: UserCode) -> Any:
    """The settings without those of training. Each object in them is Keras's own or the user's."""
    if isinstance(item, list):
        return [_vetted(part, generation, user_code) for part in item]
    if not isinstance(item, dict):
        return item
    name = item.get("class_name")
    if name is None:
        kept = {
            key: part for key, part in item.items() if not (TRAINING_SETTING.fullmatch(key) and isinstance(part, dict))
        }
        if (
            "dtype" in kept
            and "trainable" in kept
            and "float" in str(kept["dtype"])
            and "_from_" not in str(kept["dtype"])
        ):
            kept["dtype"] = "float32"
        return {key: _vetted(part, generation, user_code) for key, part in kept.items()}
    if name in _PLAIN_TAGS:
        plain = decode(item)
        if any(isinstance(leaf, str) for leaf in leaves(plain)) and "class_name" in str(plain):
            raise ModelError("its settings hold an object inside a tuple, which vaikit does not build")
        return tuple(plain) if isinstance(plain, list) else plain
    if name == "function":
        return find_function(item, generation, user_code)
    config = _vetted(item["config"], generation, user_code)
    if user_code.defines(name):
        return {"class_name": name.rpartition(">")[2], "config": config, "registered_name": name.rpartition(">")[2]}
    if name in ("DTypePolicy", "QuantizedDTypePolicy"):
        return config["name"] if "name" in config else f"{config['mode']}_from_{config['source_name']}"
    if name not in ("Sequential", "Functional") and _find_built_in(name, generation) is None:
        raise ModelError(f"its settings hold a {name}. Give the file that defines that with --custom-layers FILE.py")
    vetted = {"class_name": name, "config": config}
    vetted |= {
        key: item[key] for key in ("name", "inbound_nodes") if key in item and "__lambda__" not in str(item[key])
    }
    if '"module"' in str(vetted.get("inbound_nodes")).replace("'", '"'):
        raise ModelError("its settings hold a model that is called with objects, which vaikit does not build")
    module = "keras" if name in ("Sequential", "Functional") else "keras.layers"
    return {**vetted, "module": module, "registered_name": None} if "module" in item else vetted


def find_function(setting: Any, generation: int, user_code: UserCode) -> Callable[..., Any]:
    """A function that the file names: the user's, or one of Keras's activations."""
    is_named = isinstance(setting, str) or setting["class_name"] == "function"
    if not is_named:
        raise ModelError(
            "it holds a lambda as bytecode. Save the model with a named function, or a layer, in its place"
        )
    name = setting if isinstance(setting, str) else setting["config"]
    if user_code.defines(name):
        return user_code.find(name)
    module = "builtins" if isinstance(setting, str) else setting.get("module") or "builtins"
    found = vars(keras_of(generation).activations).get(name)
    if (
        callable(found)
        and name not in ("get", "serialize", "deserialize")
        and (module == "builtins" or is_keras_module(module))
    ):
        return found
    raise ModelError(f"it uses the function {name!r}. Give the file that defines that with --custom-layers FILE.py")


def _custom_objects(user_code: UserCode) -> contextlib.ExitStack:
    """A file written for Keras 2 may import either Keras today, so both are told."""
    scopes = contextlib.ExitStack()
    objects = {name: item for name, item in user_code.names.items() if user_code.defines(name)}
    for package in ("keras", "tf_keras"):
        if package in sys.modules:
            scopes.enter_context(sys.modules[package].utils.custom_object_scope(objects))
    return scopes


def _tensorflow_function(name: str) -> Callable[..., Any]:
    if not _TENSORFLOW_FUNCTION.fullmatch(name):
        raise ModelError("it calls a TensorFlow function that is not plain arithmetic. Replace it with --bind")
    tf = function = import_framework("tensorflow")
    for part in name.split("."):
        function = getattr(function, part)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Keras 2 stores a window function as its name, and then cannot load its own file.
        window = kwargs.get("window_fn")
        if isinstance(window, str):
            if not re.fullmatch(r"[a-z_]+_window", window):
                raise ModelError(f"its window function {window!r} is not one of tf.signal's. Replace it with --bind")
            kwargs["window_fn"] = getattr(tf.signal, window)
        if name == "__operators__.getitem":
            spec = kwargs["slice_spec"]
            items = [slice(*map(i.get, ("start", "stop", "step"))) if isinstance(i, dict) else i for i in _listed(spec)]
            return args[0][tuple(items)]
        return function(*args, **kwargs)  # type: ignore[operator]

    return call


def _listed(item: Any) -> list[Any]:
    return item if isinstance(item, list) else [item]


def _tensorflow_node(op: str) -> Callable[..., Any]:
    if not _TENSORFLOW_NODE.fullmatch(op):
        raise ModelError(f"vaikit does not read TensorFlow's {op} node here. Replace it with --bind")
    function = getattr(import_framework("tensorflow").raw_ops, op)
    parameters = list(inspect.signature(function).parameters)

    def call(*args: Any, **attributes: Any) -> Any:
        given = {name: item for name, item in attributes.items() if name in parameters}
        for name in {"padding", "data_format", "mode", "equation"} & set(given):
            given[name] = base64.b64decode(given[name]).decode()
        return function(
            **given, **dict(zip(parameters, [list(args)] if parameters[0] == "inputs" else args, strict=False))
        )

    return call


def _lambda(layer: Layer, user_code: UserCode, trust: bool) -> Callable[..., Any]:
    stored = layer.config["function"]
    if isinstance(stored, str) or (isinstance(stored, dict) and stored["class_name"] == "function"):
        function = find_function(stored, layer.generation, user_code)
    else:
        parts = (
            stored if isinstance(stored, list) else [stored["config"][key] for key in ("code", "defaults", "closure")]
        )
        code, defaults, closure = parts
        if not is_this_pythons(code):
            version = f"{sys.version_info.major}.{sys.version_info.minor}"
            raise ModelError(
                f"it holds bytecode from another Python than this one ({version}), which cannot run even with --trust. "
                + _binding(layer)
            )
        if not trust:
            raise ModelError(f"reading it would run code stored in the file. {_binding(layer)}, or pass --trust")
        keras, tf = keras_of(layer.generation), import_framework("tensorflow")
        usual = {"tf": tf, "tensorflow": tf, "np": np, "keras": keras, "layers": keras.layers}
        usual |= {"K": tf.keras.backend if layer.generation >= 3 else keras.backend, "ops": getattr(keras, "ops", None)}
        function = load_bytecode(code, defaults, closure, {**usual, "backend": usual["K"], **user_code.names})
    if layer.config.get("mask") is not None:
        raise ModelError(f"it computes a mask of its own. {_binding(layer)}")
    arguments = layer.config.get("arguments") or {}
    return lambda inputs, **_: function(inputs, **arguments)


def load_weights(built: Any, weights: list[Weight]) -> None:
    """Gives a built layer its stored weights."""
    if not any(weight.role.isdigit() for weight in weights):
        pairs = [(list(built.trainable_weights) + list(built.non_trainable_weights), weights)]
    else:
        folders: dict[str, list[Weight]] = {}
        for weight in weights:
            folders.setdefault(weight.name.rpartition("vars/")[0], []).append(weight)
        pairs = [(_own_variables(_descend(built, folder)), stored) for folder, stored in folders.items()]
    if len(weights) != len(built.weights) or any(len(variables) != len(stored) for variables, stored in pairs):
        raise ModelError(f"it has {len(built.weights)} weights when built, but the file holds {len(weights)} for it")
    for variables, stored in pairs:
        for variable, weight in zip(variables, stored, strict=True):
            array = weight.read()
            if tuple(variable.shape) != array.shape:
                raise ModelError(
                    f"its weight {variable.name!r} is {variable.shape} when built, but {array.shape} in the file"
                )
            variable.assign(array.astype(getattr(variable.dtype, "name", variable.dtype)))


def _own_variables(layer: Any) -> list[Any]:
    """Those that are not an inner layer's, in the order that a .keras file numbers them."""
    kind = "variables" if "_trainable_variables" in vars(layer) else "weights"
    return [*getattr(layer, f"_trainable_{kind}"), *getattr(layer, f"_non_trainable_{kind}")]


def _descend(part: Any, folder: str) -> Any:
    """A .keras file names a layer after the attribute that holds it, or in a list after its class."""
    for name in filter(None, folder.split("/")):
        if isinstance(part, list | tuple | dict):
            uses: Counter[str] = Counter()
            members = list(part.values()) if isinstance(part, dict) else part
            kinds = ["container" if isinstance(item, list | tuple | dict) else type(item).__name__ for item in members]
            part = {numbered_name(kind, uses): item for kind, item in zip(kinds, members, strict=True)}[name]
        elif name.startswith("__") or not hasattr(part, "weights"):
            raise ValueError(f"it has no part {folder!r}")
        else:
            part = getattr(part, name) if hasattr(part, name) else getattr(part, f"_{name}")
    return part


def rebuild_subclassed_model(model: Layer, user_code: UserCode, options: ReadOptions) -> Any:
    if not user_code.defines(model.kind):
        raise ModelError(
            f"This model is of the user's own class {model.kind}, and the file holds no description of its layers. "
            "Give the file that defines that class with --custom-layers FILE.py."
        )
    built = rebuild(model, user_code, options.trust)
    recorded = decode(model.stored.get("build_config") or {})
    shape = recorded.get("input_shape")
    shapes = list(options.shapes.values()) or (shape if shape and isinstance(shape[0], list) else [shape])
    if None in shapes:
        raise ModelError("This subclassed model does not record its input shapes. Give each with --shape NAME=...")
    samples = [np.zeros([size or 1 for size in sizes], np.float32) for sizes in shapes]
    try:
        built(samples[0] if len(samples) == 1 else samples)
    except Exception as error:
        raise ModelError(f"The model fails on inputs of shape {shapes}: {first_line(error)}. Check --shape.") from error
    load_weights(built, model.weights)
    return built
