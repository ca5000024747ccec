import struct
import wave

import numpy as np
import pytest
from PIL import Image

from tests.graph.building import random
from vaikit.data import open_samples, synthetic_samples
from vaikit.errors import DataError
from vaikit.ir.interface import Interface, Port

DATA = random(6, 4, 5, 3)


def takes(*shapes, dtype="float32"):
    return Interface(tuple(Port(name, dtype, shape, True) for name, shape in zip("xz", shapes, strict=False)), ())


IMAGE = takes((1, 4, 5, 3))


def read(source, interface=IMAGE, name="x", **options):
    """Reads twice, as the stages do."""
    samples = open_samples(source, interface, **options)
    first, second = (np.concatenate([feeds[name] for feeds in samples]) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    return first


def refilling():
    buffer = np.empty_like(DATA[0])
    for buffer[:] in DATA:
        yield buffer


@pytest.mark.parametrize(
    "make",
    [
        lambda: DATA,
        lambda: DATA.astype(">f8"),
        lambda: DATA[:, None],
        lambda: list(DATA),
        lambda: tuple(DATA),
        lambda: DATA.tolist(),
        lambda: [DATA[:4], DATA[4:]],
        lambda: {"x": DATA},
        lambda: {"any name": iter(DATA)},
        lambda: (DATA, np.arange(6)),
        lambda: ({"x": sample} for sample in DATA),
        lambda: ((batch, np.zeros(2)) for batch in DATA.reshape(3, 2, 4, 5, 3)),
        lambda: lambda: ([sample[None]] for sample in DATA),
        refilling,
    ],
)
def test_python_objects(make):
    np.testing.assert_array_equal(read(make()), DATA)


def test_array_files(tmp_path):
    np.save(tmp_path / "plain.npy", DATA)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(DATA))
    np.savez_compressed(tmp_path / "named.npz", x=DATA, labels=np.arange(6), unused=np.zeros(2))
    (tmp_path / "each").mkdir()
    for index, sample in enumerate(DATA):
        np.save(tmp_path / "each" / f"{index}.npy", sample)
    for name in ("plain.npy", "fortran.npy", "named.npz", "each"):
        np.testing.assert_array_equal(read(str(tmp_path / name)), DATA)
    np.testing.assert_array_equal(read(tmp_path / "plain.npy", limit=2), DATA[:2])


def test_several_inputs():
    interface, second = takes((1, 4, 5, 3), (1, 2)), random(6, 2)
    for source in ({"z": second, "x": DATA}, [DATA, second], zip(DATA, second, strict=True)):
        np.testing.assert_array_equal(read(source, interface, "z"), second)
    with pytest.raises(DataError, match="lacks the inputs \\['z'\\]"):
        read({"x": DATA, "zz": second}, interface)
    with pytest.raises(DataError, match="5 samples for input 'z'"):
        read({"x": DATA, "z": second[:5]}, interface)
    with pytest.raises(DataError, match="has 2 inputs"):
        read(DATA, interface)


def test_a_fixed_batch_is_filled_by_repeating():
    np.testing.assert_array_equal(read(DATA, takes((4, 4, 5, 3))), DATA[[0, 1, 2, 3, 4, 5, 4, 5]])


def test_grey_samples_get_their_channel_and_lengths_are_fitted():
    np.testing.assert_array_equal(read(DATA[..., 0], takes((1, 4, 5, 1))), DATA[..., :1])
    np.testing.assert_array_equal(read(DATA, takes((1, 2, 5, 3)), fit=True), DATA[:, :2])


def test_an_endless_generator_is_cut_off(monkeypatch):
    monkeypatch.setattr("vaikit.runtime.data.reader.GENERATOR_LIMIT", 20)
    samples = open_samples(iter(lambda: [DATA[0]], None), IMAGE)
    assert len(list(samples)) == 20 and "first 20 samples" in samples.notes[0].text


@pytest.mark.slow
def test_tensorflow_sets():
    import tensorflow as tf

    labelled = tf.data.Dataset.from_tensor_slices((DATA, np.arange(6)))
    for source in (labelled, labelled.batch(4), labelled.map(lambda x, _: {"x": x}), labelled.filter(lambda *_: True)):
        np.testing.assert_array_equal(read(source), DATA)
    np.testing.assert_array_equal(read(labelled.repeat().batch(4), limit=6), DATA)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (DATA[:, :3], r"\(6, 3, 5, 3\), but the model takes \(samples, 4, 5, 3\)"),
        (DATA.transpose(0, 3, 1, 2), "channels first"),
        (DATA.astype(str), "holds <U"),
        (DATA.astype(complex), "holds complex"),
        (np.where(DATA > 2, np.nan, DATA), "holds NaN"),
        (DATA.astype(float) * 1e300, "infinite"),
        (DATA[:0], "empty"),
        ([], "empty"),
        (object(), "Cannot take samples"),
        ("nowhere.npy", "does not exist"),
    ],
)
def test_data_that_does_not_fit_is_explained(source, text):
    with pytest.raises(DataError, match=text):
        read(source)


def test_scaled_pixels_do_not_fit_an_integer_input():
    with pytest.raises(DataError, match="do not fit the model's uint8"):
        read(np.abs(DATA), takes((1, 4, 5, 3), dtype="uint8"))


