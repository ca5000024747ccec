"""This package gives the user's calibration and evaluation data as a stream of feeds for one model."""

from vaikit.data.samples import Samples, is_one_shot, open_samples
from vaikit.data.synthetic import synthetic_samples

__all__ = ["Samples", "is_one_shot", "open_samples", "synthetic_samples"]
