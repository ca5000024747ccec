"""The example reads recordings as people save them, and turns tokens into text. Neither needs PyTorch."""

import numpy as np
import pytest
import soundfile

from examples import whisper


def test_a_long_stereo_recording_becomes_windows_at_16_khz(tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(31 * 8000) / 8000)
    soundfile.write(tmp_path / "call.wav", np.stack([tone / 2, 0 * tone], 1), 8000)
    windows = whisper.read_windows(tmp_path / "call.wav")
    assert windows.shape == (2, whisper.SAMPLES)
    expected = np.sin(2 * np.pi * 440 * np.arange(1000, 2000) / whisper.RATE) / 4
    np.testing.assert_allclose(windows[0, 1000:2000], expected, atol=1e-3)
    assert not windows[1, whisper.RATE :].any()


def test_a_file_that_is_no_recording_is_named(tmp_path):
    (tmp_path / "notes.wav").write_text("not sound")
    with pytest.raises(SystemExit, match=r"notes\.wav"):
        whisper.read_windows(tmp_path / "notes.wav")


def test_a_character_may_span_tokens():
    vocabulary = [b" caf".hex(), "c3", "a9"]
    assert whisper.text_of(np.array([[7, 0, 1, 2, 3, 3]]), vocabulary) == "café"
