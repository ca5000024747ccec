"""These options hold what the user says about how to read a model."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from vaikit.errors import ModelError
from vaikit.frontends.advice import shape_flag
from vaikit.ir.limits import check_tensor_size
from vaikit.ir.names import suggestion

Dims = tuple[int | None, ...]


@dataclass(frozen=True)
class ReadOptions:
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """These are full shapes, batch included, by input name."""
    inputs: tuple[str, ...] = ()
    """These are tensors to start from, in place of the model's own inputs."""
    outputs: tuple[str, ...] = ()
    trust: bool = False
    """Code stored in the model's file may run."""
    bindings: Mapping[str, str] = field(default_factory=dict)
    """This maps a node or layer to "gather_tree" or "file.py:function"."""
    custom_layers: Path | None = None
    example: Any = None
    """The first batch of this data tells the inputs of a model that does not record them."""

    def with_whole_names(self, known: Collection[str]) -> "ReadOptions":
        """The command line cuts --inputs and --outputs at commas, so the names that hold some are joined again."""
        return replace(self, inputs=_rejoined(self.inputs, known), outputs=_rejoined(self.outputs, known))


def _rejoined(pieces: tuple[str, ...], known: Collection[str]) -> tuple[str, ...]:
    if all(piece in known for piece in pieces):
        return pieces
    by_pieces = {tuple(filter(None, map(str.strip, name.split(",")))): name for name in known}
    length = next((end for end in range(len(pieces), 0, -1) if pieces[:end] in by_pieces), 1)
    return (by_pieces.get(pieces[:length], pieces[0]), *_rejoined(pieces[length:], known))


def check_names(flag: str, names: Iterable[str], known: Collection[str], what: str, hint: str = "") -> None:
    """Refuses a name that is not known. `what` follows "which is", as in "no layer of the model"."""
    for name in names:
        if name not in known:
            raise ModelError(f"{flag} names {name!r}, which is {what}.{suggestion(name, known)} {hint}".rstrip())


def resolve_shapes(declared: Mapping[str, Sequence[int | None] | None], options: ReadOptions) -> dict[str, Dims | None]:
    """Each input's shape once `--shape` is applied and an unknown batch is 1. The key "" means the only input."""
    given = dict(options.shapes)
    if "" in given and len(declared) > 1:
        flag = shape_flag(next(iter(declared)), ",".join(map(str, given[""])))
        raise ModelError(f"The model has several inputs: {', '.join(declared)}. Name each shape's input, as in {flag}")
    if "" in given and declared:
        given[next(iter(declared))] = given.pop("")
    check_names("--shape", given, declared, "not an input of the model", f"Its inputs are: {', '.join(declared)}.")
    resolved: dict[str, Dims | None] = {}
    for name, shape in declared.items():
        if name in given:
            _check_given_shape(name, given[name], shape)
            dims: Dims | None = tuple(given[name])
        elif shape is None:
            dims = None
        else:
            dims = tuple(1 if axis == 0 and size is None else size for axis, size in enumerate(shape))
        check_tensor_size(f"Input {name!r}", dims or ())
        resolved[name] = dims
    return resolved


def _check_given_shape(name: str, given: Sequence[int], declared: Sequence[int | None] | None) -> None:
    flag = f"--shape {name}={','.join(map(str, given))}"
    if any(size < 1 for size in given):
        raise ModelError(f"{flag}: every size must be at least 1.")
    if declared is None:
        return
    pattern = ",".join("?" if size is None else str(size) for size in declared)
    if len(given) != len(declared):
        raise ModelError(
            f"{flag} has {len(given)} sizes, but that input has {len(declared)}: {pattern}. "
            "Give every size, the batch included."
        )
    for axis, (size, fixed) in enumerate(zip(given, declared, strict=True)):
        if fixed is not None and size != fixed:
            raise ModelError(
                f"{flag}: the model fixes axis {axis} at {fixed}. Keep to {pattern}, or save the model with the "
                "shape that you want."
            )
