"""--shape and --bind, as every reader takes them."""

import numpy as np
import onnx_ir as ir
import pytest

from vaikit.errors import ModelError
from vaikit.frontends.bindings import python_node
from vaikit.frontends.gather_tree import gather_tree
from vaikit.frontends.options import ReadOptions, resolve_shapes

DECLARED = {"audio": (None, None, 1), "mask": None}


def test_an_unknown_batch_is_1_and_other_sizes_stay_unknown():
    assert resolve_shapes(DECLARED, ReadOptions()) == {"audio": (1, None, 1), "mask": None}
    given = {"audio": (2, 9, 1), "mask": (2, 9)}
    assert resolve_shapes(DECLARED, ReadOptions(shapes=given)) == given


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"adio": (1, 9, 1)}, "Did you mean 'audio'"),
        ({"": (1, 9, 1)}, "several inputs: audio, mask.*--shape audio=1,9,1"),
        ({"audio": (9, 1)}, "the batch included"),
        ({"audio": (1, 9, 2)}, "fixes axis 2 at 1"),
        ({"audio": (1, 0, 1)}, "at least 1"),
        ({"audio": (1, 2**40, 1)}, "limit"),
    ],
)
def test_a_wrong_shape(shapes, cause):
    with pytest.raises(ModelError, match=cause):
        resolve_shapes(DECLARED, ReadOptions(shapes=shapes))


def bind(tmp_path, code, function="f"):
    (tmp_path / "code.py").write_text(code)
    return python_node(f"{tmp_path}/code.py:{function}", [ir.val("x", ir.DataType.FLOAT, (2, "T"))], "custom")


def test_a_trial_call_tells_what_a_function_gives(tmp_path):
    node = bind(tmp_path, "def f(x):\n    return x.T.astype('float64'), x.argmax(1)\n")
    assert [(value.dtype.name, str(value.shape)) for value in node.outputs] == [("FLOAT", "[None,2]"), ("INT64", "[2]")]


@pytest.mark.parametrize(
    ("code", "function", "cause"),
    [
        ("def f(x:", "f", "fails to load"),
        ("def trace(x): pass", "trce", "Did you mean 'trace'"),
        ("def f(x, y): pass", "f", "failed on trial inputs"),
        ("def f(x): pass", "f", "must return"),
        ("", "", "Write --bind NODE=file.py:function"),
    ],
)
def test_a_function_that_will_not_do(tmp_path, code, function, cause):
    with pytest.raises(ModelError, match=cause):
        bind(tmp_path, code, function)


def test_gather_tree_follows_parents_and_checks_them():
    values, parents = np.array([[[1, 2]], [[3, 4]], [[5, 6]]]), np.array([[[0, 0]], [[1, 0]], [[1, 0]]])
    assert gather_tree(values, parents)[:, 0].T.tolist() == [[1, 4, 5], [2, 3, 6]]
    assert gather_tree(values, parents, np.array([2]), np.array(2))[:, 0].T.tolist() == [[2, 2, 2], [1, 4, 2]]
    with pytest.raises(ValueError, match="outside the 2 beams"):
        gather_tree(values, parents + 1)
