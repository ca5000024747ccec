"""A typed, read-only view of one quantized DPU subgraph, and the machine code made from it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from vaikit.ir.ops import DpuOp, Shape

CONSTANT_REGION, WORKSPACE_REGION, INPUT_REGION, OUTPUT_REGION = range(4)


@dataclass(frozen=True, eq=False)
class Tensor:
    """An int8 tensor that stands for its integers times 2**-position. A computed one has 1 on axis 0."""

    name: str
    shape: Shape
    position: int
    data: np.ndarray | None = field(default=None, repr=False)
    extra_bits: tuple[int, ...] = ()
    """In a full convolution's weights or bias, each output channel's position may be this much higher."""

    @property
    def reals(self) -> np.ndarray:
        assert self.data is not None
        return reals_of_constant(self.data, self.position, self.extra_bits)


def reals_of_constant(integers: np.ndarray, position: int, extra_bits: Sequence[int] = ()) -> np.ndarray:
    positions = np.reshape(extra_bits, (-1,) + (1,) * (integers.ndim - 1)) + position if extra_bits else position
    return np.asarray(integers * np.exp2(-positions).astype(np.float32))


@dataclass(frozen=True, eq=False)
class Step:
    name: str
    op: DpuOp
    inputs: tuple[Tensor, ...]
    output: Tensor
    layers: tuple[str, ...] = ()
    part_of: str = ""
    """The step is one of several that stand for the node of this name."""

    @property
    def node(self) -> str:
        return self.part_of or self.name

    @property
    def macs(self) -> int:
        return self.op.macs([tensor.shape for tensor in self.inputs])

    def shift_violations(self) -> list[str]:
        """Returns a sentence for each of the operator's shift limits that the positions break."""
        # Output channels with extra bits have shifts of their own.
        extras = itertools.zip_longest((0,), *(tensor.extra_bits for tensor in self.inputs), fillvalue=0)
        found = (
            limit.violation([x.position + bits for x, bits in zip(self.inputs, own, strict=True)], self.output.position)
            for _, *own in sorted(set(extras))
            for limit in self.op.shift_limits(len(self.inputs))
        )
        return [f"{self.name}: {sentence}" for sentence in found if sentence]


@dataclass(frozen=True, eq=False)
class DpuGraph:
    """One call of the DPU. Steps are in an order that can run, and tensors are told apart by identity."""

    name: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Address:
    region: int
    offset: int


@dataclass(frozen=True, eq=False)
class MachineCode:
    """A DpuGraph's program, with the memory that it needs."""

    code: bytes
    constants: bytes
    """The constant region, in the order that the code reads it."""
    region_sizes: dict[int, int]
    """Bytes in each region that is used."""
    addresses: dict[str, Address]
    """Where each input and output lies, dense, by tensor name."""
    step_of_instruction: tuple[int, ...]
    """For each instruction, the index of the step that it serves."""
