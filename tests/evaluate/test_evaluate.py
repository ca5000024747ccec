import numpy as np
import pytest

from tests.graph.building import Net, random
from tests.quant.models import classifier, conv, decibels, finished, images, outputs, quantized
from vaikit.data import open_samples
from vaikit.errors import DataError
from vaikit.evaluate import Subject, approximation_sqnr, evaluate
from vaikit.ir import ops
from vaikit.ir.interface import interface_of
from vaikit.reference import FloatExecutor, QuantizedExecutor


@pytest.fixture(scope="module")
def pair():
    model = classifier()
    return model, quantized(model, np.random.default_rng(0).random((32, 8, 8, 4)))[0]


@pytest.fixture(scope="module")
def data():
    return np.random.default_rng(1).random((40, 8, 8, 4), np.float32)


def evaluated(pair, data, limit=None, **options):
    model, copy = pair
    return evaluate(Subject(model, model, copy), open_samples(data, interface_of(model), limit=limit), **options)


def test_figures_match_a_direct_count(pair, data):
    exact, found = outputs(FloatExecutor(pair[0]), data), outputs(QuantizedExecutor(pair[1]), data)
    labels = np.arange(40) % 10
    result = evaluated(pair, data, labels=labels)
    assert list(result.top_k) == [1, 5]
    for k, top in result.top_k.items():
        for share, scores in ((top.float_value, exact), (top.int8_value, found)):
            assert share == (np.argsort(-scores, kind="stable")[:, :k] == labels[:, None]).any(1).mean()
    assert result.agreement == (exact.argmax(1) == found.argmax(1)).mean()
    assert result.accuracy.output_sqnr_db["scores"] == pytest.approx(decibels(exact, found), abs=0.01)
    assert result.accuracy.samples == 40 and not result.notes
    shares = [layer.harm_share for layer in result.accuracy.layers]
    assert shares == sorted(shares, reverse=True) and sum(shares) == pytest.approx(1, abs=1e-4)
    assert all(layer.remedy for layer in result.accuracy.layers)


def test_labels_in_every_form_agree(pair, data, tmp_path):
    labels = outputs(FloatExecutor(pair[0]), data).argmax(1)
    np.savez(tmp_path / "set.npz", x=data, labels=labels)
    np.save(tmp_path / "one_hot.npy", np.eye(10)[labels])
    (tmp_path / "labels.txt").write_text("\ufeff" + "".join(f"{label}\r\n" for label in labels) + "\r\n", "utf-8")
    forms = [
        (tmp_path / "set.npz", None),
        ((data, labels), None),
        ([(data[:25], labels[:25]), (data[25:], labels[25:])], None),
        (list(zip(data, labels, strict=True)), None),
        *((data, tmp_path / name) for name in ("set.npz", "one_hot.npy", "labels.txt")),
    ]
    assert [evaluated(pair, source, labels=given).top_k[1].float_value for source, given in forms] == [1] * len(forms)
    assert evaluated(pair, data, limit=7, labels=labels).top_k[1].float_value == 1
    assert evaluated(pair, data).top_k == {}


def test_labels_follow_the_files_that_a_limit_picks(pair, data, tmp_path):
    for index, sample in enumerate(data):
        np.save(tmp_path / f"{index:02}.npy", sample)
    labels = outputs(FloatExecutor(pair[0]), data).argmax(1)
    labels[1::4] = (labels[1::4] + 1) % 10
    assert evaluated(pair, tmp_path, limit=10, labels=labels).top_k[1].float_value == 1


@pytest.mark.parametrize(
    ("labels", "text"),
    [
        (np.zeros(39), "39 labels, but more samples"),
        (np.zeros(41), "41 labels, but 40 samples"),
        (np.full(40, 10), "label is 10, but the model tells 10 classes"),
        (["cat"] * 40, "label is 'cat'"),
        (np.zeros((40, 3)), "of 3 values"),
    ],
)
def test_labels_that_do_not_fit_are_refused(pair, data, labels, text):
    with pytest.raises(DataError, match=text):
        evaluated(pair, data, labels=labels)
    with pytest.raises(DataError, match=text):
        evaluated(pair, (data, np.asarray(labels)))


def test_a_single_sigmoid_is_a_yes_or_no():
    net = Net()
    logit = conv(net, net.dpu(ops.Reshape((1, 1, 256)), net.input()), 1)
    model = finished(net, net.cpu("Sigmoid", logit))
    labels = outputs(FloatExecutor(model), images()).ravel() > 0.5
    (top,) = evaluated((model, quantized(model, images())[0]), images(), labels=labels).top_k.values()
    assert 0 < labels.mean() < 1 and top.float_value == 1 and top.int8_value > 0.9


@pytest.mark.parametrize(("scale", "offset", "seen"), [(2, -1, "-1..1"), (255, 0, "0..255")])
def test_another_range_is_named_beside_the_calibrated_one(scale, offset, seen):
    model, data = classifier(), np.random.default_rng(0).integers(0, 256, (16, 8, 8, 4)) / 255
    result = evaluated((model, quantized(model, data)[0]), data * scale + offset)
    assert any(note.level == "warning" and "0..1" in note.text and seen in note.text for note in result.notes)


def test_layers_are_ranked_by_what_reaches_the_output():
    net = Net()
    image = net.input()
    lift = np.full(4, 200, "f")
    noisy, noisier = (
        net.cpu("Sub", net.dpu(ops.Conv(), image, random(4, 1, 1, 4), bias, name=name), net.constant(bias))
        for name, bias in (("heard", lift), ("muted", 8 * lift))
    )
    model = finished(net, net.cpu("Add", noisy, net.cpu("Mul", noisier, net.constant(np.float32([1e-3])))))
    worst = evaluated((model, quantized(model, images())[0]), images()).accuracy.layers[0]
    assert worst.layers == ("heard",) and worst.harm_share > 0.9 and "--cpu heard" in worst.remedy


def test_the_error_of_an_approximation():
    def ending_in(op_type):
        net = Net()
        return finished(net, net.cpu(op_type, net.input(), name="y"))

    exact, hard = ending_in("Sigmoid"), ending_in("HardSigmoid")
    data = images(8)
    expected = decibels(1 / (1 + np.exp(-data)), np.clip(data / 5 + 0.5, 0, 1))
    assert approximation_sqnr(exact, hard, open_samples(data, interface_of(exact))) == {
        "y": pytest.approx(expected, abs=0.02)
    }
