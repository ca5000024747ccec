"""Reads and resizes pictures as uint8, with Pillow or, where that is missing, with OpenCV."""

from __future__ import annotations

import contextlib
import importlib
import os
from typing import Any

import numpy as np

from ..errors import DataError
from ..messages import require, shape_text

MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class UnreadableImage(DataError):
    """A file is named like an image, but is damaged or is something else."""


def _library(opencv: bool = False) -> tuple[Any, bool]:
    """Returns Pillow's Image module or cv2, and whether it is the latter. Pillow comes first, as in calibration."""
    if not opencv:
        with contextlib.suppress(ImportError):
            return importlib.import_module("PIL.Image"), False
    purpose = "Resizing with OpenCV" if opencv else "Without Pillow, reading and resizing pictures"
    package = "opencv-python-headless" if opencv else "pillow"
    return require("cv2", purpose, f"Install it with `pip3 install {package}`."), True


def pixels_of(picture: Any, channels: int) -> np.ndarray:
    """Takes a file's path, an image of Pillow's or a camera's frame, and gives height by width by `channels`."""
    if isinstance(picture, (str, os.PathLike)):
        return read_picture(picture, channels)
    if hasattr(picture, "getbands"):
        return _from_pillow(picture, channels, "The image")
    pixels = np.asarray(picture)
    if pixels.dtype == np.uint8 and pixels.size and pixels.ndim in (2, 3) and np.atleast_3d(pixels).shape[2] in MODES:
        return _with_channels(pixels, channels)
    found = "None, as a camera gives when it fails" if picture is None else f"{pixels.dtype} {shape_text(pixels.shape)}"
    raise DataError(
        f"A frame is uint8 of height x width x RGB, but this is {found}. "
        "Give the pixels as the camera gives them; `run` takes arrays that are prepared already."
    )


def read_picture(path: str | os.PathLike[str], channels: int) -> np.ndarray:
    """Reads a file as height by width by grey, RGB or RGBA, turned as its EXIF data says."""
    library, is_opencv = _library()
    if is_opencv:
        return _read_with_opencv(library, path, channels)
    try:
        with library.open(path) as file:
            return _from_pillow(importlib.import_module("PIL.ImageOps").exif_transpose(file), channels, path)
    except (OSError, ValueError, SyntaxError, library.DecompressionBombError) as error:
        raise UnreadableImage(f"Cannot read the image {path}: {error}") from error


def _from_pillow(image: Any, channels: int, name: object) -> np.ndarray:
    if image.mode[0] in "IF":  # Pillow would clip deep or float values instead of scaling them.
        return _with_channels(_as_bytes(np.asarray(image), name), channels)
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return np.atleast_3d(image.convert(MODES[channels]))


def _read_with_opencv(cv2: Any, path: str | os.PathLike[str], channels: int) -> np.ndarray:
    try:
        content = np.fromfile(path, np.uint8)
        pixels = cv2.imdecode(content, cv2.IMREAD_UNCHANGED) if channels == 4 else None
        if pixels is None or pixels.shape[2:] != (4,):  # These flags follow EXIF, but drop an alpha channel.
            pixels = cv2.imdecode(content, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    except (OSError, cv2.error) as error:
        raise UnreadableImage(f"Cannot read the image {path}: {error}") from error
    if pixels is None:
        raise UnreadableImage(f"Cannot read the image {path}: OpenCV does not know its format.")
    pixels = _as_bytes(pixels, path)
    return _with_channels(pixels[..., [2, 1, 0, 3][: pixels.shape[2]]] if pixels.ndim == 3 else pixels, channels)


def _as_bytes(pixels: np.ndarray, name: object) -> np.ndarray:
    """Scales 16-bit and float pictures to 0..255. One that would come out black or clipped is refused."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    scale: float | None
    if pixels.dtype.kind == "f":
        scale = 255 if high <= 1 else 1 if 16 <= high <= 255 else None
    else:
        scale = 1 / 257 if high == 0 or 255 < high < 2**16 else None
    if scale is None or not low >= 0:
        raise DataError(
            f"{name} holds {pixels.dtype} values in {low:.4g}..{high:.4g}, so it is unclear what stands for white. "
            "Save it with 8 bits or as floats in 0..1, or give the model's input as arrays."
        )
    return np.rint(pixels * scale).astype(np.uint8)


def _with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Converts between grey, RGB and RGBA as Pillow does."""
    pixels = np.atleast_3d(pixels)
    if pixels.shape[2] == channels:
        return pixels
    colours = pixels.repeat(3, 2) if pixels.shape[2] == 1 else pixels[..., :3]
    if channels == 1:  # These are ITU-R 601's weights, in 16 bits.
        return ((colours @ np.array([[19595], [38470], [7471]], np.int32) + 2**15) >> 16).astype(np.uint8)
    return colours if channels == 3 else np.pad(colours, ((0, 0), (0, 0), (0, 1)), constant_values=255)


def resized(pixels: np.ndarray, height: int, width: int, margins: tuple[float, float], opencv: bool) -> np.ndarray:
    """Resizes bilinearly what is left inside the top and bottom, and the left and right `margins`."""
    top, left = margins
    if pixels.shape[:2] == (height, width) and not top + left:
        return pixels
    library, is_opencv = _library(opencv)
    bottom, right = pixels.shape[0] - top, pixels.shape[1] - left
    if is_opencv:
        inner = pixels[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))]
        return np.atleast_3d(library.resize(inner, (width, height), interpolation=library.INTER_LINEAR))
    image = library.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.atleast_3d(image.resize((width, height), library.BILINEAR, (left, top, right, bottom)))
