import numpy as np
import onnx_ir as ir
import pytest

from tests.graph.building import parse
from vaikit.errors import ModelError
from vaikit.evaluate.layouts import TASKS, evident_detector, find_task
from vaikit.ir.interface import Interface, Port, set_interface
from vaikit.runtime.data.images import FrameFit
from vaikit.runtime.frames.results import Thresholds, result_of

FEEDS, FIT = {"x": np.zeros((1, 3, 64, 96), "f")}, FrameFit((192, 128), (96, 64), (0.5, 0.5))


def model_giving(outputs):
    names = ", ".join(f"float {name}" for name in outputs)
    body = " ".join(f"{name} = Relu(x)" for name in outputs)
    model = ir.from_proto(parse(f"net (float[1,3,64,96] x) => ({names}) {{ {body} }}"))
    ports = tuple(Port(name, array.dtype.name, array.shape) for name, array in outputs.items())
    set_interface(model, Interface((Port("x", "float32", (1, 3, 64, 96), True),), ports))
    return model


BOXES, SCORES, CLASSES = np.float32([[10, 20, 30, 40], [50, 5, 90, 25]]), np.float32([0.5, 0.9]), np.array([7, 0])


@pytest.mark.parametrize(
    "outputs",
    [
        {"boxes": BOXES, "labels": CLASSES, "scores": SCORES},
        {
            "a": SCORES[None],
            "b": BOXES[None] / np.float32([96, 64] * 2),
            "c": np.float32([CLASSES]),
            "n": np.array([2]),
        },
        {"y": np.pad(np.column_stack([BOXES, SCORES, CLASSES]).astype("f"), ((0, 298), (0, 0)))[None]},
    ],
)
def test_a_model_that_suppresses_for_itself(outputs):
    result = result_of(find_task(model_giving(outputs), "detect", FEEDS, outputs), outputs, FIT, Thresholds())
    np.testing.assert_allclose(result.boxes, BOXES[::-1] * 2, atol=1e-4)
    assert result.classes.tolist() == [0, 7] and result.scores.tolist() == SCORES[::-1].tolist()


def test_a_list_of_zeros_says_nothing_of_the_boxes_scale():
    outputs = {"y": np.zeros((1, 300, 6), "f")}
    assert not find_task(model_giving(outputs), "detect", FEEDS, outputs)["normalized"]


def test_listed_boxes_may_be_centres_and_sizes():
    outputs = {"boxes": np.float32([[0.5, 0.5, 0.125, 0.25]] * 2), "labels": CLASSES, "scores": SCORES}
    result = result_of(find_task(model_giving(outputs), "detect", FEEDS, outputs), outputs, FIT, Thresholds())
    assert result.boxes[0].tolist() == [84, 48, 108, 80]


@pytest.mark.parametrize("background", [0, 2])
def test_no_object_is_no_class(background):
    logits = np.tile(np.eye(3, dtype="f")[background] * 9, (50, 1))
    logits[7] = 0, 9, 0
    outputs = {"boxes": np.tile(BOXES[0], (1, 50, 1)), "scores": logits[None]}
    with pytest.raises(ModelError, match="with the softmax"):
        find_task(model_giving(outputs), "detect", FEEDS, outputs)
    outputs["scores"] = (np.exp(logits) / np.exp(logits).sum(1, keepdims=True))[None]
    result = result_of(find_task(model_giving(outputs), "detect", FEEDS, outputs), outputs, FIT, Thresholds())
    assert result.classes.tolist() == [1 if background else 0]


def test_mask_coefficients_behind_the_scores_are_no_classes():
    random = np.random.default_rng(0)
    rows = [random.uniform(0, 64, (4, 126)), random.random((3, 126)), random.normal(size=(32, 126))]
    outputs = {"y": np.vstack(rows).astype("f")[None], "prototypes": np.zeros((1, 32, 16, 24), "f")}
    task = find_task(model_giving(outputs), "detect", FEEDS, outputs)
    assert (task["scores"]["start"], task["scores"]["stop"], task["objectness"]) == (4, 7, None)
    outputs["y"] = outputs["y"].repeat(4, 2)
    with pytest.raises(ModelError, match=r"prototypes.*--task detect"):
        find_task(model_giving(outputs), "segment", FEEDS, outputs)


@pytest.mark.parametrize("layout", ["chw", "hwc", "classes", "one logit"])
def test_each_form_of_mask(layout):
    mask = np.random.default_rng(0).integers(0, 2, (8, 12))
    scores = np.eye(5, dtype="f")[mask]
    forms = {"chw": scores.transpose(2, 0, 1), "hwc": scores, "classes": mask, "one logit": np.float32([mask - 0.5])}
    outputs = {"y": forms[layout][None]}
    result = result_of(find_task(model_giving(outputs), "segment", FEEDS, outputs), outputs, FIT, Thresholds())
    np.testing.assert_array_equal(result.mask, mask.repeat(16, 0).repeat(16, 1))


def test_any_outputs_are_read_or_refused():
    random, read = np.random.default_rng(0), 0
    for _ in range(600):
        outputs = {}
        for name in "abc"[: random.integers(1, 4)]:
            shape = (1,) * random.integers(2) + tuple(random.choice([0, 1, 2, 4, 5, 6, 126], random.integers(4)))
            values = random.random(tuple(min(size, 6) for size in shape[:-2]) + shape[-2:]) * random.choice([1, 90])
            outputs[name] = np.asarray(values).astype(random.choice(["f", "f", "f", "int64", "bool"]))
        model = model_giving(outputs)
        evident_detector(model, FEEDS, lambda _, outputs=outputs: outputs)
        for kind in TASKS:
            try:
                task = find_task(model, kind, FEEDS, outputs)
            except ModelError:
                continue
            read += bool(str(result_of(task, outputs, FIT, Thresholds())))
    assert read > 100
