"""Compile time and peak memory: ResNet50 beside tf2onnx, and how both grow with layers and with pixels.

Every figure is a whole command in a process of its own, start-up included.
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests import zoo

CALIBRATION_IMAGES = 32
MOST_GIGABYTES = 2
MOST_GROWTH = 12

# tf2onnx's command line cannot load a Keras 3 file, so this does what that would.
TF2ONNX = """
import sys, keras, tensorflow as tf, tf2onnx
model = keras.saving.load_model(sys.argv[1], compile=False)
signature = [tf.TensorSpec(model.input_shape)]
tf2onnx.convert.from_function(tf.function(model, signature), signature, opset=17, output_path=sys.argv[2])
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    gigabytes: float


def measure(title: str, *arguments: object) -> Cost:
    """Runs Python with these arguments, and prints the row."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        cost = Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{title} failed:\n{log.read()}")
    print(f"{title:<44}{cost.seconds:>9.1f}{cost.cpu_seconds:>9.1f}{cost.gigabytes:>9.2f}", flush=True)
    return cost


def measure_compile(title: str, model: Path, images: np.ndarray, folder: Path) -> Cost:
    np.save(folder / "calib.npy", images)
    flags = "--arch", "ZCU104", "--calib", folder / "calib.npy", "-o", folder / "out"
    return measure(f"compile {title}", "-m", "vaikit", "compile", model, *flags)


def measure_chain(layers: int, side: int, folder: Path) -> Cost:
    """3x3 convolutions with ReLU. Their widths vary, so that no layer's plan serves for the next."""
    random, nodes, weights, channels = np.random.default_rng(0), [], [], 3
    for index in range(layers):
        width = int(random.integers(16, 49))
        kernel = random.standard_normal((width, channels, 3, 3), np.float32) * np.float32((2 / 9 / channels) ** 0.5)
        weights.append(numpy_helper.from_array(kernel, f"w{index}"))
        nodes.append(helper.make_node("Conv", [f"x{index}", f"w{index}"], [f"c{index}"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{index}"], [f"x{index + 1}"]))
        channels = width
    source, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, depth, side, side))
        for name, depth in (("x0", 3), (f"x{layers}", channels))
    )
    graph = helper.make_graph(nodes, "chain", [source], [result], weights)
    onnx.save(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), folder / "chain.onnx"
    )
    images = random.standard_normal((8, 3, side, side), np.float32)
    return measure_compile(f"{layers} layers of {side}x{side}", folder / "chain.onnx", images, folder)


def main() -> None:
    # Built in a process of its own, since a child's peak memory starts from its parent's.
    subprocess.run([sys.executable, "-m", "tests.zoo", "ResNet50", "MobileNetV2"], check=True, capture_output=True)
    resnet = zoo.application("ResNet50")
    print(f"{'':<44}{'seconds':>9}{'CPU s':>9}{'peak GB':>9}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        converting = measure("tf2onnx ResNet50, conversion alone", "-c", TF2ONNX, resnet, folder / "converted.onnx")
        compiling, _ = (
            measure_compile(
                f"{net}, {CALIBRATION_IMAGES} images", zoo.application(net), zoo.images(net, CALIBRATION_IMAGES), folder
            )
            for net in ("ResNet50", "MobileNetV2")
        )
        inspecting = measure("inspect ResNet50", "-m", "vaikit", "inspect", resnet, "--arch", "ZCU104")
        measure("--help", "-m", "vaikit", "--help")
        shallow, deep = (measure_chain(layers, 32, folder) for layers in (50, 500))
        small, large = (measure_chain(10, side, folder) for side in (256, 810))
    goals = (
        ("ResNet50: compile over tf2onnx", compiling.seconds / converting.seconds, 1),
        ("ResNet50: inspect over compile", inspecting.seconds / compiling.seconds, 0.2),
        ("ResNet50: peak GB", compiling.gigabytes, MOST_GIGABYTES),
        ("Ten times the layers: time", deep.seconds / shallow.seconds, MOST_GROWTH),
        ("Ten times the pixels: time", large.seconds / small.seconds, MOST_GROWTH),
        ("Either of those: peak GB", max(deep.gigabytes, large.gigabytes), MOST_GIGABYTES),
    )
    print(f"\n{'':<44}{'found':>9}{'goal':>9}")
    for title, found, most in goals:
        print(f"{title:<44}{found:>9.2f}{most:>9}{'' if found <= most else '  MISSED'}")


if __name__ == "__main__":
    main()
