"""Weight layers in a loop's body call the DPU where that pays, and the loop's control stays on the CPU."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import vaikit
from tests.placement.deploying import causes, inspected, nodes_on, saved
from vaikit.cost.loops import iterations
from vaikit.deployment.manifest import read_manifest
from vaikit.errors import DataError
from vaikit.ir.sessions import plain_session
from vaikit.transforms.simplify import simplify

pytestmark = pytest.mark.filterwarnings("ignore:Only 2 calibration")

WIDTH, WORDS, STEPS = 64, 12288, 5

# Each beam attends to its own growing cache. The best continuations are kept, and their caches are gathered.
DECODER = """<ir_version: 8, opset_import: ["": 17]>
decoder (float[{beams},4,{width}] memory) => (int64[n,{beams}] tokens, float[n,{beams},{words}] scores) {{
  t, s, c, tokens, scores = Loop(steps, yes, start, zeros, memory) <body = step (
      int64 i, bool going, int64[{beams}] token, float[{beams},1] sums, float[{beams},t,{width}] cache) => (
      bool more, int64[{beams}] word, float[{beams},1] totals, float[{beams},u,{width}] kept,
      int64[{beams}] said, float[{beams},{words}] logits) {{
    x = Gather(embedding, token)
    [key] k = MatMul(x, wk)
    row = Unsqueeze(k, one)
    grown = Concat<axis = 1>(cache, row)
    likeness = Einsum<equation = "bw,btw->bt">(x, grown)
    weights = Softmax(likeness)
    mixed = Einsum<equation = "bt,btw->bw">(weights, grown)
    y = Add(x, mixed)
    [projection] logits = MatMul(y, vocabulary)
    logs = LogSoftmax(logits)
    candidates = Add(logs, sums)
    flat = Reshape(candidates, whole)
    best, index = TopK(flat, count)
    totals = Unsqueeze(best, one)
    parent = Div(index, size)
    word = Mod(index, size)
    kept = Gather(grown, parent)
    said = Identity(word)
    more = Identity(going)
  }}>
}}"""


def decoder(beams, words=WORDS, steps=STEPS):
    random = np.random.default_rng(0)
    embedding = random.standard_normal((words, WIDTH), np.float32)
    constants = {
        "embedding": embedding,
        "wk": random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH,
        # Each word predicts the next with a wide margin, so that rounding cannot change the path.
        "vocabulary": np.roll(embedding, 1, 0).T / WIDTH * 20,
        "steps": steps,
        "yes": True,
        "start": np.arange(beams) * 100,
        "zeros": -np.arange(beams, dtype=np.float32)[:, None] * 2,
        "one": [1],
        "whole": [-1],
        "count": [beams],
        "size": words,
    }
    model = onnx.parser.parse_model(DECODER.format(beams=beams, width=WIDTH, words=words))
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in constants.items())
    return model


@pytest.mark.parametrize("beams", [1, 3], ids=["greedy", "beam"])
def test_a_decoder_projects_on_the_dpu_and_gives_the_float_tokens(tmp_path, beams):
    model = decoder(beams)
    memory = np.random.default_rng(1).standard_normal((3, beams, 4, WIDTH), np.float32) / 4
    deployment = vaikit.compile(saved(tmp_path, model), "ZCU104", output=tmp_path / "out", calib=list(memory[1:]))
    partition = json.loads((deployment.folder / "partition.json").read_text())
    (loop,) = (node for part in partition["subgraphs"] for node in part["nodes"] if node["op"] == "Loop")
    assert [node["layers"] for node in loop["body"] if node["macs"] and node["device"] == "DPU"] == [["projection"]]
    assert (partition["dpu_subgraphs"], loop["iterations"]) == (1, STEPS)
    assert partition["dpu_mac_share"] > 0.98
    assert partition["estimate"]["calls_ms"] > STEPS * 0.26

    tokens, scores = plain_session(model).run(None, {"memory": memory[0]})
    on_simulator = deployment.run(memory[0])
    np.testing.assert_array_equal(on_simulator["tokens"], tokens)
    assert 25 < 10 * np.log10(np.square(scores).sum() / np.square(on_simulator["scores"] - scores).sum()) < 60
    again = vaikit.compile(deployment.folder, "Ultra96", output=tmp_path / "again")
    for other in (vaikit.load(deployment.folder, on="reference"), again):
        np.testing.assert_array_equal(other.run(memory[0])["scores"], on_simulator["scores"])


def test_a_bound_function_and_the_dpu_share_one_body(tmp_path):
    model = decoder(3)
    model.opset_import.add(domain="mine", version=1)
    body = model.graph.node[0].attribute[0].g
    # A language model's bonus, say, acts on what the DPU has just computed and decides the next step.
    index, logs = next((index, node) for index, node in enumerate(body.node) if node.op_type == "LogSoftmax")
    logs.input[0] = "shifted"
    body.node.insert(index, onnx.helper.make_node("Shift", ["logits"], ["shifted"], domain="mine"))
    (tmp_path / "mine.py").write_text("import numpy\ndef shift(x):\n    return numpy.roll(x, 2, axis=1)\n")
    memory = np.random.default_rng(1).standard_normal((3, 3, 4, WIDTH), np.float32) / 4
    flags = {"calib": list(memory[1:]), "bind": {"Shift": f"{tmp_path}/mine.py:shift"}}
    deployment = vaikit.compile(saved(tmp_path, model), "ZCU104", output=tmp_path / "out", **flags)
    assert (
        causes(inspected(tmp_path / "net.onnx", bind=flags["bind"], placement="dpu"))["projection"] == "Inside a loop"
    )
    (tmp_path / "mine.py").unlink()

    (loop,) = (step for step in read_manifest(deployment.folder)["variants"][0]["steps"] if step["kind"] == "loop")
    assert {"dpu", "python"} < {step["kind"] for step in loop["bodies"][0]["steps"]}
    # The model alone goes on by one word in each step, and the function adds two.
    tokens = np.arange(3) * 100 + 3 * np.arange(1, STEPS + 1)[:, None]
    again = vaikit.compile(deployment.folder, "Ultra96", output=tmp_path / "again", trust=True)
    runners = [vaikit.load(deployment.folder, on=on) for on in ("float", "reference", "sim")]
    _, exact, *simulated = results = [each.run(memory[0]) for each in (*runners, again)]
    for result in results:
        np.testing.assert_array_equal(result["tokens"], tokens)
    for result in simulated:
        np.testing.assert_array_equal(result["scores"], exact["scores"])


NESTED = """<ir_version: 8, opset_import: ["": 17]> nested (float[1,768] x) => (float[1,768] y) {
  context = MatMul(x, w0)
  y = Loop(two, yes, x) <body = outer (int64 i, bool c, float[1,768] a) => (bool c2, float[1,768] b) {
    c2 = Identity(c)
    h = Loop(two, yes, a) <body = inner (int64 j, bool d, float[1,768] s) => (bool d2, float[1,768] t) {
      d2 = Identity(d)
      u = MatMul(s, w1)
      v = Add(u, context)
      r = Relu(v)
      t = MatMul(r, w2)
    }>
    is_first = Less(i, one)
    b = If(is_first) <then_branch = p () => (float[1,768] z) { z = Tanh(h) },
                      else_branch = q () => (float[1,768] n) { n = Neg(h) }>
  }>
}"""


def test_a_nested_loop_reads_what_the_dpu_computed_outside_it(tmp_path):
    random, model = np.random.default_rng(0), onnx.parser.parse_model(NESTED)
    weights = {f"w{index}": random.standard_normal((768, 768), np.float32) / 28 for index in range(3)}
    for name, array in {"one": 1, "two": 2, "yes": True, **weights}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    data = random.standard_normal((9, 768), np.float32)
    deployment = vaikit.compile(saved(tmp_path, model), "KV260", output=tmp_path / "out", calib=data[1:])
    assert json.loads((deployment.folder / "partition.json").read_text())["dpu_mac_share"] == 1
    (expected,) = plain_session(model).run(None, {"x": data[:1]})
    assert np.square(deployment.run(data[:1])["y"] - expected).sum() < np.square(expected).sum() / 100


def test_small_layers_and_the_dpu_placement_leave_a_loop_to_onnxruntime(tmp_path):
    assert causes(inspected(saved(tmp_path, decoder(1))))["key"] == "Faster on the CPU"
    on_cpu = nodes_on(inspected(saved(tmp_path, decoder(1))), "CPU")
    assert not any(reason.flag == "--attention" for node in on_cpu for reason in node.reasons)
    assert not nodes_on(inspected(saved(tmp_path, decoder(1)), placement="dpu"), "DPU")
    assert not nodes_on(inspected(saved(tmp_path, decoder(1)), cpu=("projection", "key")), "DPU")


def test_a_loop_that_never_runs_cannot_be_calibrated(tmp_path):
    model = decoder(1)
    model.graph.initializer.remove(next(each for each in model.graph.initializer if each.name == "yes"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("yes", onnx.TensorProto.BOOL, ()))
    data = [{"memory": np.ones((1, 4, WIDTH), np.float32), "yes": np.array(False)}]
    with pytest.raises(DataError, match="--placement dpu --allow-cpu-only"):
        vaikit.compile(saved(tmp_path, model), "ZCU104", output=tmp_path / "out", calib=data)
    flags = {"calib": data, "placement": "dpu", "allow_cpu_only": True}
    assert not vaikit.compile(tmp_path / "net.onnx", "ZCU104", output=tmp_path / "out", **flags).report["dpu_subgraphs"]


@pytest.mark.parametrize(
    ("trip_count", "test", "bound"),
    [
        ("seven", "Less(sum, limit)", 7),
        ("", "Less(next, seven)", 3),
        ("endless", "LessOrEqual(next, seven)", 4),
        ("", "Greater(seven, next)", 3),
        ("", "Less(length, seven)", 7),
        ("endless", "Less(sum, limit)", None),
    ],
)
def test_a_loops_bound_is_read_from_its_trip_count_or_its_counter(trip_count, test, bound):
    # TensorFlow casts a shape to int32 before it takes a length from it.
    length = "r = NonZero(x) s = Shape(r) t = Cast<to = 6>(s) u = Gather(t, one) length = Cast<to = 7>(u)"
    text = f"""<ir_version: 8, opset_import: ["": 17]> g (float limit) => (float y)
    <int64 seven = {{7}}, int64 one = {{1}}, int64 two = {{2}}, int64 endless = {{{2**62}}}, bool yes = {{1}}> {{
      count, y = Loop({trip_count or '""'}, yes, one, limit) <body = b (int64 i, bool c, int64 n, float x) =>
        (bool more, int64 next, float sum) {{ next = Add(n, two) sum = Add(x, x) {length} more = {test} }}>
    }}"""
    model = ir.from_proto(onnx.parser.parse_model(text))
    simplify(model)
    assert iterations(model.graph[-1]) == bound
