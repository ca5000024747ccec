"""Calibration's memory and the reference executor's speed, as ratios: `python -m benchmarks.accuracy.resources`."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from PIL import Image

from benchmarks.accuracy.ours import quantized
from benchmarks.accuracy.stopwatch import seconds_of
from benchmarks.compile_speed import measure
from tests import zoo
from tests.graph.building import parse, random
from vaikit.frontends import read_model
from vaikit.ir.export import to_standard_onnx
from vaikit.reference import QuantizedExecutor

# A small model on large images, so that little else hides what the images take.
_SMALL_MODEL = """small (float[1, 3, 224, 224] image) => (float[1, 16, 28, 28] features) {
    wide = Conv <strides = [4, 4]> (image, first)
    active = Relu(wide)
    features = Conv <strides = [2, 2]> (active, second)
}"""
_TIMED_RUNS = 8


def _peak_gigabytes(folder: Path, count: int) -> float:
    command = ["-m", "vaikit", "quantize", folder / ".model.onnx", "--arch", "ZCU104", "-o", folder / ".quantized.onnx"]
    data = ["--calib", folder, "--preprocess", "tf", "--calib-limit", count]
    return measure(f"quantize with {count:,} images", *command, *data).gigabytes


def memory() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(parse(_SMALL_MODEL, first=random(16, 3, 4, 4), second=random(16, 16, 2, 2)), folder / ".model.onnx")
        pictures = [Image.fromarray(np.uint8(127 * (pixels + 1))) for pixels in zoo.images("ResNet50", 20)]
        for index in range(2000):
            pictures[index % len(pictures)].save(folder / f"{index}.jpg")
        few, many = (_peak_gigabytes(folder, count) for count in (200, 2000))
    print(f"Peak memory with 2,000 images is {many / few:.2f} times that with 200.")


def large_layer() -> None:
    """The whole compile of one Dense layer of 200 MB, with default flags."""
    text = "dense (float[1, 12500] x) => (float[1, 4000] y) { y = Gemm(x, weights, bias) }"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(parse(text, weights=random(12500, 4000) / 100, bias=random(4000)), model := folder / "dense.onnx")
        np.save(data := folder / "data.npy", random(32, 12500))
        command = ["-m", "vaikit", "compile", model, "--arch", "ZCU104", "--calib", data, "-o", folder / "out"]
        peak = measure("compile a Dense layer of 200 MB", *command).gigabytes
    print(f"Peak memory is {peak / 0.2:.1f} times the weights.")


def speed() -> None:
    """Each side has the threads that OMP_NUM_THREADS gives NumPy, or else all."""
    source, images = zoo.application("ResNet50"), zoo.images("ResNet50", 4)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", 0))
    session = onnxruntime.InferenceSession(to_standard_onnx(read_model(source)[0]).SerializeToString(), options)
    feeds = {session.get_inputs()[0].name: images[:1]}
    executor = QuantizedExecutor(quantized(source, images))
    theirs, ours = (
        min(seconds_of(run) for _ in range(_TIMED_RUNS))
        for run in (lambda: session.run(None, feeds), lambda: executor.run(feeds))
    )
    print(f"ResNet50: reference {ours:.3f} s, onnxruntime in float {theirs:.3f} s: {ours / theirs:.2f} times")


JOBS = {"memory": memory, "large-layer": large_layer, "speed": speed}

if __name__ == "__main__":
    for job in sys.argv[1:] or JOBS:
        JOBS[job]()
