"""Fashion-MNIST (Zalando Research), and the photographs that scikit-image and scikit-learn ship."""

import gzip
from pathlib import Path

import numpy as np
from PIL import Image

FASHION = Path("/usr/share/datasets/fashion-mnist")

CALIBRATION_PHOTOGRAPHS = ("astronaut.png", "coffee.png", "rocket.jpg", "china.jpg", "gravel.png", "coins.png")
HELD_OUT_PHOTOGRAPHS = ("camera.png", "chelsea.png", "motorcycle_left.png", "flower.jpg", "brick.png", "ihc.png")


def fashion(split: str) -> tuple[np.ndarray, np.ndarray]:
    """NCHW images in 0..1 and their labels, for "train" or "t10k"."""
    if not FASHION.is_dir():
        raise SystemExit(f"{FASHION} is missing. Install Debian's dataset-fashion-mnist.")
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 1, 28, 28).astype(np.float32) / 255, labels.astype(np.int64)


def crops(packages: Path, names: tuple[str, ...], count: int, side: int) -> np.ndarray:
    """Seeded square crops, half of them mirrored, as NCHW in 0..1. `packages` is a site-packages folder."""
    folders = (packages / "skimage/data", packages / "sklearn/datasets/images")
    paths = [next(folder / name for folder in folders if (folder / name).exists()) for name in names]
    photographs = [Image.open(path).convert("RGB") for path in paths]
    random = np.random.default_rng(0)
    result = np.empty((count, 3, side, side), np.float32)
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        size = min(photograph.size) * random.uniform(0.4, 1)
        left, top = (random.uniform(0, extent - size) for extent in photograph.size)
        crop = photograph.resize((side, side), Image.Resampling.BILINEAR, (left, top, left + size, top + size))
        result[index] = np.asarray(crop)[:, :: random.choice((-1, 1))].transpose(2, 0, 1) / 255
    return result
