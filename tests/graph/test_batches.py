"""Whether samples are independent, as the analysis of the graph finds and as running the model bears out."""

import numpy as np
import pytest

from tests.graph.building import integers, parse, random, read, run
from vaikit.ir.interface import interface_of

CONSTANTS = {
    **{name: np.array(value) for name, value in {"zero": 0, "one": 1, "three": 3, "yes": True}.items()},
    **{name: integers(value) for name, value in {"at0": 0, "at1": 1, "at2": 2, "any": -1, "four": 4}.items()},
    "end": integers(2**62),
    "rows": integers(-1, 4),
    "back": integers(-1, 6, 4),
    "flat": integers(0, -1),
    "traced": integers(1, 24),
    "fours": integers(4, 24),
    "signal": integers(0, -1, 1),
    "eighty": np.float32(80),
    "w": random(4, 4),
    "token": random(1, 1, 4),
    "places": random(4, 6, 4),
    "same": np.tile(random(1, 6, 4), (4, 1, 1)),
    "gates": random(1, 16, 4),
    "late": integers(0, 1, 0, 0, 0, 0),
    "early": integers(1, 0, 0, -1, 0, 0),
}
SIZES = "s = Shape(x) n = Shape<end=1>(x) t = Shape<start=1, end=2>(x)"
PICKED = """c = Squeeze(n) a = Range(zero, c, one) r = Unsqueeze(a, at1)
    m = ReduceMax<axes=[2], keepdims=0>(x) p = ArgMax<axis=1>(m)"""


def loop(step, going="Identity(c)"):
    return f"""y = Loop(three, yes, x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] u) {{
        {step} d = {going}
    }}>"""


INDEPENDENT = {
    "softmax": "y = Softmax<axis=1>(x)",
    "own_peak": "m = ReduceMax<axes=[1, -1]>(x) f = Sub(m, eighty) y = Max(x, f)",
    "folded_and_back": "r = Reshape(x, rows) m = MatMul(r, w) y = Reshape(m, s)",
    "folded_by_product": "p = Mul(n, t) q = Concat<axis=0>(p, four) r = Reshape(x, q) y = Reshape(r, s)",
    "folded_behind_time": """a = Transpose<perm=[1, 0, 2]>(x) r = Reshape(a, rows) m = Gemm(r, w)
        q = Concat<axis=0>(t, n, four) b = Reshape(m, q) y = Transpose<perm=[1, 0, 2]>(b)""",
    "flatten": "f = Flatten<axis=2>(x) y = Reshape(f, s)",
    "attention": "k = Transpose<perm=[0, 2, 1]>(x) a = MatMul(x, k) p = Softmax(a) y = MatMul(p, x)",
    "einsum": 'y = Einsum<equation="...ik,...jk->...ij">(x, x)',
    "mean_by_length": "f = Cast<to=1>(t) a = ReduceSum(x, at1) y = Div(a, f)",
    "class_token": """q = Concat<axis=0>(n, any, any) e = Equal(q, any) r = Where(e, at1, q) c = Expand(token, r)
        y = Concat<axis=1>(c, x)""",
    "lstm": """a = Transpose<perm=[1, 0, 2]>(x) q = Concat<axis=0>(at1, n, four) h = ConstantOfShape(q)
        o = LSTM<hidden_size=4>(a, gates, gates, , , h, h) b = Squeeze(o, at1) y = Transpose<perm=[1, 0, 2]>(b)""",
    "stft": "a = Reshape(x, signal) y = STFT(a, one, , three)",
    "own_row": f"{PICKED} i = Concat<axis=-1>(r, p) y = GatherND(x, i)",
    "own_row_flattened": f"{PICKED} o = Mul(r, t) i = Add(p, o) f = Reshape(x, rows) y = Gather(f, i)",
    "whole_slices": "a = Slice(x, at0, end, at0) y = Slice(a, at0, n, at0)",
    "padded_time": "y = Pad(x, late)",
    "loop": loop("m = MatMul(v, w) r = Gather<axis=1>(x, i) e = Unsqueeze(r, at1) u = Add(m, e)"),
    "scan": """z = Gather<axis=1>(x, zero) l, y = Scan(z, x) <
        num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        body = b (float[] h, float[] v) => (float[] g, float[] o) { g = Add(h, v) o = Tanh(g) }>""",
}
DEPENDENT = {
    "softmax": "y = Softmax<axis=-3>(x)",
    "running_sum": "y = CumSum(x, zero)",
    "batch_peak": "m = ReduceMax(x) f = Sub(m, eighty) y = Max(x, f)",
    "size_as_number": "f = Cast<to=1>(n) y = Div(x, f)",
    "count_as_number": "c = Size(x) f = Cast<to=1>(c) y = Div(x, f)",
    "folded": "r = Reshape(x, rows) m = Softmax<axis=0>(r) y = Reshape(m, s)",
    "shuffled": "a = Transpose<perm=[1, 0, 2]>(x) y = Reshape(a, s)",
    "similarity": "r = Reshape(x, flat) a = Gemm<transB=1>(r, r) y = MatMul(a, r)",
    "einsum": 'y = Einsum<equation="bik,cik->bi">(x, x)',
    "shifted": "y = Pad(x, early)",
    "reversed": "e = Neg(end) y = Slice(x, any, e, at0, any)",
    "numbered": "c = Squeeze(n) r = Range(zero, c, one) f = Cast<to=1>(r) e = Reshape(f, signal) y = Add(x, e)",
    "own_number_as_column": f"{PICKED} z = Mul(p, at0) i = Concat<axis=-1>(z, r) y = GatherND(x, i)",
    "cut_by_size": "y = Slice(x, at0, n, at1)",
    "lstm_over_samples": "o = LSTM<hidden_size=4>(x, gates, gates) y = Squeeze(o, at1)",
    "dynamic_quantization": "q, scale, point = DynamicQuantizeLinear(x) y = Cast<to=1>(q)",
    "loop": loop("m = ReduceMean<axes=[0]>(v) u = Sub(v, m)"),
    "loop_until_all_end": loop("u = Add(v, v) m = ReduceMax<keepdims=0>(u)", "Less(m, eighty)"),
    "branch": """m = ReduceMax<keepdims=0>(x) c = Less(m, eighty) y = If(c) <
        then_branch = a () => (float[] p) { p = Neg(x) }, else_branch = b () => (float[] q) { q = Relu(x) }>""",
}


