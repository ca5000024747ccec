"""Nodes that the DPU could run but that are better off on the CPU. Rewriting marks them; the mark is saved."""

from enum import Enum

import onnx_ir as ir

from vaikit.records import Reason

_KEY = "vaikit.hold"


class Hold(Enum):
    REQUESTED = Reason(
        "Kept in float by request",
        "A layer named by --cpu stays on the CPU.",
        "",
        "Drop that --cpu option to move it.",
    )
    BESIDE_CPU = Reason(
        "Cheap work beside CPU operators",
        "Light work goes to the DPU only where it joins or continues DPU layers.",
        "This node works with operators on the CPU, so moving it would add a crossing or a rounding and save no time.",
        "Nothing is needed; it follows when those operators move.",
    )
    SEPARATE_SCALES = Reason(
        "Outputs keep separate scales",
        "An int8 tensor has one scale, so a concatenation that only feeds outputs is done in float.",
        "On the DPU, the part with the smallest range would lose its precision.",
        "Nothing is needed; make the parts outputs of their own to skip the copy.",
    )
    UNEVEN_INPUT = Reason(
        "Input features of unlike ranges",
        "An input is normalized before it is quantized where its features' scales differ by more than 16 times.",
        "With one int8 scale for the raw input, the small features would be lost.",
        "Nothing is needed; normalize the data beforehand to drop this step.",
    )


def hold(node: ir.Node, why: Hold) -> None:
    node.metadata_props[_KEY] = why.name


def hold_of(node: ir.Node) -> Hold | None:
    name = node.metadata_props.get(_KEY)
    return None if name is None else Hold[name]


def held_reason(node: ir.Node) -> Reason | None:
    why = hold_of(node)
    return None if why is None else why.value
