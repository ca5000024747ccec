"""The readers' limits, which are defined in `vaikit.ir.limits`."""

from vaikit.ir.limits import *  # noqa: F403
