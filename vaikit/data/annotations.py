"""Reads the true boxes and masks of pictures: YOLO's text files, COCO's JSON, and mask images."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from PIL import Image

from vaikit.data.labels import by_file_name, read_text, relabelled, with_labels
from vaikit.data.samples import Samples
from vaikit.errors import DataError
from vaikit.runtime.data.folders import find_files, kind_of
from vaikit.runtime.data.ports import to_numpy
from vaikit.runtime.data.reader import Sample


class TrueBoxes(NamedTuple):
    """Boxes are corners in the picture's pixels. A crowd is a region in which detections count neither way."""

    boxes: np.ndarray
    classes: np.ndarray
    crowds: np.ndarray


def true_boxes(label: Any) -> TrueBoxes:
    """Takes a sample's label, which Python code gives in the form of torchvision's targets."""
    if isinstance(label, TrueBoxes):
        return label
    key = next((key for key in ("labels", "classes") if isinstance(label, Mapping) and key in label), None)
    if key and "boxes" in label:
        boxes, classes = to_numpy(label["boxes"]).astype(float), to_numpy(label[key]).astype(int).ravel()
        if boxes.size == 4 * len(classes):
            crowds = to_numpy(label.get("iscrowd", np.zeros(len(classes)))).astype(bool)
            return TrueBoxes(boxes.reshape(-1, 4), classes, crowds)
    raise DataError("A detector's label is a dict of 'boxes', as rows of x1, y1, x2, y2 in pixels, and their 'labels'.")


def with_boxes(samples: Samples, source: Any, classes: int | None) -> Samples:
    """Gives the samples their boxes. With no `source`, YOLO's text files are looked for where YOLO keeps them."""
    if source is not None and not isinstance(source, str | os.PathLike):
        return with_labels(samples, source)
    if source is not None and not Path(source).is_dir():
        return relabelled(samples, by_file_name(_read_coco(Path(source), classes), samples, source))
    folder = samples.reader.folder
    if source is not None:
        file_of = _matching_files(Path(source), lambda file: file.suffix.lower() == ".txt", samples)
    elif folder and folder.kind == "image":
        file_of = _text_beside
        if not any(file_of(Sample({}, file=file)) for file in folder.files):
            return relabelled(samples, lambda sample: None)  # Sub-folders are no classes here.
    else:
        return samples
    return relabelled(samples, lambda sample: _read_yolo(file_of(sample), sample))


def with_masks(samples: Samples, source: Any) -> Samples:
    """Gives the samples their masks, from a folder of images named like the pictures, or from arrays."""
    if source is None:
        folder = samples.reader.folder  # Its sub-folders are no classes here.
        return relabelled(samples, lambda sample: None) if folder and folder.kind == "image" else samples
    if not (isinstance(source, str | os.PathLike) and Path(source).is_dir()):
        return with_labels(samples, source)
    file_of = _matching_files(Path(source), lambda file: kind_of(file) == "image", samples)
    return relabelled(samples, lambda sample: _read_mask(file, sample) if (file := file_of(sample)) else None)


def _matching_files(folder: Path, is_label: Callable[[Path], bool], samples: Samples) -> Callable[[Sample], Any]:
    files = filter(is_label, find_files(folder))
    entries = ((file.relative_to(folder).with_suffix("").as_posix(), file) for file in files)
    return by_file_name(entries, samples, folder)


def _text_beside(sample: Sample) -> Path | None:
    """The labels of images/val/a.jpg are in labels/val/a.txt, or else in a.txt beside it."""
    parts = list((sample.file or Path()).absolute().with_suffix(".txt").parts)
    beside = Path(*parts)
    if "images" in parts:
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return next((path for path in (Path(*parts), beside) if path.is_file()), None)


