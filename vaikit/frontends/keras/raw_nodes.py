"""Reads a TensorFlowOpLayer, in which TensorFlow 2.0 to 2.3 stored one node of a TensorFlow graph."""

from typing import Any

from vaikit.frontends.keras.call import LayerCall
from vaikit.frontends.keras.network import leaves

_FLOAT_TYPES = {"DT_FLOAT": "float32", "DT_DOUBLE": "float64", "DT_HALF": "float16"}
_TYPE_ATTRIBUTES = ("T", "N", "Tidx", "Tshape", "Tperm", "Tdim", "Tpaddings", "Tmultiples", "Index", "SrcT", "Tlen")


def unpack_node(call: LayerCall) -> None:
    """Gives the call the node's inputs and attributes as its arguments, as if it called a function.

    Constant inputs are stored apart from the others, and attributes are in protobuf's JSON.
    """
    call.args = leaves(call.args)
    constants = call.option("constants", {})
    for position in sorted(constants, key=int):
        call.args.insert(int(position), constants[position])
    attributes = call.option("node_def").get("attr", {})
    call.kwargs = {name: _attribute(item) for name, item in attributes.items() if name[0] != "_"}
    call.ignore(*_TYPE_ATTRIBUTES)


def _attribute(tagged: dict[str, Any]) -> Any:
    ((tag, item),) = tagged.items()
    if tag == "type":
        return _FLOAT_TYPES.get(item, item.removeprefix("DT_").lower())
    if tag == "list":
        return [int(number) for number in item.get("i", ())]
    return int(item) if tag == "i" else item
