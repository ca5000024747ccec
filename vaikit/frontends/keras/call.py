"""A handler sees one call of one layer, which records what the handler used, so that nothing is overlooked."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.emitters import UnsupportedError
from vaikit.frontends.keras.network import KerasLayer, Weight, leaves
from vaikit.frontends.keras.user_code import UserCode
from vaikit.ir.builder import BOOL, FLOAT, GraphBuilder, Size

REQUIRED: Any = object()

# Settings that cannot change what a trained layer computes.
TRAINING_SETTING = re.compile(r"(.*_)?(initializer|regularizer|constraint)")
_IRRELEVANT = re.compile(
    r"name|trainable|dtype|autocast|seed|training|(recurrent_)?dropout|batch_(input_)?shape|input_(dim|length|shape)"
)

_MASK = "keras.mask"
_COMPLEX = "keras.complex"
_IN_FLOAT = "keras.in_float"


class OtherClassError(UnsupportedError):
    """The layer lacks a setting that Keras always stores, so it only shares the name of Keras's class."""


def mask_of(x: Any) -> ir.Value | None:
    """Returns the steps that count, which Keras passes along beside a tensor."""
    return x.meta.get(_MASK) if isinstance(x, ir.Value) else None


def with_mask(graph: GraphBuilder, x: ir.Value, mask: ir.Value | None) -> ir.Value:
    if mask_of(x) is mask:
        return x
    copy = graph.op("Identity", x)  # Other users of `x` must not see this mask.
    copy.meta[_MASK] = mask
    copy.meta[_COMPLEX] = is_complex(x)
    return copy


def is_complex(x: Any) -> bool:
    """Such a value has a last axis of 2, for the real and imaginary parts."""
    return isinstance(x, ir.Value) and bool(x.meta.get(_COMPLEX))


def mark_complex(x: ir.Value) -> None:
    x.meta[_COMPLEX] = True


class LayerBuilder(GraphBuilder):
    for_proof = False
    """The graph is built for an unknown batch, only to show whether its samples mix."""
    may_hold_batch_size = False
    """A layer had the chance to write the batch size into a constant, so the graph may hold for that size alone."""

    def sizes(self, x: ir.Value) -> list[Size]:
        self.may_hold_batch_size = True
        return super().sizes(x)

    def cast_back(self, y: ir.Value, dtype: ir.DataType | None) -> ir.Value:
        """Gives `dtype` to values that were picked in float from a tensor of that type."""
        if dtype in (None, FLOAT):
            return y
        result = self.op("Cast", y, to=dtype)
        result.meta[_IN_FLOAT] = y
        return result

    def cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        """A layer that wants floats again skips the casts of `cast_back`, which would cut the DPU's work in two."""
        return x.meta[_IN_FLOAT] if dtype == FLOAT and _IN_FLOAT in x.meta else super().cast(x, dtype)


