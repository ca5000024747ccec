"""The user's calibration and evaluation data, as a stream of feeds for one model."""

from vaikit.data.samples import Samples, open_samples
from vaikit.data.synthetic import synthetic_samples

__all__ = ["Samples", "open_samples", "synthetic_samples"]
