"""PyTorch's loaders as data."""

import numpy as np
import pytest

from vaikit.data import open_samples
from vaikit.ir.interface import Interface, Port

torch = pytest.importorskip("torch")

IMAGES, CLASSES = torch.arange(5 * 48.0).reshape(5, 3, 4, 4), torch.arange(5)
TARGETS = [{"boxes": torch.zeros(count, 4), "labels": torch.full((count,), count)} for count in range(5)]


@pytest.mark.parametrize("batch_size", [None, 1, 2, 3])
@pytest.mark.parametrize(
    ("dataset", "has_labels"),
    [
        (IMAGES, False),
        (IMAGES.to(torch.bfloat16).requires_grad_(), False),
        (torch.utils.data.TensorDataset(IMAGES), False),
        (torch.utils.data.TensorDataset(IMAGES, CLASSES), True),
        ([{"pixel_values": image, "labels": label} for image, label in zip(IMAGES, CLASSES, strict=True)], True),
        ([(image, index, "name.jpg") for index, image in enumerate(IMAGES)], True),
    ],
)
def test_a_loader_gives_its_samples_and_labels(dataset, has_labels, batch_size):
    batches = read(torch.utils.data.DataLoader(dataset, batch_size))
    assert [batch.samples[0].label for batch in batches] == (list(range(5)) if has_labels else [None] * 5)


@pytest.mark.parametrize("kind", [tuple, list])
def test_a_detectors_loader_gives_each_picture_its_targets(kind):
    pairs = list(zip(IMAGES, TARGETS, strict=True))
    batches = read(torch.utils.data.DataLoader(pairs, 2, collate_fn=lambda batch: kind(zip(*batch, strict=True))))
    assert all(batch.samples[0].label is target for batch, target in zip(batches, TARGETS, strict=True))


def read(loader):
    batches = list(open_samples(loader, Interface((Port("x", "float32", (1, 3, 4, 4), True),), ())).calls())
    np.testing.assert_array_equal(np.concatenate([batch.feeds["x"] for batch in batches]), IMAGES)
    return batches
