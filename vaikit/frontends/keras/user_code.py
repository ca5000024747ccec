"""Reading a model runs no code but the user's own file, and with --trust the bytecode of Lambda layers."""

import base64
import builtins
import marshal
import opcode
import re
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vaikit.frontends.explanations import explained
from vaikit.frontends.keras.frameworks import tensorflow_for, tensorflow_session
from vaikit.frontends.options import ReadOptions

_MODULE = "vaikit_custom_layers"
_KERAS3_CODE = re.compile(rb"keras\.ops|from keras import .*\bops\b")
_MARSHAL_HEADER = 21  # A type byte and five counts come before a code object's instructions, since Python 3.11.


class UserCode:
    def __init__(self, options: ReadOptions, generation: int) -> None:
        self.trusts_file = options.trust
        self.names = {} if options.custom_layers is None else _run(Path(options.custom_layers), generation)
        """This holds what the --custom-layers file defines."""

    def find(self, name: str) -> Any:
        """Returns what the user wrote under this name, which Keras may have prefixed with "package>"."""
        found = self.names.get(name.rpartition(">")[2])
        package = str(getattr(found, "__module__", "")).partition(".")[0]
        return found if callable(found) and package not in ("keras", "tf_keras", "tensorflow") else None

    def defines(self, name: str) -> bool:
        return self.find(name) is not None


def _run(path: Path, generation: int) -> dict[str, Any]:
    module = types.ModuleType(_MODULE)
    module.__file__ = str(path)
    sys.modules[_MODULE] = module
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # The file may import its neighbours.
    try:
        with explained(f"{path}, which --custom-layers names, fails to load", "Mend that file."):
            source = path.read_bytes()
            if generation < 3 and not _KERAS3_CODE.search(source):
                vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_for_keras2}
            with tensorflow_session():
                exec(compile(source, str(path), "exec"), vars(module))
    finally:
        sys.path.remove(folder)
    return vars(module)


def _import_for_keras2(name: str, scope: Any = None, local: Any = None, parts: Any = (), level: int = 0) -> Any:
    """Code that was written for Keras 2 gets Keras 2, though `keras` and `tf.keras` now mean Keras 3."""
    inside = None if level else re.fullmatch(r"(tensorflow\.)?keras(\..+)?", name)
    found = builtins.__import__(f"tf_keras{inside[2] or ''}" if inside else name, scope, local, parts, level)
    means_tensorflow = found.__name__ == "tensorflow" or (inside and inside[1] and not parts)
    return tensorflow_for(2) if means_tensorflow else found


def is_this_pythons(encoded: str) -> bool:
    """Bytecode records no version, so this checks its layout. Running another Python's would crash the process."""
    blob = base64.decodebytes(encoded.encode("ascii", "replace"))
    length = int.from_bytes(blob[_MARSHAL_HEADER + 1 : _MARSHAL_HEADER + 5], "little")
    code = blob[_MARSHAL_HEADER + 5 :][:length]
    if not code or len(code) != length or length % 2 or blob[_MARSHAL_HEADER] & 0x7F != ord("s"):
        return False
    caches = opcode._inline_cache_entries  # type: ignore[attr-defined]
    names, offset = [], 0
    while offset < length:
        name = opcode.opname[code[offset]]
        end = offset + 2 + 2 * (caches.get(name, 0) if isinstance(caches, dict) else caches[code[offset]])
        if name == "CACHE" or name.startswith("<") or any(code[offset + 2 : end]):
            return False
        names.append(name)
        offset = end
    return "RESUME" in names and all(name in ("COPY_FREE_VARS", "MAKE_CELL") for name in names[: names.index("RESUME")])


def load_bytecode(encoded: str, defaults: Any, closure: Any, names: dict[str, Any]) -> Callable[..., Any]:
    code = marshal.loads(base64.decodebytes(encoded.encode("ascii")))
    cells = tuple(types.CellType(item) for item in closure or ())
    return types.FunctionType(code, names, code.co_name, tuple(defaults) if defaults else None, cells or None)
