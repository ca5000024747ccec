"""Compile neural networks to machine code for AMD's DPUCZDX8G.

deployment = vaikit.compile("model.h5", arch="ZCU104", calib=images, output="build/net")
outputs = vaikit.load("build/net").run({"image": batch})

Public are the names in `__all__`, the exceptions in `vaikit.errors`, and `prepare` and `load` in `vaikit.qat`.
Every other module and name is private, and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from vaikit.errors import VaikitError

if TYPE_CHECKING:
    from vaikit.api import Deployment, compile, inspect, load

__version__ = "0.1.0"
__all__ = ["Deployment", "VaikitError", "compile", "inspect", "load"]


def __getattr__(name: str) -> Any:
    # The functions bring in NumPy and ONNX, which `vaikit --help` does without.
    if name in __all__:
        return getattr(importlib.import_module("vaikit.api"), name)
    raise AttributeError(f"module 'vaikit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
