"""Measures the CPU's share of `predict` beside onnxruntime's time for the whole float model.

    python -m benchmarks.frames MODEL.onnx DEPLOYMENT PICTURES [--size 640x480] [--opencv]

DEPLOYMENT is MODEL compiled with --task. Each picture is stretched to a camera's frame. The DPU costs nothing: it gives
back what the reference executor computed for that frame beforehand. Times are CPU times on one thread.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from vaikit import runtime, xmodel
from vaikit.deployment.executors import ReferenceDpu
from vaikit.runtime.data.folders import Folder

PICTURES, REPEATS = 8, 15


class FreeDpu:
    """It computes each subgraph's outputs once, and repeats them until they are forgotten."""

    cores = 1

    def __init__(self, path):
        self._reference, self.outputs = ReferenceDpu(xmodel.read_xmodel(path)), {}
        self.tensors = self._reference.tensors

    def run(self, subgraph, inputs):
        if subgraph not in self.outputs:
            self.outputs[subgraph] = {
                name: array.copy() for name, array in self._reference.run(subgraph, inputs).items()
            }
        return self.outputs[subgraph]


def milliseconds(function, *arguments, repeats, **options):
    function(*arguments, **options)
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function(*arguments, **options)
        times.append(time.process_time() - start)
    return statistics.median(times) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "deployment", "pictures"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--size", default="640x480")
    parser.add_argument("--opencv", action="store_true")
    arguments = parser.parse_args()

    manifest = runtime.read_manifest(arguments.deployment)
    dpu = FreeDpu(arguments.deployment / manifest["xmodel"])
    runner = runtime.Runner(arguments.deployment, manifest, dpu)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(arguments.model, options)

    ratios = []
    for path in Folder(arguments.pictures).picked(PICTURES):
        frame = np.asarray(Image.open(path).convert("RGB").resize([*map(int, arguments.size.split("x"))]))
        dpu.outputs.clear()
        ours = milliseconds(runner.predict, frame, repeats=REPEATS, opencv=arguments.opencv)
        whole = milliseconds(session.run, None, runner.read_inputs([path]), repeats=3)
        ratios.append(ours / whole)
        result = str(runner.predict(frame)).splitlines()[0]
        print(f"{path.name}: predict {ours:.2f} ms, float model {whole:.1f} ms, ratio {ratios[-1]:.4f}; {result}")
    print(f"Ratio: mean {np.mean(ratios):.4f}, median {np.median(ratios):.4f}, worst {max(ratios):.4f}")


if __name__ == "__main__":
    main()
