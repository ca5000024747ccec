"""How much work each `--effort` may do."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    samples: int
    """The weights are fitted to at most this many, and fewer where they would exceed `macs` or `held_values`."""
    macs: float
    """The work of one pass over those samples."""
    held_values: float
    """The size of their largest tensor."""
    rows: int
    """One layer is fitted to at most this many pixels, and fewer where they would exceed `layer_macs`."""
    layer_macs: float
    block: int
    """How many of a layer's taps are rounded together."""
    weight_noises: tuple[float | None, ...]
    """An attempt for each: the balance that `equalize` is given, or None for no equalization. The best is kept."""
    enough_db: float
    """No more attempts are made once the DPU's outputs are this good."""


EFFORTS = {
    "default": Effort(
        samples=160,
        macs=2.5e10,
        held_values=1.6e7,
        rows=8192,
        layer_macs=1.5e8,
        block=192,
        weight_noises=(0.5, None),
        enough_db=12,
    ),
    "high": Effort(
        samples=1024,
        macs=4e11,
        held_values=3.2e7,
        rows=32768,
        layer_macs=1e10,
        block=1200,
        weight_noises=(0.5, 0.12, 2, None),
        enough_db=60,
    ),
}
