"""How much work each `--effort` may do."""

import math
from dataclasses import dataclass, replace

from vaikit.arch import Target


@dataclass(frozen=True)
class Tolerance:
    """A circuit may multiply by these factors the noise that rounding its input and its output would leave anyway."""

    gated: float
    """A gate gets another ramp until it is within this. Its error has one sign over many pixels and channels, so the
    next layer adds that up faster than rounding noise."""
    most: float
    """Beyond this, the dearer, mixed circuits are tried."""


USUAL_TOLERANCE = Tolerance(gated=1.3, most=2)
# With this, a smoothed ReLU mostly gets by with one ramp.
APPROXIMATE_TOLERANCE = Tolerance(gated=12, most=12)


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
    global_macs: float
    """A shallow network with at most this much work for each sample also gets a global fit; see `fitting`."""
    tolerance: Tolerance = USUAL_TOLERANCE
    is_prescaled: bool = False
    """The CPU scales each layer's input, by constants that came from the data, so the ranges and the weights' widths
    are settled. No global fit is tried: on a transformer's few rows and many taps, it would mostly learn noise."""
    target: Target | None = None
    """With a target, each group of output channels has its own weight position, and sensitive layers get more bits."""


EFFORTS = {
    "default": Effort(
        samples=160,
        macs=1e11,
        held_values=1.6e7,
        rows=16384,
        layer_macs=2e9,
        block=600,
        weight_noises=(0.12, None),
        enough_db=12,
        global_macs=1e9,
    ),
    "high": Effort(
        samples=1024,
        macs=4e11,
        held_values=3.2e7,
        rows=32768,
        layer_macs=1e10,
        block=1200,
        weight_noises=(0.12, 0.03, 0.4, None),
        enough_db=60,
        global_macs=math.inf,
    ),
}


def effort_of(name: str, *, approximate: bool = False, target: Target | None = None) -> Effort:
    return replace(EFFORTS[name], tolerance=APPROXIMATE_TOLERANCE if approximate else USUAL_TOLERANCE, target=target)
