"""Writes the flags that a reader's remedies name, ready to be pasted into a shell whatever a layer is called."""

from vaikit.ir.names import as_typed


def binding_flag(name: str, function: str = "file.py:function") -> str:
    return as_typed("--bind", f"{name}={function}")


def shape_flag(name: str, sizes: str = "...") -> str:
    return as_typed("--shape", f"{name}={sizes}")


def start_flags(name: str, sizes: str = "...") -> str:
    """With the shape given, nothing before the cut is read."""
    return f"{as_typed('--inputs', name)} {shape_flag(name, sizes)}"
