"""This is the part of the probe that runs on the board. It needs Python 3.9, NumPy and `vaikit.runtime`."""

XMODEL = "probe.xmodel"
TRIAL_DATA = "trials.npz"
BASELINE = "proven_forms"
