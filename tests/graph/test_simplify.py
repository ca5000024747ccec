import numpy as np
import onnx_ir as ir
import pytest

from tests.graph.building import integers, op_types, parse, random, run
from vaikit.ir.metadata import layers_of
from vaikit.ir.nodes import bodies_of, static_shape
from vaikit.transforms.simplify import simplify


def simplified(text, feeds, **constants):
    """The model, having checked that it still gives the same and that its stated sizes are true."""
    proto = parse(text, **constants)
    model = ir.from_proto(proto)
    simplify(model)
    assert [value.name for value in model.graph.outputs] == [value.name for value in proto.graph.output]
    for value, ours, theirs in zip(model.graph.outputs, run(model, **feeds), run(proto, **feeds), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)
        for size, real in zip(value.shape or (), ours.shape, strict=value.shape is not None):
            assert not isinstance(size, int) or size == real
    return model


@pytest.mark.parametrize("length", ["5", "T"])
def test_shape_arithmetic_becomes_a_constant(length):
    text = f"""g (float[1,{length},8] x) => (float[] y) {{
        shape = Shape(x)
        narrow = Cast<to=6>(shape)
        leading = Slice(narrow, zero, two)
        wide = Cast<to=7>(leading)
        wanted = Concat<axis=0>(wide, heads)
        y = Reshape(x, wanted)
    }}"""
    model = simplified(text, {"x": random(1, 5, 8)}, zero=integers(0), two=integers(2), heads=integers(2, -1))
    assert op_types(model.graph) == ["Reshape"]
    assert str(model.graph.outputs[0].shape) == f"[1,{length},2,4]"


def test_weights_fold_without_being_copied():
    weights = random(300, 200)
    model = ir.from_proto(parse("g (float[1,200] x) => (float[] y) { t = Transpose(w) y = MatMul(x, t) }", w=weights))
    model.graph.initializers["w"].const_value = ir.tensor(weights)
    simplify(model)
    assert np.shares_memory(model.graph[0].inputs[1].const_value.numpy(), weights)


def test_a_huge_constant_is_not_made():
    text = "g (float[1] x) => (float[] y) { big = Expand(one, size) y = Add(x, big) }"
    model = ir.from_proto(parse(text, one=random(1), size=integers(20000, 20000)))
    simplify(model)
    assert op_types(model.graph) == ["Expand", "Add"]


def test_large_weights_are_made_all_the_same():
    text = "g (float[1,1100] x) => (float[] y) { big = ConstantOfShape(size) w = Transpose(big) y = MatMul(x, w) }"
    model = ir.from_proto(parse(text, size=integers(1100, 1100)))
    simplify(model)
    assert op_types(model.graph) == ["MatMul"]


def test_idle_repeated_and_dead_nodes_go():
    text = """g (float[2,3] x) => (float[] y) {
        same = Dropout(x)
        [first] a = Tanh(same)
        [second] b = Tanh(x)
        dead = Exp(a)
        total = Add(a, b)
        cast = Cast<to=1>(total)
        y = Identity(cast)
    }"""
    model = simplified(text, {"x": random(2, 3)})
    assert op_types(model.graph) == ["Tanh", "Add"]
    assert layers_of(model.graph[0]) == ("first", "second")


def test_outputs_that_are_inputs_constants_or_each_other_survive():
    text = """g (float[2] x) => (float[] a, float[] b, float[] c, int64[] d) {
        a = Identity(x) b = Tanh(x) c = Tanh(x) d = Shape(x)
    }"""
    model = simplified(text, {"x": random(2)})
    assert all(value.producer() is not None for value in model.graph.outputs)


def test_random_nodes_are_neither_folded_nor_merged():
    text = "g () => (float[] y) { a = RandomNormalLike(w) b = RandomNormalLike(w) y = Sub(a, b) }"
    model = ir.from_proto(parse(text, w=random(2)))
    simplify(model)
    assert len(model.graph) == 3


def test_a_known_condition_inlines_its_branch():
    text = """g (float[2] x) => (float[] y) {
        size = Size(x)
        small = Less(size, five)
        y = If(small) <
            then_branch = a () => (float[] r) <float[1] k = {2.0}> { r = Mul(x, k) },
            else_branch = b () => (float[] s) { s = Exp(x) }>
    }"""
    assert op_types(simplified(text, {"x": random(2)}, five=np.array(5)).graph) == ["Mul"]


