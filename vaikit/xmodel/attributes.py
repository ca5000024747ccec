"""Attributes keep their exact XIR type, since the board's runtime aborts on an int32 where it expects a uint64."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any


class AttrType(IntEnum):
    """The value is the protobuf field number. A `_LIST` holds a list, and a `_MAP` a dict keyed by strings."""

    UNKNOWN = 0
    """This stands for a type from a newer XIR. The value is the serialized attribute."""
    BOOL = 4
    INT32 = 5
    UINT32 = 6
    INT64 = 7
    UINT64 = 8
    FLOAT = 9
    DOUBLE = 10
    STRING = 11
    BYTES = 12
    BOOL_LIST = 13
    INT32_LIST = 14
    UINT32_LIST = 15
    INT64_LIST = 16
    UINT64_LIST = 17
    FLOAT_LIST = 18
    DOUBLE_LIST = 19
    STRING_LIST = 20
    BYTES_LIST = 21
    INT32_MAP = 22
    UINT32_MAP = 23
    INT64_MAP = 24
    UINT64_MAP = 25
    STRING_MAP = 26
    BYTES_MAP = 27
    INT32_LIST_MAP = 28
    UINT32_LIST_MAP = 29
    INT64_LIST_MAP = 30
    UINT64_LIST_MAP = 31
    STRING_LIST_MAP = 32


@dataclass(frozen=True, slots=True)
class Attribute:
    type: AttrType
    value: Any


Attributes = dict[str, Attribute]

_SCALAR_TYPES = {bool: "BOOL", int: "INT32", float: "FLOAT", str: "STRING", bytes: "BYTES"}


def infer_attributes(**values: Any) -> Attributes:
    """Types Python values: an int is int32 and a float is float32. Pass an `Attribute` for any other type."""
    return {
        name: value if isinstance(value, Attribute) else Attribute(AttrType[_type_name(name, value)], _plain(value))
        for name, value in values.items()
    }


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def _type_name(name: str, value: Any) -> str:
    value = _plain(value)
    if isinstance(value, list) and value:
        return f"{_type_name(name, value[0])}_LIST"
    if isinstance(value, dict) and value:
        return f"{_type_name(name, next(iter(value.values())))}_MAP"
    for python_type, type_name in _SCALAR_TYPES.items():
        if isinstance(value, python_type):
            return type_name
    raise TypeError(f"The XIR type of attribute {name} = {value!r} cannot be inferred; pass an Attribute.")
