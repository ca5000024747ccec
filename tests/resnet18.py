"""The trained `timm/resnet18.a1_in1k` as NCHW ONNX, laid out as PyTorch exports it and cached under build/zoo/.

It takes 224x224 RGB images, scaled to 0..1 and normalised with ImageNet's mean and deviation, and gives 1000 logits.
"""

import os
from pathlib import Path

import onnx
from onnx import helper

from tests.zoo import CACHE


def resnet18() -> Path:
    """The weights are downloaded from the Hugging Face Hub the first time."""
    path = CACHE / "resnet18.onnx"
    if not path.exists():
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file

        model = _build(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = CACHE / f".resnet18.{os.getpid()}.onnx"
        onnx.save(model, unfinished)
        unfinished.replace(path)
    return path


def _build(weights) -> onnx.ModelProto:
    nodes = []

    def add(op_type, name, *inputs, **attributes):
        nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def convolve(x, conv, norm, stride):
        side = weights[f"{conv}.weight"].shape[-1]
        x = add("Conv", conv, x, f"{conv}.weight", kernel_shape=[side] * 2, strides=[stride] * 2, pads=[side // 2] * 4)
        statistics = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return add("BatchNormalization", norm, x, *statistics)

    x = add("Relu", "act1", convolve("image", "conv1", "bn1", 2))
    x = add("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = add("Relu", f"{block}.act1", convolve(x, f"{block}.conv1", f"{block}.bn1", 2 if shrinks else 1))
        y = convolve(y, f"{block}.conv2", f"{block}.bn2", 1)
        shortcut = convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
        x = add("Relu", f"{block}.act2", add("Add", f"{block}.add", y, shortcut))
    x = add("Flatten", "flatten", add("GlobalAveragePool", "global_pool", x))
    nodes.append(helper.make_node("Gemm", [x, "fc.weight", "fc.bias"], ["logits"], "fc", transB=1))

    read = {name for node in nodes for name in node.input}
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 1000])],
        [onnx.numpy_helper.from_array(weights[name], name) for name in sorted(read & weights.keys())],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