DECODER = """g (float[4,3] memory, float[1,3] start, int64 steps, int64[1] row) => (float[] tokens, float[] kept) {
    kept, last, tokens = Loop(steps, yes, memory, start, start) <body = step (
        int64 i, bool going, float[] carried, float[] state, float[] grown
    ) => (bool still, float[] passed, float[] next, float[] longer) {
        still = Identity(going)
        passed = Identity(carried)
        keys = MatMul(carried, w)
        picked = Gather(keys, row)
        size = Shape(state)
        flat = Reshape(picked, size)
        next = Add(state, flat)
        longer = Concat<axis=0>(grown, next)
    }>
}"""


@pytest.mark.parametrize(("steps", "row"), [(3, 1), (0, 99)])
def test_invariant_work_leaves_a_loop_unless_it_could_fail(steps, row):
    feeds = {"memory": random(4, 3), "start": random(1, 3), "steps": np.array(steps), "row": integers(row)}
    model = simplified(DECODER, feeds, w=random(3, 3), yes=np.array(True))
    projection, loop, _ = model.graph
    assert (projection.op_type, static_shape(projection.outputs[0])) == ("MatMul", (4, 3))
    assert op_types(bodies_of(loop)[0]) == ["Identity", "Gather", "Add", "Concat"]
    assert [str(value.shape) for value in loop.outputs] == ["[1,3]", "[None,3]"]


def test_a_growing_shape_is_not_folded_though_the_body_states_it():
    text = """g (float[1] x) => (float[] y, int64[] sizes) {
        y, sizes = Loop(three, yes, x) <body = b (int64 i, bool c, float[1] v) => (bool d, float[] w, int64 n) {
            d = Identity(c) w = Concat<axis=0>(v, v) n = Size(v)
        }>
    }"""
    model = ir.from_proto(parse(text, three=np.array(3), yes=np.array(True)))
    simplify(model)
    assert static_shape(model.graph.outputs[1]) == (3,)
    assert run(model, x=random(1))[1].tolist() == [1, 2, 4]


def test_a_split_into_very_many_parts():
    parts = ", ".join(f"part{index}" for index in range(299))
    text = f"g (float[301] x) => (float[] y) {{ {parts}, y = Split(x, sizes) }}"
    assert static_shape(simplified(text, {"x": random(301)}, sizes=integers(*[1] * 299, 2)).graph.outputs[0]) == (2,)


@pytest.mark.parametrize(
    ("most", "bound", "trips"), [("", "size", 7), ("three", "size", 3), ("huge", "size", 7), ("", "given", None)]
)
def test_a_loop_that_counts_has_a_known_length(most, bound, trips):
    text = f"""g (float[7] x, int64 given) => (float[] y) {{
        last, y = Loop({most}, yes, zero) <body = b (int64 i, bool c, int64 t) => (bool d, int64 u, float[] picked) {{
            picked = Gather(x, t) u = Add(t, one) size = Size(x) d = Less(u, {bound})
        }}>
    }}"""
    numbers = {"zero": 0, "one": 1, "three": 3, "huge": 2**40, "yes": True}
    feeds = {"x": random(7), "given": np.array(4)}
    model = simplified(text, feeds, **{name: np.array(number) for name, number in numbers.items()})
    assert static_shape(model.graph.outputs[0]) == (trips and (trips,))


def test_scan_shapes():
    text = """g (float[3] s, float[3,7] x) => (float[] last, float[] all) {
        last, all = Scan(s, x) <num_scan_inputs=1, scan_input_axes=[1],
            body = b (float[] h, float[] v) => (float[] n, float[] o) { n = Add(h, v) o = Tanh(n) }>
    }"""
    model = simplified(text, {"s": random(3), "x": random(3, 7)})
    assert [static_shape(value) for value in model.graph.outputs] == [(3,), (7, 3)]


def test_a_ceil_mode_pool_has_the_size_that_runs():
    text = """g (float[1,1,5,6] x) => (float[] y) {
        y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
    }"""
    assert static_shape(simplified(text, {"x": random(1, 1, 5, 6)}).graph.outputs[0]) == (1, 1, 3, 4)


def test_a_hoisted_result_is_still_an_output_of_the_body():
    text = """g (float[3] x) => (float[] last, float[] stacked) {
        last, stacked = Loop(count, , x) <body = b (int64 i, bool go, float[3] old)
            => (bool on, float[3] same, float[3] same) {
            on = Identity(go)
            same = Exp(x)
        }>
    }"""
    model = simplified(text, {"x": random(3)}, count=np.array(4))
    assert op_types(model.graph) == ["Exp", "Loop"]


def test_a_product_of_sizes_keeps_the_open_one():
    text = """g (float[1,T,1] x) => (float[] y) {
        shape = Shape(x)
        count = ReduceProd(shape)
        y = ConstantOfShape(count)
    }"""
    assert simplified(text, {"x": random(1, 5, 1)}).graph.outputs[0].shape == ["T"]
