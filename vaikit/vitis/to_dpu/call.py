"""Presents one fixed-point XIR operator to the function that turns it into vaikit's steps."""

from collections.abc import Callable
from dataclasses import dataclass

from vaikit import xmodel
from vaikit.ir import ops
from vaikit.ir.dpu_graph import Tensor
from vaikit.ir.ops import Shape
from vaikit.vitis.to_dpu.steps import StepBuilder
from vaikit.xmodel.conventions import UnsupportedFormError


@dataclass(frozen=True)
class DpuCall:
    """This holds an operator, with the tensors of its arguments."""

    op: xmodel.Op
    arguments: dict[str, list[Tensor]]
    steps: StepBuilder

    @property
    def shape(self) -> Shape:
        return _image_shape(self.op.output.shape)

    @property
    def position(self) -> int:
        return int(self.op.output.get("fix_point"))

    @property
    def source(self) -> Tensor:
        (tensor,) = self.arguments["input"]
        if tensor.data is not None:
            raise UnsupportedFormError("its input is a constant")
        return tensor

    def image(self) -> Tensor:
        return self.steps.reshaped(self.source, _image_shape(self.source.shape))

    def images(self) -> list[Tensor]:
        return [self.steps.reshaped(tensor, _image_shape(tensor.shape)) for tensor in self.arguments["input"]]

    def image_axis(self, axis: int) -> int:
        rank = len(self.arguments["input"][0].shape)
        if axis % rank == 0:
            raise UnsupportedFormError("it works along the batch axis")
        return axis % rank + 4 - rank

    def add(self, op: ops.DpuOp, *inputs: Tensor) -> Tensor:
        return self.steps.add(op, inputs or [self.image()], self.position)


Reader = Callable[[DpuCall], Tensor]


def _image_shape(shape: Shape) -> Shape:
    if len(shape) > 4:
        raise UnsupportedFormError(f"it works on {len(shape)} axes")
    return (1,) * (4 - len(shape)) + tuple(shape)