def _read_yolo(path: Path | None, sample: Sample) -> TrueBoxes:
    """A picture with no file has no objects. A line is a class, and then a box or a polygon in shares of the size."""
    if sample.fit is None:
        raise DataError(
            f"YOLO's labels are shares of a picture's size, but {sample.file} is no picture. Give pictures."
        )
    boxes, classes = [], []
    for number, line in enumerate(read_text(path).splitlines() if path else (), 1):
        try:
            values = np.array(line.split("#")[0].split(), float)
        except ValueError:
            values = np.full(1, np.nan)
        if not values.size:
            continue
        # A pose's box is followed by x, y and a visibility for each key point. A polygon has pairs, and no 2.
        visibility = set(values[7::3]) if values.size % 3 == 2 else set()
        if visibility and visibility <= {0, 1, 2} and (2 in visibility or values.size % 2 == 0):
            values = values[:5]
        if values.size < 5 or values.size % 2 == 0 or values[0] % 1 or not (abs(values[1:] - 0.5) <= 0.6).all():
            raise DataError(
                f"Line {number} of {path} is {line[:60]!r}. Give a class number, and then the box's centre x, "
                "centre y, width and height as shares of the picture's size, with spaces between and decimal points."
            )
        points = values[1:].reshape(-1, 2)
        if len(points) == 2:
            points = points[0] + [[-0.5], [0.5]] * points[1]
        boxes.append(np.concatenate([points.min(0), points.max(0)]) * (sample.fit.size * 2))
        classes.append(values[0])
    return TrueBoxes(np.reshape(boxes, (-1, 4)), np.array(classes, int), np.zeros(len(classes), bool))


_Pixels = Annotated[float, msgspec.Meta(gt=-1e9, lt=1e9)]


class _CocoImage(msgspec.Struct):
    id: int | str
    file_name: str


class _CocoAnnotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[_Pixels, _Pixels, _Pixels, _Pixels]
    iscrowd: int | bool = 0


class _CocoCategory(msgspec.Struct):
    id: int


class _CocoFile(msgspec.Struct):
    images: list[_CocoImage]
    annotations: list[_CocoAnnotation]
    categories: list[_CocoCategory]


def _read_coco(path: Path, classes: int | None) -> list[tuple[str, TrueBoxes]]:
    try:
        coco = msgspec.convert(json.loads(read_text(path)), _CocoFile, strict=False)
        numbers = _class_numbers(coco, classes, path)
        of_image: dict[str, list[_CocoAnnotation]] = {str(image.id): [] for image in coco.images}
        for annotation in coco.annotations:
            of_image.get(str(annotation.image_id), []).append(annotation)
        entries = []
        for image in coco.images:
            found = of_image[str(image.id)]
            boxes = np.reshape([each.bbox for each in found], (-1, 4))
            boxes[:, 2:] += boxes[:, :2]
            ids, crowds = [numbers[each.category_id] for each in found], [each.iscrowd for each in found]
            entries.append((image.file_name, TrueBoxes(boxes, np.array(ids, int), np.array(crowds, bool))))
    except (ValueError, KeyError, msgspec.ValidationError) as error:
        cause = f"it lacks the category {error}" if isinstance(error, KeyError) else error
        raise DataError(
            f"{path} is no COCO file of boxes ({cause}). Give one, or a folder of YOLO's labels."
        ) from error
    return entries


def _class_numbers(coco: _CocoFile, classes: int | None, path: Path) -> dict[int, int]:
    """COCO's 80 ids run to 90. Most models number them in order; some keep the ids, and have more classes."""
    ids = sorted({category.id for category in coco.categories})
    if classes is not None and len(ids) == classes + 1 and all(each.category_id != ids[0] for each in coco.annotations):
        ids = ids[1:]  # Some tools list a parent category, or the background, first.
    if len(ids) == classes:
        return {id: number for number, id in enumerate(ids)}
    if classes is None or classes - 2 <= max(ids, default=0) < classes or ids[:1] == [0]:
        return {id: id for id in ids}
    raise DataError(
        f"{path} lists {len(ids)} categories, but the model has {classes} classes, so it is unclear which is which. "
        "List all of the model's classes there, in its order."
    )


def _read_mask(path: Path, sample: Sample) -> np.ndarray:
    if sample.file and path.samefile(sample.file):
        raise DataError(f"{path} is both a picture of the data and a mask. Give the folder of the pictures alone.")
    try:
        with Image.open(path) as image:
            mask = np.atleast_3d(np.asarray(image))[..., : 1 if image.mode == "LA" else 3]
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read the mask {path}: {error}") from error
    if (mask != mask[..., :1]).any():
        raise DataError(f"The mask {path} is in colour. Save it as a grey or palette PNG of class numbers.")
    return mask[..., 0]
