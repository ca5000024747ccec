#!/usr/bin/env python3
"""Run the vaikit deployment in this folder, on the board.

    python3 run.py --selftest              check the DPU against stored outputs, byte for byte
    python3 run.py --benchmark             measured times beside the estimates
    python3 run.py IN.npz -o OUT.npz       arrays by input name; a .npy or image files do for one input

    from run import load
    outputs = load().run({"image": batch})

It needs Python 3.9, numpy, and the board's vart and xir. It imports onnxruntime only for a CPU subgraph that is more
than a softmax, sigmoid or reshape, and Pillow only to read images.
"""

from __future__ import annotations

import hashlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_FOLDER = Path(__file__).parent.resolve()


def _import_runtime() -> Any:
    """Imports the package beside this file under a name made from its path, so that two deployments never share one."""
    name = f"_vaikit_runtime_{hashlib.sha256(os.fsencode(_FOLDER)).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, _FOLDER / "_vaikit_runtime/__init__.py")
    if not (spec and spec.loader and os.path.isfile(str(spec.origin))):
        text = f"{_FOLDER / '_vaikit_runtime'} is missing. Copy the whole deployment folder."
        raise SystemExit(f"Error: {text}") if __name__ == "__main__" else ImportError(text)
    if name not in sys.modules:
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


_runtime = _import_runtime()
globals().update({name: value for name, value in vars(_runtime).items() if not name.startswith("_")})


def load(folder: str | os.PathLike[str] | None = None) -> Any:
    """Opens the deployment in `folder`, by default the one that holds this file, on the board's DPU."""
    return _runtime.load(_FOLDER if folder is None else folder)


def main(arguments: Sequence[str] | None = None) -> int:
    return _runtime.main(_FOLDER, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
