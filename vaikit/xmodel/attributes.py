"""Attributes keep their exact XIR type, since the board's runtime aborts on an int32 where it expects a uint64."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

# A type's value is its protobuf field number. A `_LIST` holds a list, and a `_MAP` a dict keyed by strings. UNKNOWN
# stands for any type of a newer XIR, whose attribute is kept serialized.
AttrType = IntEnum(
    "AttrType",
    "UNKNOWN BOOL INT32 UINT32 INT64 UINT64 FLOAT DOUBLE STRING BYTES "
    "BOOL_LIST INT32_LIST UINT32_LIST INT64_LIST UINT64_LIST FLOAT_LIST DOUBLE_LIST STRING_LIST BYTES_LIST "
    "INT32_MAP UINT32_MAP INT64_MAP UINT64_MAP STRING_MAP BYTES_MAP "
    "INT32_LIST_MAP UINT32_LIST_MAP INT64_LIST_MAP UINT64_LIST_MAP STRING_LIST_MAP",
    start=3,
)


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
