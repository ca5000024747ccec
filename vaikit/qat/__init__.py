"""This package offers quantization-aware training with the DPU's arithmetic, built on tensorflow-model-optimization.

from vaikit import qat

trainable = qat.prepare(model, calib=images)
trainable.compile(tf_keras.optimizers.Adam(1e-4), loss)
trainable.fit(...)
vaikit.compile(trainable, arch="ZCU104")
"""

import itertools
import os
from typing import Any

import numpy as np

from vaikit.compiler.options import named_or_given_preprocessing
from vaikit.data import open_samples
from vaikit.errors import ModelError
from vaikit.frontends import read_model
from vaikit.frontends.agreement import difference
from vaikit.frontends.explanations import explained
from vaikit.frontends.keras.network import leaves
from vaikit.ir.interface import interface_of
from vaikit.ir.ops import LEAKY_SLOPE
from vaikit.qat.assemble import float_model, rounding_model
from vaikit.qat.calibrated import take_calibration
from vaikit.qat.fusing import fuse
from vaikit.qat.libraries import keras, tfmot
from vaikit.qat.plan import plan_of

__all__ = ["load", "prepare"]

_CALIBRATION_SAMPLES = 512
_BATCH = 32


def prepare(model: Any, calib: Any, *, preprocess: Any = None) -> Any:
    """Returns a new tf_keras model that rounds as the DPU does, from a trained Keras 2 or Keras 3 model.

    Training starts from what calibration on the first samples of `calib` gives. `calib` and `preprocess` are as for
    `vaikit.compile`.
    """
    preprocessing = named_or_given_preprocessing(preprocess)
    plan = plan_of(model)
    fuse(plan)
    folded, units = float_model(plan)
    imported, _ = read_model(folded)
    interface = interface_of(imported)
    samples = open_samples(calib, interface, preprocessing=preprocessing, limit=_CALIBRATION_SAMPLES)
    calls = list(itertools.islice(samples, _BATCH))
    batch = [np.concatenate([feeds[port.name] for feeds in calls]) for port in interface.inputs]
    _check_same(model, folded, plan.as_inputs(batch))
    leaky = [unit for unit in units.values() if unit.slope]
    for unit in leaky:
        unit.slope = LEAKY_SLOPE
    take_calibration(read_model(float_model(plan)[0])[0] if leaky else imported, units, samples)
    return rounding_model(plan, batch)


def load(path: str | os.PathLike[str]) -> Any:
    """Loads a prepared model from its .h5 file, to train further. As with Keras's loader, the file must be trusted."""
    remedy = "Give the .h5 file of a prepared model."
    with explained(f"Keras cannot load {path}", remedy), tfmot.quantization.keras.quantize_scope():
        return keras.models.load_model(os.fspath(path))


def _check_same(model: Any, converted: Any, given: Any) -> None:
    with explained("The model fails on the calibration data", "Check its shape."):
        results = [leaves(each(given, training=False)) for each in (model, converted)]
    for name, *pair in zip(converted.output_names, *results, strict=True):
        expected, found = (np.asarray(result, np.float64) for result in pair)
        if difference(expected, found):
            raise ModelError(
                f"Rebuilt with tf_keras in float32, the model gives other values for its output {name!r}. The two "
                "generations of Keras differ in masks and in mixed precision: build it in float32 with tf_keras."
            )
