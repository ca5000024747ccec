"""Calibration's memory and the reference executor's speed, as ratios: `python -m benchmarks.accuracy.resources`."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from benchmarks.accuracy.ours import quantized
from benchmarks.accuracy.stopwatch import seconds_of
from tests import zoo
from vaikit.frontends import read_model
from vaikit.ir.export import to_standard_onnx
from vaikit.reference import QuantizedExecutor

_MEMORY_MODEL = "MobileNetV3Small"
_TIMED_RUNS = 8


def _peak_megabytes(folder: Path, count: int) -> float:
    command = [Path(sys.executable).with_name("vaikit"), "quantize", zoo.application(_MEMORY_MODEL), "--arch", "ZCU104"]
    data = ["--calib", folder, "--preprocess", "raw", "--calib-limit", str(count), "-o", folder / ".quantized.onnx"]
    process = subprocess.Popen([*command, *data], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("vaikit quantize failed.")
    return usage.ru_maxrss / 1024


def memory() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pictures = [Image.fromarray(pixels.astype(np.uint8)) for pixels in zoo.images(_MEMORY_MODEL, 20)]
        for index in range(2000):
            pictures[index % len(pictures)].save(folder / f"{index}.jpg")
        few, many = (_peak_megabytes(folder, count) for count in (200, 2000))
    print(f"{_MEMORY_MODEL}: {few:.0f} MB with 200 images and {many:.0f} MB with 2,000: {many / few:.2f} times")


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
    print(
        f"ResNet50: reference {ours * 1e3:.0f} ms, onnxruntime in float {theirs * 1e3:.0f} ms: {ours / theirs:.2f} times"
    )


if __name__ == "__main__":
    memory()
    speed()
