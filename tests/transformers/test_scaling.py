"""Transformers of every spelling keep their accuracy despite outliers."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import vaikit
from tests.graph.building import parse, random, read, run
from tests.transformers.models import SPELLINGS, TARGET, TOKENS, WIDTH, Transformer, in_float, prepared, sqnr, tokens
from vaikit.ir.nodes import remove_dead_nodes
from vaikit.transforms.transformers.editing import Editor
from vaikit.transforms.transformers.preparation import Preparation
from vaikit.transforms.transformers.spectra import stft_as_product


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_rewrites_are_exact_in_float(spelling, tmp_path):
    path, x = Transformer(**SPELLINGS[spelling]).save(tmp_path / "model.onnx"), tokens(1, seed=1)
    model, rules = prepared(path, attention=True)
    assert sqnr(in_float(path, x), run(model, x=x)[0]) > 90
    assert [rules.count(rule) for rule in ("scale_for_outliers", "rotate_heads", "attention_on_dpu")] == [8, 2, 2]


@pytest.mark.parametrize(
    ("spelling", "attention"),
    [
        ("post_norm_gemm", "dpu"),
        ("rms_fused", "cpu"),
        pytest.param("einsum", "dpu", marks=pytest.mark.slow),
        pytest.param("rms_fused", "dpu", marks=pytest.mark.slow),
    ],
)
def test_outliers_cost_little(spelling, attention, tmp_path):
    path, unseen = Transformer(**SPELLINGS[spelling]).save(tmp_path / "model.onnx", blocks=1), tokens(4, seed=1)
    flags = {"placement": "dpu", "attention": attention}
    deployment = vaikit.compile(path, "KV260", calib=tokens(8, seed=0), output=tmp_path / "out", **flags)
    assert sqnr(in_float(path, unseen), deployment.run(unseen)["y"]) > 30
    assert deployment.report["dpu_subgraphs"] == (6 if attention == "dpu" else 4)
    assert vaikit.inspect(path, "KV260", **flags)["dpu_subgraphs"] == deployment.report["dpu_subgraphs"]


@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_a_neuron_that_calibration_never_woke_can_fire(activation, tmp_path):
    """Each neuron rests seven spreads below zero, and wakes only for a token that lies along its weights."""
    rng, wide = np.random.default_rng(0), 4 * WIDTH
    up = rng.normal(size=(wide, WIDTH)) / wide**0.5

    class Sleepy(Transformer):
        def tokenize(self):
            given = ir.val("x", ir.DataType.FLOAT, (1, TOKENS, wide))
            sums = self.op("Add", self.op("MatMul", self.op("LayerNormalization", given, np.ones(wide)), up), -7.0)
            fired = self.gelu(sums) if activation == "gelu" else self.op("Relu", sums)
            return given, self.op("Add", fired, rng.normal(size=(TOKENS, WIDTH)))

    path = Sleepy().save(tmp_path / "model.onnx", blocks=1)
    calibration = rng.normal(size=(8, TOKENS, wide)).astype("f")
    waking = (calibration[:1] + 14 * up.T[:TOKENS]).astype("f")
    deployment = vaikit.compile(path, "KV260", calib=calibration, output=tmp_path / "out", placement="dpu")
    assert sqnr(in_float(path, waking), deployment.run(waking)["y"]) > 25


@pytest.mark.parametrize(("gain", "min_sqnr"), [(0.5, None), (np.linspace(-2, 2, 200), 40)], ids=["scalar", "vector"])
def test_the_column_that_a_final_layer_shares_stays_in_float(gain, min_sqnr, tmp_path):
    class WithVocabulary(Transformer):
        def norm(self, name, x, *loud):
            x = super().norm(name, x, *loud)
            if name != "last_norm":
                return x
            scores = self.op("MatMul", x, random(WIDTH, 200) + 20 * random(WIDTH, 1))
            return self.op("Mul", self.op("Add", scores, random(200)), gain)

    path, unseen = WithVocabulary().save(tmp_path / "model.onnx", blocks=1), tokens(1, seed=1)
    exact = in_float(path, unseen)
    assert sqnr(exact, run(prepared(path)[0], x=unseen)[0]) > 90
    flags = {"calib": tokens(8, seed=0), "placement": "dpu", "min_sqnr": min_sqnr}
    deployment = vaikit.compile(path, "KV260", output=tmp_path / "out", **flags)
    errors = (deployment.run(unseen)["y"] - exact) / gain
    assert errors.std(-1).mean() < 0.03 * (exact / gain).std(-1).mean()


def test_values_that_are_also_an_output_are_not_rotated(tmp_path):
    proto = onnx.load(Transformer(fused=True).save(tmp_path / "model.onnx", blocks=1))
    split = next(node for node in proto.graph.node if node.op_type == "Split")
    proto.graph.output.append(onnx.helper.make_tensor_value_info(split.output[2], onnx.TensorProto.FLOAT, None))
    onnx.save(proto, tmp_path / "cached.onnx")
    model, rules = prepared(tmp_path / "cached.onnx")
    assert "rotate_heads" not in rules
    for exact, found in zip(run(proto, x=tokens(1, 0)), run(model, x=tokens(1, 0)), strict=True):
        assert sqnr(exact, found) > 90


def test_a_layer_named_by_cpu_is_left_as_it_is(tmp_path):
    proto = onnx.load(path := Transformer().save(tmp_path / "model.onnx", blocks=1))
    name = next(node.name for node in proto.graph.node if node.name.startswith("f0_down/MatMul"))
    rewrites = vaikit.inspect(path, "KV260", placement="dpu", cpu=[name])["rewrites"]
    scaled = [layer for each in rewrites if each["rule"] == "scale_for_outliers" for layer in each["layers"]]
    assert "f0_up/MatMul" in scaled and name not in scaled


def test_a_model_without_attention_is_left_as_it_is(tmp_path):
    text = "g (float[1,8,64] x) => (float[1,8,64] y) { n = LayerNormalization(x, gain) y = MatMul(n, w) }"
    model = read(parse(text, gain=random(64), w=random(64, 64)), tmp_path)
    assert Preparation(model, TARGET, attention=True, on_cpu={}).finish() == []


def test_noise_in_place_of_data_is_warned_of(tmp_path):
    path = Transformer().save(tmp_path / "model.onnx", blocks=1)
    with pytest.warns(UserWarning, match="SYNTHETIC"):
        vaikit.compile(path, "KV260", output=tmp_path / "out", placement="dpu")


@pytest.mark.parametrize(("length", "onesided", "is_replaced"), [(20, 1, True), (15, 0, True), (16, 1, False)])
def test_a_slow_stft_becomes_a_convolution(length, onesided, is_replaced, tmp_path):
    text = f"g (float[2,70,1] x) => (float[2,f,b,2] y) {{ y = STFT<onesided={onesided}>(x, step, window) }}"
    proto, x = parse(text, step=np.array(6), window=random(length)), random(2, 70, 1)
    model = read(proto, tmp_path)
    assert any(stft_as_product(Editor(model), node) for node in list(model.graph)) == is_replaced
    remove_dead_nodes(model.graph)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0], length, 1)[:, ::6] * random(length)
    spectra = np.fft.rfft(frames) if onesided else np.fft.fft(frames)
    assert sqnr(np.stack([spectra.real, spectra.imag], -1), run(model, x=x)[0]) > 90
