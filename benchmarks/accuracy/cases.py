"""The benchmark's models and data, and Quark's runs on them. All of it is made once, under build/accuracy/."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.accuracy.datasets import CALIBRATION_PHOTOGRAPHS, HELD_OUT_PHOTOGRAPHS, crops, fashion
from tests.shared_data import SHARED

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / "build" / "accuracy"
ENVIRONMENT = CACHE / "quark-env"
NAMES = ("fashion_plain", "fashion_residual", "fashion_mobile", "wake_words", "resnet18")
WAKE_WORDS = SHARED / "models/public/mobilenet_wake_words.h5"

_IMAGENET_MEAN, _IMAGENET_STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]


@dataclass(frozen=True)
class Case:
    name: str
    source: Path
    """What vaikit reads."""
    onnx: Path
    """What Quark reads: the same model, with NCHW images."""
    data: Path
    """Holds `calibration`, `inputs` and perhaps `labels`."""


def prepare(name: str) -> Case:
    source = onnx = CACHE / f"{name}.onnx"
    data = CACHE / f"{name}.npz"
    _install_quark()
    if name == "resnet18":
        from tests.resnet18 import resnet18

        source = onnx = resnet18()
    elif name == "wake_words":
        source = WAKE_WORDS
        if not onnx.exists():
            _convert_keras(source, onnx)
    elif not onnx.exists():
        _in_environment("train", name, onnx)
    if not data.exists():
        np.savez(data, **_arrays(name))
    return Case(name, source, onnx, data)


def run_quark(case: Case, setting: str, *, again: bool = False) -> tuple[np.ndarray, float]:
    """The outputs on the held-out inputs, and the seconds that quantizing took."""
    result = CACHE / f"{case.name}.{setting}.npz"
    if again or not result.exists():
        _in_environment("quantize", setting, case.onnx, case.data, result)
    with np.load(result) as stored:
        return stored["outputs"], float(stored["seconds"])


def quantize_with_quark(setting: str, model: Path, data: Path, quantized: Path) -> None:
    _install_quark()
    _in_environment("write", setting, model, data, quantized)


def _arrays(name: str) -> dict[str, np.ndarray]:
    if name.startswith("fashion"):
        inputs, labels = fashion("t10k")
        return {"calibration": fashion("train")[0][:512], "inputs": inputs, "labels": labels}
    packages = next(ENVIRONMENT.glob("lib/python*/site-packages"))
    side, counts = (224, (48, 60)) if name == "resnet18" else (96, (120, 240))
    calibration, inputs = (
        crops(packages, names, count, side)
        for names, count in zip((CALIBRATION_PHOTOGRAPHS, HELD_OUT_PHOTOGRAPHS), counts, strict=True)
    )
    if name == "resnet18":
        calibration, inputs = ((images - _IMAGENET_MEAN) / _IMAGENET_STD for images in (calibration, inputs))
    return {"calibration": calibration, "inputs": inputs}


def _convert_keras(source: Path, onnx: Path) -> None:
    import tensorflow as tf
    import tf2onnx
    import tf_keras

    model = tf_keras.models.load_model(source, compile=False)
    signature = [tf.TensorSpec((1, *model.input_shape[1:]), name="image")]
    function = tf.function(lambda image: model(image, training=False))
    tf2onnx.convert.from_function(function, signature, opset=17, inputs_as_nchw=["image:0"], output_path=str(onnx))


def _install_quark() -> None:
    installed = ENVIRONMENT / "installed"
    if installed.exists():
        return
    subprocess.run([sys.executable, "-m", "venv", ENVIRONMENT], check=True)
    pip = [ENVIRONMENT / "bin/pip", "install", "--quiet"]
    # pip prefers the CPU build where its configuration offers one. The other brings gigabytes of CUDA.
    subprocess.run([*pip, "torch==2.13.0"], check=True)
    subprocess.run([*pip, "amd-quark==0.13", "onnxruntime==1.32.0", "pillow"], check=True)
    subprocess.run([*pip, "--no-deps", "scikit-image==0.26.0", "scikit-learn==1.9.1"], check=True)
    installed.touch()


def _in_environment(*arguments: object) -> None:
    """Quark writes files into its working folder, and builds its C++ operators with the environment's ninja."""
    path = os.pathsep.join([str(ENVIRONMENT / "bin"), os.environ["PATH"]])
    command = [ENVIRONMENT / "bin/python", "-m", "benchmarks.accuracy.quark_side", *map(str, arguments)]
    log = CACHE / "quark.log"
    with log.open("w") as file:
        environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
        if subprocess.run(command, cwd=CACHE, env=environment, stdout=file, stderr=file).returncode:
            raise SystemExit(f"The job {arguments[0]} {arguments[1]} failed. See {log}.")
