"""Damaged Keras files give a model or a ModelError, and nothing else."""

import copy
import json
import random
import zipfile

import h5py
import pytest

from tests.keras_frontend.building import Case, build, save
from tests.keras_frontend.layer_cases import WORDS, embed
from vaikit.errors import ModelError
from vaikit.frontends import read_model
from vaikit.frontends.keras import traced_fallback

ODD_VALUES = (
    None,
    True,
    0,
    -1,
    3,
    2**31,
    10**30,
    0.5,
    float("nan"),
    "",
    "same",
    "x",
    [],
    [0],
    [[1, 2]],
    [-1, 10**9],
    {},
)
SLOW = pytest.mark.slow


def network(L, image, words):
    x = L.ReLU(6)(L.BatchNormalization()(L.SeparableConv2D(4, 3, 2, "same")(L.ZeroPadding2D()(image))))
    x = L.Concatenate()([L.UpSampling2D()(x), L.Conv2DTranspose(4, 2, 2)(x)])
    x = L.Reshape((-1, 8))(L.AveragePooling2D(2)(L.Cropping2D(1)(x))) * 2
    y = L.Bidirectional(L.SimpleRNN(4, return_sequences=True, unroll=True))(embed(L, words))
    y = L.LayerNormalization()(L.MultiHeadAttention(2, 2)(x[:, 1:], y))
    return L.Dot(1)([L.TimeDistributed(L.Dense(3))(y), y])


@pytest.fixture(scope="module", params=[(2, "h5"), (3, "keras")], ids=str)
def original(request, tmp_path_factory):
    generation, form = request.param
    return save(build(Case([(6, 6, 2), WORDS], network), generation), form, tmp_path_factory.mktemp("fuzz"))


def places(item):
    for key in range(len(item)) if isinstance(item, list) else item if isinstance(item, dict) else ():
        if not str(key).endswith("initializer"):
            yield item, key
            yield from places(item[key])


def damaged_description(config, chance):
    config = copy.deepcopy(config)
    everywhere = list(places(config))
    (parent, key), (other, other_key) = chance.sample(everywhere, 2)
    way = chance.random()
    if way < 0.15:
        del parent[key]
    else:
        parent[key] = copy.deepcopy(other[other_key]) if way < 0.3 else chance.choice(ODD_VALUES)
    return json.dumps(config)


def write_with_damaged_description(original, path, chance):
    if original.suffix == ".h5":
        path.write_bytes(original.read_bytes())
        with h5py.File(path, "r+") as file:
            file.attrs["model_config"] = damaged_description(json.loads(file.attrs["model_config"]), chance)
    else:
        rewrite_member(original, path, "config.json", lambda text: damaged_description(json.loads(text), chance))


def write_with_damaged_bytes(original, path, chance):
    def damage(content):
        changed = bytearray(content)
        for _ in range(chance.choice((1, 4, 32))):
            changed[chance.randrange(len(changed))] = chance.choice((0, 255, chance.randrange(256)))
        return changed

    if original.suffix == ".h5" or chance.random() < 0.2:
        path.write_bytes(damage(original.read_bytes()))
    else:
        rewrite_member(original, path, "model.weights.h5", damage)


def rewrite_member(original, path, name, change):
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(path, "w") as archive:
        for member in source.namelist():
            archive.writestr(member, change(source.read(member)) if member == name else source.read(member))


@pytest.mark.parametrize("write", [write_with_damaged_description, write_with_damaged_bytes])
@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 400), marks=SLOW)], ids=("few", "many"))
def test_damaged_files(original, write, seeds, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise ModelError("tracing is left out, for speed")

    monkeypatch.setattr(traced_fallback._Tracing, "splice", refuse)
    refusals = 0
    for seed in seeds:
        write(original, tmp_path / "damaged", random.Random(seed))
        try:
            read_model(tmp_path / "damaged")
        except ModelError:
            refusals += 1
    assert 0 < refusals < len(seeds)
