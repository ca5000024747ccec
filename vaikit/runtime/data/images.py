"""Prepares a picture as a model's input, and remembers where in that input the picture lies."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import DataError
from ..manifest import Json
from ..messages import shape_text
from .pictures import MODES, read_picture, resized

# A pixel of 0..255 becomes (pixel * scale - mean) / std, with the channels in `order`. `resize` is "stretch"; "crop",
# which keeps the aspect ratio and takes the centre `crop_share` of the shorter side; or "letterbox", which keeps the
# whole picture and its aspect ratio, between grey bars or, with `top_left`, in that corner.
_RAW = {"scale": 1.0, "mean": [0.0], "std": [1.0], "order": "rgb", "resize": "stretch", "crop_share": 1.0}
PREPROCESSING: dict[str, dict[str, Any]] = {
    "raw": _RAW,
    "unit": {**_RAW, "scale": 1 / 255},
    "tf": {**_RAW, "mean": [127.5], "std": [127.5]},
    "caffe": {**_RAW, "mean": [103.939, 116.779, 123.68], "order": "bgr"},
    "torch": {**_RAW, "scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
    "yolox": {**_RAW, "order": "bgr", "resize": "letterbox", "top_left": True},
}
IMAGE_SUFFIXES = {
    *(".jpeg", ".jpg", ".jpe", ".jfif", ".jif", ".pjpeg", ".mpo", ".jp2", ".png", ".webp", ".avif"),
    *(".bmp", ".dib", ".gif", ".tga", ".pbm", ".pgm", ".pnm", ".ppm", ".tif", ".tiff"),
}
LETTERBOX_GREY = 114  # The YOLO family is trained with it.


class FrameFit(NamedTuple):
    """A point (x, y) of a frame of `size` lies at `point * zoom + offset` in an input of `input_size`."""

    size: tuple[int, int]
    input_size: tuple[int, int]
    zoom: tuple[float, float] = (1.0, 1.0)
    offset: tuple[float, float] = (0.0, 0.0)


def image_axes(shape: Sequence[int | None]) -> tuple[int | None, int | None, int, bool] | None:
    """Returns the height, the width, the channels and whether those come first; or None if the shape is no image's."""
    if len(shape) == 2:
        return shape[0], shape[1], 1, False
    if len(shape) in (3, 4):
        first, middle, last = shape[-3:]
        if last is not None and last in MODES:
            return first, middle, last, False
        if first is not None and first in MODES:
            return middle, last, first, True
    return None


class ImageInput:
    """An ImageInput turns pictures into an input of `shape`, which is NHWC, NCHW, HWC, CHW or HW."""

    def __init__(self, preprocessing: Json | None, shape: Sequence[int | None], dtype: str = "float32") -> None:
        if preprocessing is None:
            raise DataError(
                "Pictures need the preprocessing that the model was trained with. "
                f"Compile with --preprocess and one of: {', '.join(PREPROCESSING)}."
            )
        if not (axes := image_axes(shape)):
            raise DataError(f"An input of shape {shape_text(shape)} is no image of 1, 3 or 4 channels. Give arrays.")
        self.height, self.width, self.channels, self.channels_first = axes
        self._rank, self._settings = len(shape), {**_RAW, **preprocessing}
        self.order = [2, 1, 0, 3] if self._settings["order"] == "bgr" and self.channels >= 3 else [0, 1, 2, 3]
        """Each of the input's channels comes from this channel of the picture."""
        scale, mean, std = (np.asarray(self._settings[key], np.float32) for key in ("scale", "mean", "std"))
        if not {mean.size, std.size} <= {1, self.channels}:
            raise DataError(
                f"The preprocessing is for {max(mean.size, std.size)} channels, but the model takes {self.channels}. "
                "Choose another, or give a mean and a std that fit."
            )
        levels = (np.arange(256, dtype=np.float32)[:, None].repeat(self.channels, 1) * scale - mean) / std
        # A model of whole numbers gets them rounded, unless that would leave only a few shades.
        self.levels = np.rint(levels) if np.dtype(dtype).kind != "f" and np.ptp(levels) > 100 else levels
        """This table gives the input's value for each pixel value and channel."""

    def fit(self, pixels: np.ndarray, opencv: bool = False) -> tuple[np.ndarray, FrameFit]:
        """Resizes a picture. A letterbox's bars are left for `letterbox` to add."""
        size = pixels.shape[1], pixels.shape[0]
        width, height = wanted = self.width or size[0], self.height or size[1]
        zooms, left, top = (width / size[0], height / size[1]), 0.0, 0.0
        if self._settings["resize"] == "letterbox":
            width, height = (max(1, round(side * min(zooms))) for side in size)
        elif self._settings["resize"] == "crop":
            step = min(size[0] / width, size[1] / height) * self._settings["crop_share"]
            left, top = max(0, size[0] - width * step) / 2, max(0, size[1] - height * step) / 2
        zoom = width / (size[0] - 2 * left), height / (size[1] - 2 * top)
        bars = (0, 0) if self._settings.get("top_left") else ((wanted[0] - width) // 2, (wanted[1] - height) // 2)
        offset = bars[0] - left * zoom[0], bars[1] - top * zoom[1]
        return resized(pixels, height, width, (top, left), opencv), FrameFit(size, wanted, zoom, offset)

    def prepare(self, pixels: np.ndarray, opencv: bool = False) -> tuple[np.ndarray, FrameFit]:
        """Returns a picture as the float32 input."""
        pixels, fit = self.fit(pixels, opencv)
        framed, inside = letterbox(fit, pixels.shape, np.full(self.channels, LETTERBOX_GREY, np.uint8))
        inside[:] = pixels
        planes = [self.levels[:, channel].take(framed[..., self.order[channel]]) for channel in range(self.channels)]
        image = np.stack(planes, 0 if self.channels_first else 2)
        return {2: planes[0], 3: image, 4: image[np.newaxis]}[self._rank], fit


def letterbox(fit: FrameFit, shape: Sequence[int], colour: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Makes an input with bars of `colour`, and returns it with the view of `shape` that is left for the picture."""
    (width, height), (rows, columns) = fit.input_size, shape[:2]
    left, top = (max(0, int(side)) for side in fit.offset)  # A crop's offset is negative.
    result, line = np.empty((height, width, len(colour)), colour.dtype), np.tile(colour, (width, 1))
    result[:top] = result[top + rows :] = line
    result[:, :left], result[:, left + columns :] = line[:left], line[left + columns :]
    return result, result[top : top + rows, left : left + columns]


def load_image(path: str | os.PathLike[str], preprocessing: Json, shape: Sequence[int | None]) -> np.ndarray:
    """Reads an image as float32 of `shape`: NHWC or NCHW (N becomes 1), HWC, CHW or HW. None keeps the file's size."""
    image = ImageInput(preprocessing, shape)
    return image.prepare(read_picture(path, image.channels))[0]
