"""Works out what a module may be called with, since an `nn.Module` does not record its inputs."""

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from vaikit.errors import ModelError
from vaikit.frontends.options import ReadOptions, check_names

Inputs = dict[str, np.ndarray]

# Training data carries these beside the inputs, and models that take them then return a loss.
_TARGETS = ("label", "labels", "target", "targets")


class Signature:
    """Holds the parameters of a module's `forward`, which give the inputs their names."""

    def __init__(self, module: Any) -> None:
        parameters = inspect.signature(module.forward).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        self.names = [each.name for each in named]
        self.required = [each.name for each in named if each.default is each.empty] or self.names[:1] or ["input"]
        self._positional = [each.name for each in named if each.kind != each.KEYWORD_ONLY]
        self._takes_any = not named

    def takes(self, name: str) -> bool:
        return name in self.names or self._takes_any

    def arguments(self, inputs: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Passes inputs by position as far as possible, since hooks and wrappers often expect that."""
        rest, args = dict(inputs), []
        for name in list(inputs) if self._takes_any else self._positional:
            if name not in rest:
                break
            args.append(rest.pop(name))
        return tuple(args), rest


def candidates(signature: Signature, options: ReadOptions) -> Iterator[Inputs]:
    """Yields inputs that the module may take, the likeliest first, with the batch size to compile for."""
    example = _named(_first_batch(options.example), signature)
    shapes = {name or signature.required[0]: shape for name, shape in options.shapes.items()}
    shapes = {name: shape for name, shape in shapes.items() if signature.takes(name) or name not in options.inputs}
    if signature.names:
        hint = f"Its parameters are: {', '.join(signature.names)}."
        check_names("The shape", shapes, signature.names, "no parameter of the module's forward", hint)
    missing = [name for name in signature.required if name not in shapes | example]
    if missing and (signature.names or not shapes | example):
        raise ModelError(
            f"An nn.Module does not record the shape of its input {missing[0]!r}. Give batches of tensors as "
            f"`calib`, or the shape with its batch, as in shape={{{missing[0]!r}: (1, 3, 224, 224)}}."
        )
    if not shapes:
        yield {name: array[:1] if array.ndim else array for name, array in example.items()}
        yield {name: array[None] for name, array in example.items()}  # The data may give one sample at a time.
        return
    # The data may be raw, such as frames of any size, so it tells only which inputs are whole numbers.
    random, batch = np.random.default_rng(0), next(iter(shapes.values()))[:1]
    others = {name: np.resize(each, batch + each.shape[1:]) for name, each in example.items() if name not in shapes}
    types = {name: each.dtype for name, each in example.items() if each.dtype.kind in "ib"}
    for widest_of_tokens in (-1, 2):  # Failing floats, vectors and matrices are taken for token ids and masks.
        yield others | {
            name: np.ones(shape, types.get(name, np.int64))
            if name in types or len(shape) <= widest_of_tokens
            else random.random(shape, np.float32)
            for name, shape in shapes.items()
        }


def _is_array(item: Any) -> bool:
    return isinstance(item, np.ndarray | torch.Tensor)


def _first_batch(data: Any) -> Any:
    """A tensor or a dict of tensors is a batch itself. Files have no shape until they are preprocessed."""
    if data is None or _is_array(data) or isinstance(data, Mapping):
        return data
    if isinstance(data, str | os.PathLike) or not (hasattr(data, "__iter__") or hasattr(data, "__getitem__")):
        return None
    return next(iter(data), None)


def _named(batch: Any, signature: Signature) -> Inputs:
    """A batch is a tensor, a dict by parameter name, or a tuple of the inputs and then any labels."""
    if isinstance(batch, list | tuple) and batch and not _is_array(batch[0]):
        batch = batch[0]  # The inputs come together, before the labels.
    if isinstance(batch, Mapping):
        arrays = {name: item for name, item in batch.items() if _is_array(item) and name not in _TARGETS}
        given = {name: item for name, item in arrays.items() if signature.takes(name)}
        given = given or dict(zip(signature.required, arrays.values(), strict=False))
    else:
        given = dict(zip(signature.required, batch if isinstance(batch, list | tuple) else [batch], strict=False))
    return {name: as_array(item) for name, item in given.items() if _is_array(item)}


def as_array(tensor: Any) -> np.ndarray:
    """Copies a tensor from any device. Floats of any width become float32, in which vaikit computes."""
    tensor = torch.as_tensor(np.array(tensor)) if isinstance(tensor, np.ndarray) else tensor.detach().cpu()
    return np.array((tensor.float() if tensor.is_floating_point() else tensor).numpy())
