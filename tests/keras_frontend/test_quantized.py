"""Models that a quantizer, a pruner or a clusterer has wrapped."""

import numpy as np
import pytest

from tests.keras_frontend.building import Case, assert_matches, build, samples, save
from tests.keras_frontend.files import functional, image_input, layer, write_h5
from tests.keras_frontend.running import run
from vaikit.frontends import read_model
from vaikit.ir.nodes import FIX_POINT, constant_of
from vaikit.qat.libraries import keras, tfmot

SLOW = pytest.mark.slow


def network(L, image):
    x = L.ReLU(6)(L.BatchNormalization()(L.Conv2D(4, 3, use_bias=False)(image)))
    x = L.Add()([x, L.DepthwiseConv2D(3, padding="same", activation="relu")(x)])
    x = L.Concatenate()([L.MaxPooling2D()(x), L.AveragePooling2D()(x)])
    return L.Dense(3, "softmax")(L.Flatten()(x))


def quantization_aware(model):
    return tfmot.quantization.keras.quantize_model(model)


def pruned(model):
    return tfmot.sparsity.keras.prune_low_magnitude(model, tfmot.sparsity.keras.ConstantSparsity(0.5, 0, frequency=1))


def clustered(model):
    return tfmot.clustering.keras.cluster_weights(model, 4, tfmot.clustering.keras.CentroidInitialization.LINEAR)


@pytest.mark.parametrize("form", ["h5", pytest.param("live", marks=SLOW)])
@pytest.mark.parametrize(
    "wrap", [quantization_aware, *(pytest.param(wrap, marks=SLOW) for wrap in (pruned, clustered))]
)
def test_tfmot_models(wrap, form, tmp_path):
    case = Case((8, 8, 2), network)
    model, inputs = wrap(build(case, 2)), samples(case.shapes)
    model.compile(keras.optimizers.legacy.SGD(1e-3), "mse", run_eagerly=True)
    model.fit(inputs[0], np.zeros((3, 3)), epochs=2, verbose=0, callbacks=[tfmot.sparsity.keras.UpdatePruningStep()])
    # A value on the edge between two steps may round either way.
    assert_matches(model, save(model, form, tmp_path), inputs, 1e-2 if wrap is quantization_aware else 1e-4)


def vitis_model(folder, bit_width=8):
    """As vai_q_tensorflow2 writes it: float weights, beside their positions."""
    quantizer = {"quantizer_params": {"bit_width": bit_width, "round_mode": 0}}
    settings = {"quantizable_weights": ["kernel"], "weight_quantizers": [quantizer]}
    activation = {"class_name": "Vitis>QuantizeAwareActivation", "config": {"activation": "relu"}}
    dense = layer("Dense", "dense", units=2, use_bias=False, activation=activation)
    config = functional(
        image_input(2),
        layer("Vitis>VitisQuantize", "quant_x", "x", quantizer={"config": {"bit_width": bit_width}}, mode="QCBEV"),
        layer("Vitis>QuantizeWrapper", "y", "quant_x", layer=dense, quantize_config={"config": settings}, mode="QCBEV"),
    )
    weights = {
        "quant_x": {"quant_x_pos": 5.0, "optimizer_step": -1},
        "y": {"kernel": np.array([[0.625, 0.875], [100, -0.3]]), "kernel_pos": 2.0, "post_activation_pos": 3.0},
    }
    return write_h5(folder / "m.h5", config, weights)


def test_vitis_positions_are_kept(tmp_path):
    model, notes = read_model(vitis_model(tmp_path))
    assert [(node.op_type, node.attributes.get_int("position")) for node in model.graph] == [
        (FIX_POINT, 5),
        ("Gemm", None),
        ("Relu", None),
        (FIX_POINT, 3),
    ]
    np.testing.assert_array_equal(constant_of(model.graph[1].inputs[1]), [[0.5, 1], [31.75, -0.25]])
    assert not notes


def test_vitis_widths_that_the_dpu_lacks_are_read_as_float(tmp_path):
    model, notes = read_model(vitis_model(tmp_path, bit_width=4))
    np.testing.assert_allclose(run(model, [np.array([[1, 0]])])[0], [[0.625, 0.875]])
    assert [note.level for note in notes] == ["warning"]