def model(body, shape="N,6,4"):
    return parse(f"g (float[{shape}] x) => (float[] y) {{ {SIZES} {body} }}", **CONSTANTS)


def agrees_in_pieces(proto):
    x = random(3, 6, 4) * np.float32([1, 100, 2])[:, None, None]
    whole, pieces = run(proto, x=x)[0], np.concatenate([run(proto, x=sample[None])[0] for sample in x])
    return whole.shape == pieces.shape and np.allclose(whole, pieces, atol=1e-3)


@pytest.mark.parametrize("shape", ["N,6,4", "N,T,4", "4,6,4"])
@pytest.mark.parametrize("case", INDEPENDENT)
def test_independent_samples_run_in_pieces(tmp_path, case, shape):
    assert agrees_in_pieces(model(INDEPENDENT[case]))
    assert interface_of(read(model(INDEPENDENT[case], shape), tmp_path)).independent_samples


@pytest.mark.parametrize("case", DEPENDENT)
def test_samples_that_mix_are_found_with_the_node_that_mixes_them(tmp_path, case):
    notes = []
    assert not agrees_in_pieces(model(DEPENDENT[case]))
    assert not interface_of(read(model(DEPENDENT[case]), tmp_path, notes)).independent_samples
    assert "may depend on the others" in notes[0].text
    assert not interface_of(read(model(DEPENDENT[case], "N,T,4"), tmp_path)).independent_samples


@pytest.mark.parametrize(("order", "independent"), [([1, 0, 2], True), ([1, 2, 0], False)])
def test_the_built_in_back_trace_is_followed(tmp_path, order, independent):
    back = np.argsort(order).tolist()
    body = f"a = Transpose<perm={order}>(x) b = Cast<to=7>(a) r = custom.Trace(a, b) y = Transpose<perm={back}>(r)"
    found = read(model(body), tmp_path, bindings={"Trace": "gather_tree"})
    assert interface_of(found).independent_samples == independent


@pytest.mark.parametrize(
    ("batch", "body", "independent"),
    [
        ("N", "y = Transpose(x)", False),
        ("N", "y = ReduceMean<axes=[0]>(x)", False),
        ("N", "y = Reshape(x, traced)", True),
        ("N", "y = Concat<axis=1>(token, x)", True),
        ("N", "noise = RandomNormalLike(x) y = Add(x, noise)", True),
        ("1", "y = Softmax<axis=0>(x)", True),
        ("1", "y = Transpose(x)", False),
        ("4", "y = Reshape(x, fours)", True),
        ("4", "y = Softmax<axis=0>(x)", False),
        ("4", "y = Add(x, same)", True),
        ("4", "y = Add(x, places)", False),
    ],
)
def test_models_that_take_one_batch_size_or_lose_the_axis(tmp_path, batch, body, independent):
    assert interface_of(read(model(body, f"{batch},6,4"), tmp_path)).independent_samples == independent
