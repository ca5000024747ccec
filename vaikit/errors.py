"""The errors that vaikit reports to its user. Each message names a cause and a remedy."""


class VaikitError(Exception):
    """A stated problem with the model, the data or the result."""


class TargetError(VaikitError):
    """The board, DPU name or fingerprint is unknown or unsupported."""


class ModelError(VaikitError):
    """The model cannot be read or cannot be run."""


class DataError(VaikitError):
    """Calibration, evaluation or input data does not fit the model."""


class MachineCodeError(VaikitError):
    """Machine code is malformed, or cannot be generated, or fails a safety check."""


class DeploymentError(VaikitError):
    """A deployment folder cannot be written or opened."""
