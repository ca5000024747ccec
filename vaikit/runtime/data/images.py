"""Reads image files and prepares them as a model's input."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DataError
from ..manifest import Json
from ..messages import require, shape_text

# A pixel of 0..255 becomes (pixel * scale - mean) / std, with the channels in `order`. `resize` is "stretch", or
# "crop", which keeps the aspect ratio and takes the centre `crop_share` of the shorter side.
_RAW = {"scale": 1.0, "mean": [0.0], "std": [1.0], "order": "rgb", "resize": "stretch", "crop_share": 1.0}
PREPROCESSING: dict[str, dict[str, Any]] = {
    "raw": _RAW,
    "unit": {**_RAW, "scale": 1 / 255},
    "tf": {**_RAW, "mean": [127.5], "std": [127.5]},
    "caffe": {**_RAW, "mean": [103.939, 116.779, 123.68], "order": "bgr"},
    "torch": {**_RAW, "scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
}
IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_IMAGE_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class UnreadableImage(DataError):
    """A file is named like an image, but is damaged or is something else."""


def load_image(path: str | os.PathLike[str], preprocessing: Json, shape: Sequence[int | None]) -> np.ndarray:
    """Reads an image as float32 of `shape`: NHWC or NCHW (N becomes 1), HWC, CHW or HW. None keeps the file's size."""
    settings = {**_RAW, **preprocessing}
    height, width, channels, channels_first = _image_layout(shape)
    pixels = _read_pixels(path, height, width, channels, settings)
    if settings["order"] == "bgr" and channels >= 3:
        pixels = pixels[..., [2, 1, 0, 3][:channels]]
    mean, std = (np.asarray(settings[key], np.float32) for key in ("mean", "std"))
    if not {mean.size, std.size} <= {1, channels}:
        raise DataError(
            f"The preprocessing is for {max(mean.size, std.size)} channels, but the model takes {channels}. "
            "Choose another, or give a mean and a std that fit."
        )
    pixels = (pixels * np.float32(settings["scale"]) - mean) / std
    pixels = np.ascontiguousarray(pixels.transpose(2, 0, 1) if channels_first else pixels, np.float32)
    return {2: pixels[..., 0], 3: pixels, 4: pixels[np.newaxis]}[len(shape)]


def _image_layout(shape: Sequence[int | None]) -> tuple[int | None, int | None, int, bool]:
    if len(shape) == 2:
        return shape[0], shape[1], 1, False
    if len(shape) in (3, 4):
        first, middle, last = shape[-3:]
        if last is not None and last in _IMAGE_MODES:
            return first, middle, last, False
        if first is not None and first in _IMAGE_MODES:
            return middle, last, first, True
    raise DataError(f"An input of shape {shape_text(shape)} is no image of 1, 3 or 4 channels. Give arrays instead.")


def _read_pixels(path: Any, height: int | None, width: int | None, channels: int, settings: Json) -> np.ndarray:
    Image = require("PIL.Image", "Reading images", "Install it with `pip3 install pillow`.")
    try:
        with Image.open(path) as file:
            image = importlib.import_module("PIL.ImageOps").exif_transpose(file)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it.
                image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
            if "transparency" in image.info:
                image = image.convert("RGBA")
            image = image.convert(_IMAGE_MODES[channels])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableImage(f"Cannot read the image {path}: {error}") from error
    size = (width or image.width, height or image.height)
    box = None
    if settings["resize"] == "crop":
        zoom = min(image.width / size[0], image.height / size[1]) * settings["crop_share"]
        left, top = max(0, image.width - size[0] * zoom) / 2, max(0, image.height - size[1] * zoom) / 2
        box = (left, top, image.width - left, image.height - top)
    image = image.resize(size, Image.BILINEAR, box)
    return np.asarray(image, np.float32).reshape(size[1], size[0], channels)
