"""Gets an ONNX file and its weights into memory, within the limits and from its own folder only."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from vaikit.errors import ModelError
from vaikit.frontends.explanations import NONSENSE, explained
from vaikit.ir.limits import check_nesting, check_node_count, check_tensor_size, check_weight_bytes

# What onnx, onnx-ir and the conversions raise for a file that parses but makes no sense.
MALFORMED = (*NONSENSE, AssertionError, NotImplementedError, ir.serde.SerdeError, onnx.checker.ValidationError)


def load_proto(path: Path) -> onnx.ModelProto:
    """`detect_format` has opened the file, and checked its size."""
    with explained(f"{path} is cut short or damaged", "Copy or download it again.", (DecodeError, OSError)):
        proto = onnx.ModelProto.FromString(path.read_bytes())
    _NodeCounter(proto).count(proto.graph.node, 0)
    return proto


class _NodeCounter:
    """Counts nodes as they will be once functions are inlined, without inlining any."""

    def __init__(self, proto: onnx.ModelProto) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in proto.functions}
        self._sizes: dict[tuple[str, str, str], int] = {}

    def count(self, nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        check_nesting(depth)
        total = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in self._functions and key not in self._sizes:
                self._sizes[key] = self.count(self._functions[key].node, depth + 1)
            bodies = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
            total += 1 + self._sizes.get(key, 0) + sum(self.count(body.node, depth + 1) for body in bodies)
            check_node_count(total)
        return total


def source_model(proto: onnx.ModelProto) -> ir.Model:
    """Returns the file's own graph, in an order that can run."""
    if not proto.graph.output:
        raise ValueError("it has no outputs")
    if proto.ir_version >= 3 and not proto.opset_import:
        raise ValueError("it names no opset, so it may be cut short")
    if proto.graph.sparse_initializer:
        raise ModelError("The model has sparse weights, which vaikit does not read. Export it with dense ones.")
    model = ir.serde.deserialize_model(proto)
    model.graph.sort()  # The sort is stable, so a graph that is in order stays as it is.
    for function in model.functions.values():
        function.sort()
    return model


class Weights:
    """Reads one model's tensors, each once."""

    def __init__(self, model_path: Path) -> None:
        self._model_path = model_path
        self._total = 0
        self.read: Callable[..., np.ndarray] = functools.cache(self._load)

    def _load(self, tensor: ir.TensorProtocol) -> np.ndarray:
        shape = tensor.shape.numpy()
        check_tensor_size(f"Weight {tensor.name!r}", shape)
        if tensor.dtype == ir.DataType.STRING:
            return tensor.numpy()
        size = math.ceil(math.prod(shape) * tensor.dtype.itemsize)
        self._total += size
        check_weight_bytes(self._total)
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor.numpy()
        content = self._external_bytes(os.fspath(tensor.location), tensor.offset or 0, size)
        return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=tensor.dtype, dims=shape, raw_data=content))

    def _external_bytes(self, location: str, offset: int, size: int) -> bytes:
        folder = self._model_path.parent
        path = Path(os.path.realpath(folder / location.replace("\\", "/")))
        # Download caches keep both a model and its weights as links into one other folder.
        homes = (folder.resolve(), self._model_path.resolve().parent)
        if not any(path.is_relative_to(home) for home in homes):
            raise ModelError(
                f"{self._model_path} takes weights from {location!r}, which is outside its folder. "
                "Save the model again with its external data beside it."
            )
        if not path.is_file():
            raise ModelError(f"{self._model_path} keeps its weights in {location!r}. Copy that file into {folder}.")
        with explained(f"Cannot read {path}", "Check its permissions.", (OSError,)), path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise ModelError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
            if not 0 <= offset <= path.stat().st_size - size:
                raise ModelError(f"{path}, which holds the model's weights, is cut short. Copy it again.")
            file.seek(offset)
            return file.read(size)