@pytest.mark.parametrize("suffix", [".npy", ".npz"])
def test_damaged_files_are_explained(tmp_path, suffix):
    path = tmp_path / f"data{suffix}"
    (np.save if suffix == ".npy" else np.savez_compressed)(path, DATA)
    content, generator = path.read_bytes(), np.random.default_rng(0)
    for size in (0, 3, 40, len(content) - 100):
        path.write_bytes(content[:size])
        with pytest.raises(DataError, match=path.name):
            read(path)
    refused = 0
    for _ in range(300):
        changed = bytearray(content)
        changed[generator.integers(-128, 128)] = generator.integers(256)
        path.write_bytes(changed)
        try:
            read(path)
        except DataError:
            refused += 1
    assert refused > 50


def test_pickled_arrays_are_never_loaded(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    for interface in (IMAGE, takes((1,), dtype="object")):
        with pytest.raises(DataError, match="object"):
            read(tmp_path / "objects.npy", interface)


def test_a_folder_of_images_as_users_keep_it(tmp_path):
    for name in ("cat/deep", "dog"):
        (tmp_path / name).mkdir(parents=True)
    Image.new("RGB", (50, 31), (255, 0, 0)).save(tmp_path / "cat/a.PNG")
    Image.new("L", (3, 9), 51).save(tmp_path / "cat/deep/b.bmp")
    Image.new("RGBA", (8, 8), (0, 255, 0, 255)).save(tmp_path / "dog/c é.png")
    sideways, exif = np.zeros((5, 4, 3), np.uint8), Image.Exif()
    sideways[0], exif[0x0112] = 255, 6
    Image.fromarray(sideways).save(tmp_path / "dog/d.png", exif=exif)
    for stray in ("Thumbs.db", "dog/notes.txt", "dog/._c.png"):
        (tmp_path / stray).write_text("stray")
    pixels = read(tmp_path, preprocessing="unit")
    np.testing.assert_allclose(pixels[:3, 0, 0], [[1, 0, 0], [0.2] * 3, [0, 1, 0]], atol=1e-6)
    np.testing.assert_allclose(pixels[3, 0, :, 0], [0, 0, 0, 0, 1], atol=1e-6)
    samples = open_samples(tmp_path, takes((1, 3, 4, 5)), preprocessing="tf")
    assert [[each.label for each in call.samples] for call in samples.calls()] == [[0], [0], [1], [1]]
    assert "4 image files" in samples.notes[0].text and "2 others" in samples.notes[0].text
    assert [
        [each.label for each in call.samples]
        for call in open_samples(tmp_path, IMAGE, preprocessing="tf", limit=2).calls()
    ] == [[0], [1]]
    with pytest.raises(DataError, match="--preprocess"):
        read(tmp_path)


def test_an_unreadable_image_is_passed_over_with_a_warning(tmp_path):
    (tmp_path / "a.jpg").write_text("<html>Not found</html>")
    with pytest.raises(DataError, match=r"a\.jpg"):
        read(tmp_path, preprocessing="raw")
    Image.new("RGB", (5, 4)).save(tmp_path / "b.jpg")
    samples = open_samples(tmp_path, IMAGE, preprocessing="raw")
    assert len(list(samples)) == 1 and samples.notes[0].level == "warning" and "a.jpg" in samples.notes[0].text


def test_a_folder_without_samples(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(DataError, match="holds no images"):
        read(tmp_path)


def write_wav(path, sound, width=2, channels=1, rate=16000):
    integers = np.rint(sound * 2 ** (8 * width - 1)).astype("<i4").repeat(channels) + (128 if width == 1 else 0)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(integers.view(np.uint8).reshape(-1, 4)[:, :width].tobytes())


def test_a_folder_of_sounds(tmp_path):
    sound = np.arange(-10, 10, dtype=np.float32) / 16
    for width in (1, 2, 3, 4):
        write_wav(tmp_path / f"{width}.WAV", sound, width, channels=1 + width % 2)
    chunks = struct.pack("<4sIHHIIHH4sI", b"fmt ", 16, 3, 1, 16000, 64000, 4, 32, b"data", 80) + sound.tobytes()
    (tmp_path / "float.wav").write_bytes(struct.pack("<4sI4s", b"RIFF", len(chunks) + 4, b"WAVE") + chunks)
    np.testing.assert_array_equal(read(tmp_path, takes((1, 8))), np.tile(sound[:16].reshape(2, 8), (5, 1)))
    np.testing.assert_array_equal(read(tmp_path, takes((1, 24, 1)))[0, :, 0], np.pad(sound, (0, 4)))
    np.testing.assert_array_equal(read(tmp_path, takes((1, None), dtype="int16"))[0], sound * 2**15)
    with pytest.raises(DataError, match="no waveform"):
        read(tmp_path)
    write_wav(tmp_path / "slow.wav", sound, rate=8000)
    with pytest.raises(DataError, match="8000 Hz"):
        read(tmp_path, takes((1, 8)))


@pytest.mark.parametrize("dtype", ["float32", "uint8", "int32", "bool"])
def test_synthetic_data_has_the_input_type(dtype):
    feeds = next(iter(synthetic_samples(takes((1, None, 3), dtype=dtype))))
    assert feeds["x"].dtype == dtype and feeds["x"].shape == (1, 16, 3) and feeds["x"].any()
