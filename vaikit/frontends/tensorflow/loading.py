"""Imports TensorFlow, and keeps its log off the user's terminal."""

import contextlib
import os
import sys
from collections.abc import Iterator

from vaikit.frontends.extras import import_extra, silenced

_STDERR = 2


@contextlib.contextmanager
def quiet_tensorflow(purpose: str) -> Iterator[None]:
    """Inside, TensorFlow is imported and silent. `purpose` starts the message if it is missing."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with _native_log_discarded(), silenced():
        import_extra("tensorflow", "tensorflow", purpose)
        yield


@contextlib.contextmanager
def _native_log_discarded() -> Iterator[None]:
    """TensorFlow's C++ writes some lines straight to the descriptor, whatever its log level."""
    sys.stderr.flush()
    saved = os.dup(_STDERR)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR)
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, _STDERR)
        os.close(saved)
