"""Reads sound files as the waveforms that a model takes."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from ..errors import DataError
from ..manifest import Json
from ..messages import require, shape_text
from .ports import sample_shape


def read_sound(path: Path) -> tuple[np.ndarray, int]:
    """Gives frames by channels in -1..1, and the sample rate."""
    soundfile = require("soundfile", "Reading sound", "Install it with `pip3 install soundfile`.")
    try:
        frames, rate = soundfile.read(bytes(path), dtype="float32", always_2d=True)
    except RuntimeError as error:
        raise DataError(f"Cannot read the sound {path} ({error}). Convert it to a 16-bit PCM WAV file.") from error
    if not len(frames):
        raise DataError(f"{path} holds no sound. Remove it.")
    return frames, rate


def resampled(frames: np.ndarray, rate: int, wanted: int, path: Path) -> np.ndarray:
    purpose = f"{path} is sampled at {rate} Hz, and the model takes {wanted} Hz. Resampling"
    soxr = require("soxr", purpose, "Install it with `pip3 install soxr`, or resample the file.")
    return soxr.resample(frames, rate, wanted)


def clips(frames: np.ndarray, port: Json) -> tuple[list[np.ndarray], int]:
    """Cuts a sound into consecutive clips of the input's shape, and counts the frames left over at its end.

    A sound that is too short for one clip is padded with silence.
    """
    shape = list(sample_shape(port) or [None])
    sizes = [size for size in shape if size != 1]
    channels = 2 if len(sizes) == 2 and 2 in sizes else 1
    if len(sizes) != channels:
        raise DataError(
            f"Input {port['name']!r} takes {shape_text(shape)}, which is no waveform. "
            "Compute the model's features from the WAV files and give them as arrays."
        )
    if frames.shape[1] != channels:
        frames = frames.mean(1, keepdims=True).repeat(channels, 1)
    if np.dtype(port["dtype"]).kind == "i":
        frames = np.clip(np.rint(frames * 2**15), -(2**15), 2**15 - 1)
    length = len(frames) if None in sizes else math.prod(size or 1 for size in sizes) // channels
    frames = np.pad(frames, ((0, max(0, length - len(frames))), (0, 0)))
    cuts = (frames[start : start + length] for start in range(0, len(frames) - length + 1, length))
    dims = [size or -1 for size in shape]
    return [(clip.T if sizes[0] == 2 else clip).reshape(dims) for clip in cuts], len(frames) % length
