"""vaikit's side of the benchmarks."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from tests.shared_data import SHARED
from vaikit.arch import Target
from vaikit.compiler.passes import rewrite
from vaikit.data import open_samples
from vaikit.frontends import read_model
from vaikit.ir.interface import interface_of
from vaikit.partition import partition
from vaikit.quantize import effort_of, quantize
from vaikit.quantize.runs import chunks
from vaikit.reference import FloatExecutor, QuantizedExecutor

_B4096 = Target.from_fingerprint(0x101000056010407)


def quantized(source: Path, calibration: np.ndarray, effort: str = "default") -> ir.Model:
    model, _ = read_model(source)
    rewrite(model, _B4096)
    partition(model, _B4096)
    quantize(model, open_samples(calibration, interface_of(model)), effort=effort_of(effort, target=_B4096))
    return model


def outputs_of(executor: FloatExecutor, inputs: np.ndarray) -> np.ndarray:
    """For a model with one input and one output."""
    interface = interface_of(executor.model)
    runs = (executor.run_many(chunk) for chunk in chunks(executor, open_samples(inputs, interface)))
    return np.concatenate([np.asarray(results[interface.outputs[0].name])[:, 0] for results in runs])


def sqnr_db(exact: np.ndarray, found: np.ndarray) -> float:
    return float(10 * np.log10(np.square(exact, dtype=float).sum() / np.square(found - exact, dtype=float).sum()))


def gan_sqnr_db() -> tuple[float, float]:
    """AMD's quantization of the generator, and ours. AMD's file ends before the tanh and the crop, so it gets both."""
    source = SHARED / "models/public/gan_generator"
    calibration, inputs = np.random.default_rng(0).standard_normal((2, 128, 128), np.float32)
    exact = outputs_of(FloatExecutor(read_model(source)[0]), inputs)
    theirs = outputs_of(FloatExecutor(read_model(SHARED / "vendor/gan.quantized.h5")[0]), inputs)
    ours = outputs_of(QuantizedExecutor(quantized(source, calibration)), inputs)
    return sqnr_db(exact, np.tanh(theirs[:, 2:-2, 2:-2])), sqnr_db(exact, ours)
