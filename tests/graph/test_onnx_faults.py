"""Files on which onnxruntime, or ONNX's own definition of an operator, departs from the specification."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import vaikit
from tests.graph.building import integers, parse, random, run
from tests.odd_graphs.checking import check_model
from vaikit.errors import DataError, ModelError

X = random(8, 3, 8, 8)
CONSTANTS = {"w": random(4, 3, 1, 1), "k": random(4, 3, 2, 2), "one": np.float32(1)}


def saved(folder, body, shape="N,3,8,8", opset=17, **constants):
    proto = parse(f"g (float[{shape}] x) => (float[] y) {{ {body} }}", opset, **CONSTANTS, **constants)
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def test_a_batch_that_shares_its_peak_is_not_cut(tmp_path):
    path = saved(tmp_path, "a = Abs(x) [peak] m = ReduceMax(a) s = Max(m, one) z = Div(x, s) y = Conv(z, w)")
    x = X[:4] * np.float32([1, 50, 1, 1])[:, None, None, None]
    deployment = vaikit.compile(path, "ZCU104", output=tmp_path / "out", calib=X, allow_cpu_only=True)
    with pytest.raises(DataError, match="--shape"):
        deployment.run(x)
    vaikit.compile(path, "ZCU104", output=tmp_path / "out", calib=X, shape=x.shape, allow_cpu_only=True)
    (found,) = vaikit.load(tmp_path / "out", "float").run(x).values()
    np.testing.assert_allclose(found, run(onnx.load(path), x=x)[0], atol=1e-5)


@pytest.mark.parametrize("shape", ["N,3,8,8", "N,3,H,W"])
@pytest.mark.parametrize(
    ("same", "explicit"),
    [
        ('Conv<strides=[4,4], auto_pad="SAME_UPPER">(x, w)', "Conv<strides=[4,4]>(x, w)"),
        ('Conv<dilations=[3,1], auto_pad="SAME_LOWER">(x, k)', "Conv<dilations=[3,1], pads=[2,1,1,0]>(x, k)"),
        (
            'AveragePool<kernel_shape=[2,3], strides=[4,2], auto_pad="SAME_LOWER">(x)',
            "AveragePool<kernel_shape=[2,3], strides=[4,2], pads=[0,1,0,0]>(x)",
        ),
    ],
)
def test_same_padding_is_never_negative_and_counts_dilations(tmp_path, same, explicit, shape):
    expected = run(onnx.load(saved(tmp_path, f"y = {explicit}")), x=X)
    assert (
        check_model(saved(tmp_path, f"y = {same}", shape), {"x": X}, expected, tmp_path, independent=True) == "agrees"
    )


def test_a_window_larger_than_its_input_is_refused(tmp_path):
    pool = "c = Conv(x, w) [pool] y = AveragePool<kernel_shape=[9,9], strides=[2,2], ceil_mode={}>(c)"
    with pytest.raises(ModelError, match=r"'pool' .* window \[9, 9\] is larger than the padded input \[8, 8\]"):
        vaikit.inspect(saved(tmp_path, pool.format(0)), "ZCU104")
    path = saved(tmp_path, pool.format(1))
    assert check_model(path, {"x": X}, run(onnx.load(path), x=X), tmp_path) == "agrees"


def test_a_pad_that_crops_an_axis_away(tmp_path):
    body = "c = Conv(x, w) p = Pad(c, pads, one) m = GlobalMaxPool(c) y = Add(p, m)"
    path = saved(tmp_path, body, pads=integers(0, 0, 2, 2, 0, 0, -8, 0))
    expected = 1 + np.einsum("nihw,oi->nohw", X, CONSTANTS["w"][..., 0, 0]).max((2, 3), keepdims=True)
    assert check_model(path, {"x": X}, [np.broadcast_to(expected, (8, 4, 2, 10))], tmp_path) == "agrees"


@pytest.mark.parametrize("aligned", [0, 1])
def test_a_spatial_transformer(tmp_path, aligned):
    body = f"""c = Conv(x, w) a = GlobalAveragePool(c) f = Flatten(a) t = Gemm(f, dense, same) theta = Reshape(t, rows)
        s = Shape(c) grid = AffineGrid<align_corners={aligned}>(theta, s) y = GridSample(c, grid)"""
    constants = {"dense": random(4, 6) / 10, "same": np.float32([1, 0, 0, 0, 1, 0]), "rows": integers(-1, 2, 3)}
    path, x = saved(tmp_path, body, "N,3,8,5", 20, **constants), X[..., :5]
    expected = ReferenceEvaluator(str(path)).run(None, {"x": x})
    assert check_model(path, {"x": x}, expected, tmp_path, independent=True) == "agrees"


def test_inspect_finds_a_misfit_in_a_branch_that_is_sure_to_run(tmp_path):
    body = """c = Conv(x, w) y = If(yes) <
        then_branch = a () => (float[] p) { [bad] p = Add(c, x) }, else_branch = b () => (float[] q) { q = Relu(c) }>"""
    with pytest.raises(ModelError, match=r"'bad' .* \[1,4,8,8\] and \[1,3,8,8\]"):
        vaikit.inspect(saved(tmp_path, body, yes=np.array(True)), "ZCU104")
