"""Quark's environment runs these: `train NAME MODEL`, and `write` or `quantize SETTING MODEL DATA RESULT`."""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.accuracy.stopwatch import seconds_of


def write(setting: str, model: Path, data: Path, quantized: Path) -> float:
    """Writes the quantized model, and returns the seconds that quantizing took."""
    import onnxruntime
    from quark.onnx import ModelQuantizer, QConfig

    arrays = np.load(data)
    name = onnxruntime.InferenceSession(model).get_inputs()[0].name

    class Reader:
        def __init__(self) -> None:
            self._feeds = ({name: image[None]} for image in arrays["calibration"])

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self._feeds, None)

    quantizer = ModelQuantizer(QConfig.get_default_config(setting))
    return seconds_of(lambda: quantizer.quantize_model(str(model), str(quantized), Reader()))


def quantize(setting: str, model: Path, data: Path, result: Path) -> None:
    """Stores the quantized model's outputs on the held-out inputs, and the time of quantizing alone."""
    import onnxruntime

    with tempfile.TemporaryDirectory() as folder:
        quantized = Path(folder, "quantized.onnx")
        seconds = write(setting, model, data, quantized)
        options = onnxruntime.SessionOptions()
        # The optimizer changes the results of QuantizeLinear and DequantizeLinear.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(quantized, options)
        name = session.get_inputs()[0].name
        outputs = np.concatenate([session.run(None, {name: image[None]})[0] for image in np.load(data)["inputs"]])
    np.savez(result, outputs=outputs, seconds=seconds)


if __name__ == "__main__":
    job, choice, *paths = sys.argv[1:]
    if job == "train":
        from benchmarks.accuracy.fashion import train

        train(choice, Path(paths[0]))
    else:
        {"write": write, "quantize": quantize}[job](choice, *map(Path, paths))
