"""Resolves the shapes of a model's inputs from the file and --shape, and finds which axis counts samples."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from vaikit.errors import ModelError
from vaikit.frontends.options import Dims, ReadOptions, resolve_shapes
from vaikit.ir.analysis.facts import Fact, static_only

BATCH = "batch"
_NAMES_A_LENGTH = re.compile("seq|time|length|frame|token", re.IGNORECASE)


@dataclass(frozen=True)
class DeclaredInput:
    source: ir.Value
    """This is the file's own value."""
    dtype: ir.DataType
    dims: Dims | None
    batch_axis: int | None
    """This axis counts samples, where the file leaves its size open."""

    @property
    def name(self) -> str:
        return str(self.source.name)

    def shape(self, *, open_batch: bool) -> ir.Shape | None:
        """Exporters reuse names for sizes that differ, so each unknown size gets its own."""
        if self.dims is None:
            return None
        return ir.Shape(
            BATCH if open_batch and axis == self.batch_axis else f"{self.name}:{axis}" if size is None else size
            for axis, size in enumerate(self.dims)
        )


def resolve_inputs(declared: Mapping[ir.Value, Fact], options: ReadOptions) -> list[DeclaredInput]:
    resolved = resolve_shapes({str(value.name): static_only(fact.dims) for value, fact in declared.items()}, options)
    given = {value: resolved[str(value.name)] for value in declared if {value.name, ""} & options.shapes.keys()}
    shared = _named_sizes([(declared[value], dims) for value, dims in given.items()])
    only_vectors = all(len(fact.dims or ()) < 2 for fact in declared.values())
    inputs = []
    for value, fact in declared.items():
        if not isinstance(fact.type, ir.TensorType):
            raise ModelError(f"Input {value.name!r} is not a tensor. Start after it, with --inputs TENSOR.")
        batch_axis, dims = _batch_axis(fact, only_vectors), given.get(value)
        if dims is None and fact.dims is not None:
            dims = tuple(
                size if isinstance(size, int) else shared.get(size or "", 1 if axis == batch_axis else None)
                for axis, size in enumerate(fact.dims)
            )
        inputs.append(DeclaredInput(value, fact.type.dtype, dims, batch_axis if dims else None))
    return inputs


def _named_sizes(inputs: Sequence[tuple[Fact, Dims | None]]) -> dict[str, int]:
    """Returns what the file's names for sizes stand for, so that the shape of token ids holds for their mask too."""
    pairs = {
        (name, size)
        for stated, dims in inputs
        for name, size in zip(stated.dims or (), dims or (), strict=False)
        if isinstance(name, str) and (stated.dims or ()).count(name) == 1
    }
    uses = Counter(name for name, _ in pairs)
    return {name: size for name, size in pairs if uses[name] == 1 and size is not None}


def _batch_axis(stated: Fact, only_vectors: bool) -> int | None:
    """Picks an axis that is called a batch, or else axis 0 unless its name or its being alone shows a length."""
    if stated.dims is None:
        return 0
    unknown = {axis: size or "" for axis, size in enumerate(stated.dims) if not isinstance(size, int)}
    is_batch = 0 in unknown and not only_vectors and not _NAMES_A_LENGTH.search(unknown[0])
    return next((axis for axis, name in unknown.items() if BATCH in name.lower()), 0 if is_batch else None)
