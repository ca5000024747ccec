"""Gives a Keras object, once built, the weights that its file holds."""

from collections import Counter
from typing import Any

from vaikit.errors import ModelError
from vaikit.frontends.keras.network import Weight, numbered_name


def load_weights(built: Any, weights: list[Weight]) -> None:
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
    """Returns the variables that are not an inner layer's, in the order that a .keras file numbers them."""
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
