"""Draws a result on its picture."""

from __future__ import annotations

import colorsys
from pathlib import Path

import numpy as np

from ..data.pictures import read_picture
from ..files import staged_file
from ..messages import require
from .results import Detections, Result, Segmentation


def _colour(number: int) -> tuple[int, ...]:
    """Steps of the golden ratio keep the hues of neighbouring classes apart."""
    return tuple(round(255 * share) for share in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.8, 1))


def draw(picture: Path, result: Result, target: Path) -> None:
    """Writes a PNG file with the boxes, the tinted mask or the best class."""
    Image, ImageDraw = (
        require(f"PIL.{name}", "Drawing", "Install it with `pip3 install pillow`.") for name in ("Image", "ImageDraw")
    )
    pixels = read_picture(picture, 3)
    if isinstance(result, Segmentation):
        palette = np.array([_colour(number) for number in range(max(result.mask.max(), 0) + 1)], np.uint8)
        pixels = np.where(result.mask[..., None] > 0, pixels // 2 + palette[result.mask] // 2, pixels)
    image = Image.fromarray(pixels)
    pen = ImageDraw.Draw(image)
    if not isinstance(result, Segmentation):
        boxes = result.boxes.tolist() if isinstance(result, Detections) else [[0, 0, 0, 0]]
        for box, score, number in reversed(list(zip(boxes, result.scores, result.classes))):
            text, (left, right), (top, bottom) = f"{number}: {score:.2f}", sorted(box[::2]), sorted(box[1::2])
            pen.rectangle((left, top, right, bottom), outline=_colour(number), width=max(2, image.width // 320))
            pen.rectangle((left, top, left + 6 * len(text) + 4, top + 12), fill=_colour(number))
            pen.text((left + 2, top), text, fill=(0, 0, 0))
    with staged_file(target) as partial:
        image.save(partial, "PNG")
