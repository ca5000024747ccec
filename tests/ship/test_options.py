"""The Python API's arguments are checked before the model is read."""

import pytest

import vaikit


@pytest.mark.parametrize(
    ("option", "choices"),
    [
        ("backend", "native, vitis"),
        ("placement", "fastest, dpu, cpu"),
        ("attention", "cpu, dpu"),
        ("task", "classify, detect, segment"),
        ("effort", "default, high"),
    ],
)
def test_an_unknown_word_is_refused_with_the_choices(tmp_path, option, choices):
    with pytest.raises(vaikit.VaikitError, match=f"The {option} 'most' is unknown. Choose one of: {choices}."):
        vaikit.compile(tmp_path / "absent.onnx", "ZCU104", output=tmp_path / "out", **{option: "most"})
