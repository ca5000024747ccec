"""Quantization-aware training with the DPU's arithmetic, built on tensorflow-model-optimization.

trainable = vaikit.qat.prepare(model, calib=images)
trainable.compile(tf_keras.optimizers.Adam(1e-4), loss)
trainable.fit(...)
vaikit.compile(trainable, arch="ZCU104")
"""

import os
from typing import Any

import numpy as np

from vaikit.errors import ModelError
from vaikit.frontends.keras.frameworks import first_line
from vaikit.frontends.keras.network import leaves
from vaikit.ir.interface import Interface, Port
from vaikit.qat.assemble import float_model, rounding_model
from vaikit.qat.equalize import equalize
from vaikit.qat.fusing import fuse
from vaikit.qat.libraries import keras, tfmot
from vaikit.qat.plan import Plan, plan_of
from vaikit.quantize import open_samples

__all__ = ["load", "prepare"]

_CALIBRATION_SAMPLES = 64
_TOLERANCE = 1e-3


def prepare(model: Any, calib: Any, *, preprocess: Any = None) -> Any:
    """A new tf_keras model that rounds as the DPU does, from a trained Keras 2 or Keras 3 model.

    The first samples of `calib` give the positions from which training starts. `calib` and `preprocess` are as for
    `vaikit.compile`.
    """
    plan = plan_of(model)
    batch = _first_samples(plan, calib, preprocess)
    fuse(plan)
    equalize(plan, batch)
    _check_same(model, plan, batch)
    return rounding_model(plan, batch)


def load(path: str | os.PathLike[str]) -> Any:
    """A prepared model from its .h5 file, to train further. As with Keras's loader, the file must be trusted."""
    try:
        with tfmot.quantization.keras.quantize_scope():
            return keras.models.load_model(os.fspath(path))
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(
            f"Keras cannot load {path}: {first_line(error)}. Give the .h5 file of a prepared model."
        ) from error


def _first_samples(plan: Plan, calib: Any, preprocess: Any) -> list[np.ndarray]:
    ports = tuple(
        Port(node.unit.name, node.unit.config["dtype"], (1, *node.unit.config["batch_shape"][1:]), batched=True)
        for node in plan.input_nodes
    )
    feeds = list(open_samples(calib, Interface(ports, ()), preprocessing=preprocess, limit=_CALIBRATION_SAMPLES))
    return [np.concatenate([feed[port.name] for feed in feeds]) for port in ports]


def _check_same(model: Any, plan: Plan, batch: list[np.ndarray]) -> None:
    given = plan.as_inputs(batch)
    converted = float_model(plan)
    try:
        results = [leaves(each(given, training=False)) for each in (model, converted)]
    except Exception as error:
        raise ModelError(f"The model fails on the calibration data: {first_line(error)}. Check its shape.") from error
    for name, *pair in zip(converted.output_names, *results, strict=True):
        expected, found = (np.asarray(result, np.float64) for result in pair)
        if found.shape != expected.shape or not np.abs(found - expected).max() <= _TOLERANCE * np.abs(expected).max():
            raise ModelError(
                f"Rebuilt with tf_keras in float32, the model gives other values for its output {name!r}. The two "
                "generations of Keras differ in masks and in mixed precision: build it in float32 with tf_keras."
            )
