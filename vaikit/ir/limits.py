"""vaikit reads models up to these limits. A file beyond them is refused before it costs time or memory."""

import math
from collections.abc import Iterable
from pathlib import Path

from vaikit.errors import ModelError

# Protobuf, which holds every graph that vaikit writes, stops at 2 GiB.
MAX_FILE_BYTES = 2**31 - 1
MAX_WEIGHT_BYTES = 2**31 - 1
MAX_NODES = 200_000
MAX_NESTING = 24
MAX_TENSOR_ELEMENTS = 2**29
MAX_RANK = 32


def check_file_size(path: Path) -> None:
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise ModelError(
            f"{path} is {size / 2**30:.1f} GiB, and vaikit reads files of up to 2 GiB. "
            "Save the model without its optimizer, or split it."
        )


def check_weight_bytes(total: int) -> None:
    if total > MAX_WEIGHT_BYTES:
        raise ModelError(
            f"The model's weights take {total / 2**30:.1f} GiB or more, and vaikit's limit is 2 GiB. Split the model."
        )


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ModelError(
            f"The model has more than {MAX_NODES:,} nodes, which is vaikit's limit. "
            "Save it with its loops not unrolled, or split it."
        )


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ModelError(
            f"The model nests models, functions or loops more than {MAX_NESTING} deep, which is vaikit's limit. "
            "Flatten it, and check that no part contains itself."
        )


def check_tensor_size(what: str, shape: Iterable[int | None]) -> None:
    """`what` starts the message, as in "Weight 'kernel'". Unknown dimensions count as 1."""
    sizes = [1 if size is None else int(size) for size in shape]
    if len(sizes) > MAX_RANK:
        raise ModelError(f"{what} has {len(sizes)} axes, and vaikit's limit is {MAX_RANK}. The file may be damaged.")
    if any(size < 0 for size in sizes):
        raise ModelError(f"{what} has the impossible shape {sizes}. The file is damaged: save the model again.")
    if math.prod(max(size, 1) for size in sizes) > MAX_TENSOR_ELEMENTS:
        raise ModelError(
            f"{what} has the shape {sizes}, and vaikit's limit is {MAX_TENSOR_ELEMENTS:,} values in one tensor. "
            "Use a smaller shape, or split the model."
        )
