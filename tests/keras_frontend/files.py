"""Keras files written by hand, so that tests can make old or damaged ones, and need no TensorFlow."""

import io
import json
import zipfile

import h5py
import numpy as np


def layer(kind, name, source=None, **settings):
    entry = {"class_name": kind, "name": name, "config": {"name": name, "trainable": True, **settings}}
    return {**entry, "inbound_nodes": [[[source, 0, 0, {}]]] if source else []}


def functional(*layers):
    config = {
        "name": "model",
        "layers": list(layers),
        "input_layers": [[layers[0]["name"], 0, 0]],
        "output_layers": [[layers[-1]["name"], 0, 0]],
    }
    return {"class_name": "Model", "config": config}


def image_input(*shape):
    return layer("InputLayer", "x", batch_input_shape=[None, *shape], dtype="float32")


def dense_model():
    """The description and weights of a model that doubles its three inputs."""
    config = functional(image_input(3), layer("Dense", "dense", "x", units=3, activation="linear", use_bias=False))
    return config, {"dense": {"kernel": 2 * np.eye(3, dtype=np.float32)}}


def write_h5(path, config, weights, version="2.2.4", backend="tensorflow"):
    with h5py.File(path, "w") as file:
        file.attrs.update(model_config=json.dumps(config).encode(), keras_version=version, backend=backend)
        group = file.create_group("model_weights")
        group.attrs["layer_names"] = [name.encode() for name in weights]
        for name, arrays in weights.items():
            own = group.create_group(name)
            own.attrs["weight_names"] = [f"{name}/{role}:0".encode() for role in arrays]
            for role, array in arrays.items():
                own[f"{name}/{role}:0"] = array
    return path


def write_archive(path, config, arrays, **other_members):
    """`arrays` go by their paths in the weights file."""
    weights = io.BytesIO()
    with h5py.File(weights, "w") as file:
        file.update(arrays)
    members = {
        "config.json": json.dumps(config),
        "metadata.json": json.dumps({"keras_version": "2.15.0"}),
        "model.weights.h5": weights.getvalue(),
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | other_members).items():
            archive.writestr(name, content)
    return path