class ConversionContext(Protocol):
    """A handler may use this much of the conversion of the whole model."""

    graph: LayerBuilder
    user_code: UserCode
    states: dict[str, tuple[ir.Value, ir.Value]]
    """Each state of a stateful layer has its graph input and its latest value here."""
    training: bool
    """The model calls the current layer, or a model around it, with training=True."""

    def note(self, text: str, warning: bool = False) -> None:
        """Tells the user something, once."""

    def apply(self, layer: KerasLayer, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Converts one call of a layer, and returns its outputs. Wrappers use it for the layer that they wrap."""


@dataclass
class LayerCall:
    converter: ConversionContext
    layer: KerasLayer
    args: list[Any]
    kwargs: dict[str, Any]
    _used: set[str] = field(default_factory=set)
    _weights_taken: int = 0
    _args_taken: int = 1

    @property
    def graph(self) -> LayerBuilder:
        return self.converter.graph

    @property
    def keras3(self) -> bool:
        return self.layer.generation >= 3

    @property
    def inner(self) -> KerasLayer:
        """Returns the layer that a wrapper wraps."""
        self.ignore("layer")
        if self.layer.inner is None:
            raise UnsupportedError("it wraps no layer")
        return self.layer.inner

    @property
    def raw_input(self) -> ir.Value:
        (first,) = leaves(self.argument(0, "inputs", "sequences", "x"))
        return self.graph.value(first)

    @property
    def input(self) -> ir.Value:
        return self.graph.cast(self.raw_input, FLOAT)

    @property
    def tensors(self) -> list[ir.Value]:
        return leaves([self.args, self.kwargs], ir.Value)

    @property
    def mask(self) -> ir.Value | None:
        given = next(iter(leaves(self.keyword("mask"))), None)
        mask = mask_of(self.tensors[0]) if given is None else self.graph.value(given)
        return None if mask is None else self.graph.cast(mask, BOOL)

    @property
    def channels_first(self) -> bool:
        return self.choice("data_format", ("channels_last", "channels_first", None), None) == "channels_first"

    def in_input_type(self, y: ir.Value) -> ir.Value:
        """A layer that only picks among its input's values keeps their type, though vaikit computes it in float."""
        return self.graph.cast_back(y, self.raw_input.dtype)

    def option(self, name: str, default: Any = REQUIRED) -> Any:
        self._used.add(name)
        found = self.layer.config.get(name)
        if found is None and default is REQUIRED:
            raise OtherClassError(f"it lacks the setting {name!r}")
        return default if found is None else found

    def choice(self, name: str, known: Sequence[Any], default: Any = REQUIRED) -> Any:
        found = self.option(name, default)
        if found not in known:
            raise UnsupportedError(f"vaikit does not know {name}={found!r}")
        return found

    def sizes(self, name: str, count: int, default: Any = REQUIRED) -> list[int]:
        """Returns a positive number for each of `count` axes."""
        found = self.option(name, default)
        sizes = list(found) if isinstance(found, list | tuple) else [found] * count
        if len(sizes) != count or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise ValueError(f"{name}={found!r}")
        return sizes

    def ignore(self, *names: str) -> None:
        self._used.update(names)

    def ignore_all(self) -> None:
        self.ignore(*self.layer.config, *self.kwargs)
        self._weights_taken = len(self.layer.weights)

    def keyword(self, name: str, default: Any = None) -> Any:
        return self.argument(None, name, default=default)

    def argument(self, position: int | None, *names: str, default: Any = REQUIRED) -> Any:
        """Finds an argument by position or by any of its names. Operations keep some among their settings."""
        self._used.update(names)
        if position is not None and position < len(self.args):
            self._args_taken = max(self._args_taken, position + 1)
            return self.args[position]
        for source in (self.kwargs, self.layer.config):
            for name in names:
                if source.get(name) is not None:
                    return source[name]
        if default is REQUIRED:
            raise UnsupportedError(f"it is called without the argument {names[0]!r}")
        return default

    def all_arguments(self) -> list[Any]:
        self._args_taken = len(self.args)
        return self.args

    def weight(self, *shape: int | None) -> np.ndarray:
        """Returns the next weight, as float32. None in `shape` stands for any size, and no shape for any shape."""
        if self._weights_taken == len(self.layer.weights):
            raise ValueError(f"the file holds only {self._weights_taken} of its weights")
        stored = self.layer.weights[self._weights_taken]
        self._weights_taken += 1
        array = stored.read()
        if array.dtype.kind != "f" and stored.role != "count" and array.ndim:
            raise ModelError(
                f"its weight {stored.name!r} is {array.dtype}, as after model.quantize. Give the float model"
            )
        pairs = zip(shape, array.shape, strict=False)
        if shape and (len(shape) != array.ndim or any(wanted not in (None, size) for wanted, size in pairs)):
            raise ValueError(f"weight {stored.name!r} has the shape {array.shape}, where {shape} is needed")
        with np.errstate(over="ignore", invalid="ignore"):
            array = array.astype(np.float32, copy=False)
        if not np.isfinite(array).all():
            raise ValueError(f"weight {stored.name!r} holds NaN or infinity, as it does when training has diverged")
        return array

    def bias(self, *shape: int | None) -> np.ndarray | None:
        return self.weight(*shape) if self.option("use_bias", True) else None

    def remaining_weights(self) -> list[Weight]:
        rest = self.layer.weights[self._weights_taken :]
        self._weights_taken = len(self.layer.weights)
        return rest

    def check_all_used(self) -> None:
        for name, setting in {**self.layer.config, **self.kwargs}.items():
            if name in self._used or _IRRELEVANT.fullmatch(name) or TRAINING_SETTING.fullmatch(name):
                continue
            if all(leaf is None for leaf in leaves(setting)):
                continue
            if setting is not False:
                raise UnsupportedError(f"vaikit does not know its setting {name!r}")
            self.converter.note(
                f"{self.layer.kind} layers have a setting {name}=False that vaikit takes to mean 'off'."
            )
        if any(argument is not None for argument in self.args[self._args_taken :]):
            raise UnsupportedError(f"it is called with {len(self.args)} arguments")
        if self._weights_taken < len(self.layer.weights):
            raise UnsupportedError(f"it has {len(self.layer.weights)} weights, where {self._weights_taken} are usual")


Handler = Callable[[LayerCall], Any]
HANDLERS: dict[str, Handler] = {}


def handles(*kinds: str, mask: str = "drop") -> Callable[[Handler], Handler]:
    """Registers a handler. Its layers "drop" their input's mask, "keep" it, or set their "own"."""

    def register(handler: Handler) -> Handler:
        def with_masks(call: LayerCall) -> Any:
            result = handler(call)
            if mask == "own":
                return result
            kept = call.mask if mask == "keep" else None
            if isinstance(result, ir.Value):
                return with_mask(call.graph, result, kept)
            return [with_mask(call.graph, part, kept) for part in result]

        HANDLERS.update(dict.fromkeys(kinds, with_masks))
        return handler

    return register
