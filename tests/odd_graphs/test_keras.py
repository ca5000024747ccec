"""Odd Keras models give what Keras gives. `python -m tests.odd_graphs` runs many more."""

import pytest

from tests.keras_frontend.building import save
from tests.odd_graphs.checking import check_model
from tests.odd_graphs.keras_graphs import odd_model


def check_seed(seed, folder):
    odd = odd_model(seed)
    path, arch = save(odd.model, odd.suffix, folder), ("ZCU104", "DPUCZDX8G_ISA1_B512")[seed % 4 == 3]
    return check_model(path, odd.feeds, odd.expected, folder, independent=odd.independent, arch=arch, **odd.options)


@pytest.mark.parametrize("seed", range(8))
def test_an_odd_model_gives_what_keras_gives(seed, tmp_path):
    assert check_seed(seed, tmp_path) in ("agrees", "batch refused", "warned")
