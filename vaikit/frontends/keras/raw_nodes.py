"""Reads a TensorFlowOpLayer, in which TensorFlow 2.0 to 2.3 stored one node of a TensorFlow graph."""

from typing import Any

from vaikit.frontends.keras.call import LayerCall
from vaikit.frontends.keras.network import leaves

_FLOAT_TYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}


def raw_arguments(call: LayerCall) -> tuple[list[Any], dict[str, Any]]:
    """Returns the node's inputs, whose constants are stored apart, and its attributes, which are in protobuf's JSON."""
    if call.kwargs:
        return call.args, call.kwargs
    args = leaves(call.args)
    constants = call.layer.config.get("constants") or {}
    for position in sorted(constants, key=int):
        args.insert(int(position), constants[position])
    attributes = call.layer.config["node_def"].get("attr", {})
    return args, {"T": None} | {name: _attribute(item) for name, item in attributes.items() if name[0] != "_"}


def _attribute(tagged: dict[str, Any]) -> Any:
    ((tag, item),) = tagged.items()
    if tag == "type":
        return _FLOAT_TYPES.get(item, item.removeprefix("DT_").lower())
    if tag == "list":
        return [int(number) for number in item.get("i", ())]
    return int(item) if tag == "i" else item
