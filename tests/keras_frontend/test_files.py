"""Files as users keep them, files from old versions of Keras, and files that are damaged or reach outside."""

import base64
import itertools
import marshal
import os
import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest

from tests.keras_frontend.building import keras_of, predict, randomize, samples
from tests.keras_frontend.files import dense_model, functional, image_input, layer, write_archive, write_h5
from tests.keras_frontend.running import assert_close, run
from vaikit.errors import ModelError
from vaikit.frontends import ReadOptions, read_model

ONES = [np.ones((1, 3), np.float32)]
KERNEL = "model_weights/dense/dense/kernel:0"


@pytest.fixture
def h5(tmp_path):
    return write_h5(tmp_path / "model.h5", *dense_model())


@pytest.fixture
def archive(tmp_path):
    return write_archive(tmp_path / "model.keras", dense_model()[0], {"layers/dense/vars/0": 2 * np.eye(3)})


def assert_doubles(path):
    np.testing.assert_array_equal(run(read_model(path)[0], ONES)[0], 2)


def assert_refused(path, message, **options):
    with pytest.raises(ModelError, match=message):
        read_model(path, ReadOptions(**options))


@pytest.mark.parametrize("name", ["модель 模型.H5", "model.keras", "model.hdf5", "model"])
def test_the_name_of_a_file_does_not_matter(name, h5, archive, tmp_path):
    (tmp_path / "moved").mkdir()
    for path in (h5, archive):
        assert_doubles(path.replace(tmp_path / "moved" / name))


def test_an_archive_whose_weights_start_where_hdf5_looks_for_a_header(archive):
    config = dense_model()[0]
    config["padding"] = ""
    arrays = {"layers/dense/vars/0": 2 * np.eye(3)}
    config["padding"] = " " * (4096 - write_archive(archive, config, arrays).read_bytes().index(b"\x89HDF"))
    assert h5py.is_hdf5(write_archive(archive, config, arrays))
    assert_doubles(archive)


def test_an_unzipped_archive(archive, tmp_path):
    with zipfile.ZipFile(archive) as packed:
        packed.extractall(tmp_path / "folder")
    assert_doubles(tmp_path / "folder")


@pytest.mark.parametrize("folder", ["layers\\dense", "_layer_checkpoint_dependencies/dense"])
def test_archives_from_windows_and_from_keras_2_13(folder, tmp_path):
    assert_doubles(write_archive(tmp_path / "m.keras", dense_model()[0], {f"{folder}/vars/0": 2 * np.eye(3)}))


def test_a_sequential_from_before_keras_2_2_3(tmp_path):
    dense = layer("Dense", "dense", units=3, use_bias=False, batch_input_shape=[None, 3])
    assert_doubles(write_h5(tmp_path / "m.h5", {"class_name": "Sequential", "config": [dense]}, dense_model()[1]))


@pytest.mark.parametrize(("version", "mean"), [("2.15.0", 4), ("3.3.3", 2), ("3.4.1", 4)])
def test_a_sum_treats_masks_as_the_keras_that_saved_it(version, mean, tmp_path):
    config = functional(
        image_input(2, 1),
        layer("Masking", "masked", "x", mask_value=0),
        layer("Add", "sum") | {"inbound_nodes": [[["masked", 0, 0, {}], ["masked", 0, 0, {}]]]},
        layer("GlobalAveragePooling1D", "mean", "sum"),
    )
    model, _ = read_model(write_h5(tmp_path / "m.h5", config, {}, version))
    assert run(model, [np.array([[[2], [0]]])])[0] == mean


def test_a_long_list_of_names_in_several_attributes(h5):
    with h5py.File(h5, "r+") as file:
        del file["model_weights"].attrs["layer_names"]
        file["model_weights"].attrs.update(layer_names0=[b"unused"], layer_names1=[b"dense"])
    assert_doubles(h5)


def test_reading_imports_no_tensorflow(h5):
    code = "import sys, vaikit.frontends as f; f.read_model(sys.argv[1]); sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, h5], check=False).returncode == 0


def test_a_very_long_chain(tmp_path):
    names = ["x", *(f"relu{index}" for index in range(1500))]
    chain = [layer("ReLU", name, source) for source, name in itertools.pairwise(names)]
    assert len(read_model(write_h5(tmp_path / "m.h5", functional(image_input(3), *chain), {}))[0].graph) == 1500


def node_layer(op, source, constants, **attributes):
    """As TensorFlow 2.0 to 2.3 stored an operation between layers."""
    inputs = [source, *(f"{op}/{index}" for index in constants)]
    node = {"name": op, "op": op, "input": inputs, "attr": {"T": {"type": "DT_FLOAT"}, **attributes}}
    return layer("TensorFlowOpLayer", f"op_{op}", source, dtype="float32", node_def=node, constants=constants)


