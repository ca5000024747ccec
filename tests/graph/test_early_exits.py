"""A decoder that stops once all samples have finished runs in pieces only where that gives the batch's result."""

import numpy as np
import onnx_ir as ir
import pytest

from tests.graph.building import parse, run
from vaikit.ir.analysis.batches import follow_batch

# Each sample counts up from its input, and finishes on reaching 5. The last value and the sequence are results.
DECODER = """g (float[N,1] x) => (float[] y) {{
    none = Less(x, x)
    last, sequence, flags = Loop(six, yes, x, x, none) <body = b (
        int64 i, bool c, float[] state, float[] written, bool[] ended
    ) => (bool more, float[] next, float[] longer, bool[] over) {{
        counted = Add(state, one)
        next = {next}
        token = {token}
        longer = Concat<axis=1>(written, token)
        reached = Equal(counted, five)
        over = {over}
        going = Not(over)
        ones = Cast<to=6>(going)
        count = ReduceSum<keepdims=0>(ones)
        more = {more}
    }}>
    padded = Pad(sequence, pads, {padding})
    y = {result}
}}"""
USUAL = {
    "next": "Where(ended, state, counted)",
    "token": "Where(ended, filler, counted)",
    "over": "Or(ended, reached)",
    "more": "Cast<to=9>(count)",
    "padding": "filler",
    "result": "Slice(padded, start, end, axis)",
}
CONSTANTS = {name: np.float32(value) for name, value in {"one": 1, "five": 5, "filler": -1}.items()}
CONSTANTS |= {
    name: np.int64(value) for name, value in {"six": 6, "pads": [0, 0, 0, 6], "start": [1], "end": [7]}.items()
}
CONSTANTS |= {
    "axis": np.int64([1]),
    "far": np.int64([9]),
    "yes": np.bool_(True),
    "zero": np.int32(0),
    "lone": np.int32(1),
}


@pytest.mark.parametrize(
    ("changes", "independent"),
    [
        ({}, True),
        ({"more": "Greater(count, zero)"}, True),
        ({"result": "Identity(last)"}, True),
        ({"next": "Identity(counted)"}, True),
        ({"next": "Identity(counted)", "result": "Identity(last)"}, False),
        ({"token": "Identity(counted)"}, False),
        ({"padding": "five"}, False),
        ({"result": "Identity(sequence)"}, False),
        ({"result": "Slice(padded, start, far, axis)"}, False),
        ({"over": "Identity(reached)", "next": "Identity(counted)"}, False),
        ({"more": "Greater(count, lone)"}, False),
    ],
    ids=str,
)
def test_the_verdict_is_what_running_in_pieces_shows(changes, independent):
    proto = parse(DECODER.format(**USUAL | changes), **{name: np.asarray(each) for name, each in CONSTANTS.items()})
    x = np.float32([[4], [1], [0]])
    (whole,), pieces = run(proto, x=x), [run(proto, x=row[None])[0][0] for row in x]
    assert all(map(np.array_equal, whole, pieces)) == independent
    assert follow_batch(ir.from_proto(proto).graph, ["x"]).independent == independent
