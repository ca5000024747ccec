"""The runtime raises vaikit's own errors. In a deployment, this file is a copy of `vaikit.errors`."""

from vaikit.errors import DataError, DeploymentError, VaikitError

__all__ = ["DataError", "DeploymentError", "VaikitError"]
