"""Nodes that the DPU could run but that are better off on the CPU. Rewriting marks them; the mark is saved."""

from enum import Enum

import onnx_ir as ir

from vaikit.records import Reason

_KEY = "vaikit.hold"


class Hold(Enum):
    REQUESTED = Reason(
        "Kept in float",
        "A layer named by --cpu stays on the CPU.",
        "",
        "Drop that --cpu option to move it.",
    )
    COMPLEX = Reason(
        "Complex arithmetic",
        "The DPU has no complex numbers, and int8 could not hold a spectrum's range.",
        "This node works on the real and imaginary parts of a complex tensor.",
        "Nothing is needed. Layers on real values, such as magnitudes, still go to the DPU.",
    )
    BESIDE_CPU = Reason(
        "Cheap work beside CPU operators",
        "Light work goes to the DPU only where it joins or continues DPU layers.",
        "This node works with operators on the CPU, so moving it would add a crossing or a rounding and save no time.",
        "Nothing is needed; it follows when those operators move.",
    )
    UNEVEN_INPUT = Reason(
        "Input features of unlike ranges",
        "An input is normalized in float where its features' spreads differ by over 16 times, or lie far from zero.",
        "With one int8 scale for the raw input, the small variations would be lost.",
        "Nothing is needed; normalize the data beforehand to drop this step.",
    )
    DECODED_OUTPUT = Reason(
        "Outputs decoded in float",
        "After the last weights, grids, large offsets and scales that differ by over 16 times are applied in float.",
        "With one int8 scale for the result, the small variations would be lost.",
        "Nothing is needed: it adds no crossing.",
    )
    BEFORE_LOGARITHM = Reason(
        "Feeds a logarithm",
        "The filters, magnitudes and mel banks before a logarithm stay in float.",
        "In int8, quiet values would round to zero, and the logarithm would magnify that error.",
        "Nothing is needed. The layers after the logarithm still go to the DPU.",
    )
    COORDINATES = Reason(
        "Sampling coordinates",
        "A grid of coordinates for warping an image is moved or transformed in float.",
        "In int8, the coordinates would lose their fractions of a pixel.",
        "Nothing is needed. The layers that predict the flow or the transform still go to the DPU.",
    )
    SOURCE_ROUNDING = Reason(
        "Keeps the source's rounding",
        "A quantized source rounds a resize with aligned corners once.",
        "The DPU would need several steps, each with a rounding, and give other bytes.",
        "Turn align_corners off, or compile the float model.",
    )
    COMPILED_SO = Reason(
        "On the CPU in the compiled xmodel",
        "A rebuilt xmodel keeps its subgraphs, so that programs written for it still work.",
        "The compiler that made the file left this node to the CPU.",
        "Compile the quantized or the float model to have it placed anew.",
    )


def hold(node: ir.Node, why: Hold) -> None:
    node.metadata_props[_KEY] = why.name


def hold_of(node: ir.Node) -> Hold | None:
    name = node.metadata_props.get(_KEY)
    return None if name is None else Hold[name]


def is_reserved(node: ir.Node) -> bool:
    """Whether the user or a reader has put the node on the CPU beforehand, so that no rule may touch it."""
    return hold_of(node) in (Hold.REQUESTED, Hold.COMPLEX, Hold.SOURCE_ROUNDING)
