"""Makes an archive of what a release stores. Run it by its path, from a checkout of that release:

PYTHONPATH=. python PATH/TO/record.py format_1.tar.xz
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

import vaikit
from tests.graph.building import random
from tests.ship import models
from vaikit.cli import main

DECODER = """net (float[N,8] x) => (float[N,8] y) {
    first = MatMul(x, w)
    y = Loop(steps, yes, first) <body = b (int64 i, bool c, float[N,8] state) => (bool d, float[N,8] next) {
        d = Identity(c)
        mixed = MatMul(state, w)
        next = Tanh(mixed)
    }>
}"""


def record() -> None:
    """Writes, for each case, its model, its deployment, some inputs and their outputs."""
    Path("twist.py").write_text("def twist(x):\n    return x[:, ::-1].copy()\n")
    loop = {"w": models.weights(8, 8, seed=1), "steps": np.array(3), "yes": np.array(True)}
    images, lengths = {"image": models.images(8)}, [(1, 4, 8), (1, 9, 8)]
    cases = {
        "classifier": (models.classifier, images, {"preprocess": "unit"}),
        "mixed": (models.mixed, models.mixed_inputs(8), {}),
        "approximate": (models.gated, {"image": models.images(1)}, {"approximate": True}),
        "kept_in_float": (models.classifier, images, {"cpu": ["head"]}),
        "lengths": (models.sequence, {"frames": random(3, 7, 8)}, {"shape": lengths, "pad": True}),
        "cpu_only": (models.cpu_only, {"x": random(3, 4)}, {"allow_cpu_only": True}),
        "bound": (models.custom, {"x": random(1, 8)}, {"bind": {"twist": "twist.py:twist"}}),
        "stateful": (models.accumulator, {"x": random(1, 8)}, {}),
        "loop": (lambda path: models.write(path, DECODER, **loop), {"x": random(3, 8)}, {}),
    }
    for name, (write, inputs, flags) in cases.items():
        folder = vaikit.compile(write(Path(f"{name}.onnx")), "ZCU104", output=name, calib=inputs, **flags).folder
        np.savez(f"{name}.in.npz", **inputs)
        for executor in ("sim", "float"):
            np.savez(f"{name}.{executor}.npz", **vaikit.load(folder, executor).run(inputs))
    for name, flags in (("mixed", []), ("kept_in_float", ["--cpu", "head"]), ("approximate", ["--approximate"])):
        words = [f"{name}.onnx", "--arch", "ZCU104", "--calib", f"{name}.in.npz", "-o", f"{name}.quantized.onnx"]
        main(["quantize", *words, *flags], standalone_mode=False)


def anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    return None if "__pycache__" in entry.name else entry.replace(mtime=0, uname="", gname="", uid=0, gid=0, deep=False)


if __name__ == "__main__":
    with tarfile.open(sys.argv[1], "w:xz") as archive, tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        record()
        archive.add(".", filter=anonymous)