def test_tensorflow_nodes_between_layers(tmp_path):
    index = {"type": "DT_INT32"}
    masks = {"begin_mask": {"i": "3"}, "end_mask": {"i": "3"}, "shrink_axis_mask": {"i": "4"}}
    config = functional(
        image_input(4, 3, 2),
        node_layer("Mul", "x", {"1": 0.5}),
        node_layer("Transpose", "op_Mul", {"1": [0, 2, 1, 3]}, Tperm=index),
        node_layer(
            "StridedSlice", "op_Transpose", {"1": [0, 0, 1], "2": [0, 0, 2], "3": [1, 1, 1]}, Index=index, **masks
        ),
        node_layer("Mean", "op_StridedSlice", {"1": 1}, Tidx=index, keep_dims={"b": True}),
        node_layer("Cumsum", "op_Mean", {"1": 2}, Tidx=index, exclusive={"b": False}, reverse={"b": True}),
    )
    inputs = samples([(4, 3, 2)])
    expected = (inputs[0] * 0.5)[:, 1].mean(1, keepdims=True)[..., ::-1].cumsum(2)[..., ::-1]
    assert_close(run(read_model(write_h5(tmp_path / "m.h5", config, {}))[0], inputs)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_cudnn_layers_give_what_keras_converts_them_to(kind, tmp_path):
    keras = keras_of(2)
    cudnn = getattr(keras.src.layers.rnn, f"cudnn_{kind.lower()}")
    saved = keras.Sequential([keras.Input((5, 4)), getattr(cudnn, f"CuDNN{kind}")(3)])
    randomize(saved).save(tmp_path / "m.h5")
    converted = keras.Sequential([keras.Input((5, 4)), getattr(keras.layers, kind)(3)])
    converted.load_weights(tmp_path / "m.h5")
    inputs = samples([(5, 4)])
    assert_close(run(read_model(tmp_path / "m.h5")[0], inputs)[0], predict(converted, inputs)[0])


def test_files_that_hold_no_usable_model(h5, archive, tmp_path):
    config, weights = dense_model()
    assert_refused(write_h5(tmp_path / "old.h5", config, weights, version="1.2.2"), "Keras 1.2.2.*save it again")
    assert_refused(write_h5(tmp_path / "theano.h5", config, weights, backend="theano"), "Theano")
    assert_refused(write_h5(tmp_path / "bare.h5", config, {}), "'dense'.*only 0 of its weights")
    diverged = {"dense": {"kernel": np.full((3, 3), np.nan)}}
    assert_refused(write_h5(tmp_path / "nan.h5", config, diverged), "NaN.*diverged")
    for path in (h5, archive):
        (tmp_path / "cut").write_bytes(path.read_bytes()[:-200])
        assert_refused(tmp_path / "cut", "cut short or damaged")
    with h5py.File(h5, "r+") as file:
        del file.attrs["model_config"]
    assert_refused(h5, "only weights.*load_weights")
    with h5py.File(h5, "w") as file:
        file["images"] = np.zeros(3)
    assert_refused(h5, "holds no Keras model")


def test_a_heap_that_would_hang_the_hdf5_library(h5):
    content = bytearray(h5.read_bytes())
    first_entry = content.index(b"GCOL") + 16
    content[first_entry : first_entry + 16] = bytes(16)
    h5.write_bytes(content)
    assert_refused(h5, "damaged.*heap")


def test_a_setting_that_vaikit_does_not_know_is_never_ignored(tmp_path):
    config, weights = dense_model()
    config["config"]["layers"][1]["config"]["future_gain"] = 2
    assert_refused(write_h5(tmp_path / "m.h5", config, weights), "'dense'.*does not know its setting 'future_gain'")


def test_limits(tmp_path):
    assert_refused(write_h5(tmp_path / "m.h5", functional(image_input(10**6, 10**6)), {}), "limit")
    enlarged = functional(image_input(8, 8, 1), layer("UpSampling2D", "up", "x", size=[10**5, 10**5]))
    assert_refused(write_h5(tmp_path / "m.h5", enlarged, {}), "'up'.*limit")
    nested = dense_model()[0]
    for _ in range(30):
        nested = functional(image_input(3), {**layer("Model", "inner", "x"), "config": nested["config"]})
    assert_refused(write_h5(tmp_path / "m.h5", nested, {}), "deep.*limit")
    circle = functional(image_input(3), layer("ReLU", "a", "b"), layer("ReLU", "b", "a"))
    assert_refused(write_h5(tmp_path / "m.h5", circle, {}), "its own output")


@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual", "unwritten"])
def test_weights_that_are_not_in_the_file_are_refused(way, h5, tmp_path):
    other = str(write_h5(tmp_path / "other.h5", *dense_model()))
    with h5py.File(h5, "r+") as file:
        del file[KERNEL]
        if way == "link":
            file[KERNEL] = h5py.ExternalLink(other, KERNEL)
        elif way == "soft link":
            file["elsewhere"] = h5py.ExternalLink(other, KERNEL)
            file[KERNEL] = h5py.SoftLink("/elsewhere")
        elif way == "storage":
            file.create_dataset(KERNEL, (3, 3), "f4", external=[(other, 0, 36)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((3, 3), "f4")
            layout[:] = h5py.VirtualSource(other, KERNEL, (3, 3))
            file.create_virtual_dataset(KERNEL, layout)
        else:
            file.create_dataset(KERNEL, (20_000, 20_000), "f4")
    assert_refused(h5, "not written in full" if way == "unwritten" else "does not follow")


def test_an_archive_cannot_choose_where_it_is_unpacked(tmp_path):
    members = {str(tmp_path / "absolute"): "x", os.path.relpath(tmp_path / "relative", "/tmp/unpacked"): "x"}
    assert_doubles(write_archive(tmp_path / "m", dense_model()[0], {"layers/dense/vars/0": 2 * np.eye(3)}, **members))
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def bytecode(marker):
    function = eval(f"lambda x: (open({str(marker)!r}, 'w').close(), x)[1]")
    return [base64.encodebytes(marshal.dumps(function.__code__)).decode(), None, None]


@pytest.mark.parametrize("place", ["layer", "wrapped", "cell", "activation", "function", "operation"])
def test_no_file_runs_code_unless_it_is_trusted(place, tmp_path):
    marker = tmp_path / "ran"
    stored = {"function": bytecode(marker), "function_type": "lambda"}
    inner = layer("Lambda", "inner", **stored)
    named = {"class_name": "function", "module": "os", "config": "mkdir", "registered_name": "mkdir"}
    entry = {
        "layer": layer("Lambda", "y", "x", **stored),
        "wrapped": layer("TimeDistributed", "y", "x", layer=inner),
        "cell": layer("RNN", "y", "x", cell=inner),
        "activation": layer("Activation", "y", "x", activation=inner),
        "function": layer("Lambda", "y", "x", function=named, arguments={"path": str(marker)}),
        "operation": layer("TFOpLambda", "y", "x", function="io.write_file"),
    }[place]
    assert_refused(write_h5(tmp_path / "m.h5", functional(image_input(2, 3), entry), {}), "'y'")
    assert not marker.exists()


def test_bytecode_from_another_python_is_not_run_even_if_trusted(tmp_path):
    python_3_7 = b"\xe3" + bytes([1, 0, 0, 0] * 4 + [67, 0, 0, 0]) + b"s\x04\x00\x00\x00|\x00S\x00"
    entry = layer("Lambda", "y", "x", function=[base64.encodebytes(python_3_7).decode(), None, None])
    path = write_h5(tmp_path / "m.h5", functional(image_input(3), entry), {})
    assert_refused(path, "another Python.*--bind y=", trust=True)


def test_a_faulty_file_of_custom_layers_is_named(h5, tmp_path):
    (tmp_path / "own.py").write_text("raise KeyError('oops')")
    assert_refused(h5, "own.py.*fails to load.*oops", custom_layers=tmp_path / "own.py")
    assert_refused(h5, "missing.py", custom_layers=tmp_path / "missing.py")


def test_a_class_that_only_shares_its_name_with_one_of_keras(tmp_path):
    config = functional(image_input(3), layer("LayerNormalization", "norm", "x"))
    path = write_h5(tmp_path / "m.h5", config, {"norm": {"gamma": np.ones(3), "beta": np.ones(3)}})
    assert_refused(path, "'norm'.*custom layer.*--custom-layers")


def test_a_file_in_which_keras_lost_the_operands_of_einsum(tmp_path):
    einsum = layer("TFOpLambda", "y", function="einsum") | {"inbound_nodes": [["_CONSTANT_VALUE", -1, "ij->ji", {}]]}
    assert_refused(write_h5(tmp_path / "m.h5", functional(image_input(3), einsum), {}), "without its operands")


@pytest.mark.parametrize("function", ["__operators__.eq", "__operators__.ne"])
def test_a_file_in_which_keras_lost_an_operand_of_a_comparison(function, tmp_path):
    comparison = layer("TFOpLambda", "y", function=function) | {"inbound_nodes": [["x", 0, 0, {}]]}
    assert_refused(write_h5(tmp_path / "m.h5", functional(image_input(3), comparison), {}), "second operand.*tf.equal")
