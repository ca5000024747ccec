"""A node that the DPU could run may still fall back to the CPU. It then carries one of these reasons as a tag."""

from enum import Enum
from functools import partial

import onnx_ir as ir

from vaikit.ir.matching import VIEWS, is_op
from vaikit.records import Reason

# Stored models hold these keys, and the names of the members below, so neither may change.
_KEY = "vaikit.hold"
_OLDER_KEY = "vaikit.cpu_choice"
_benign = partial(Reason, is_benign=True)


class Fallback(Enum):
    REQUESTED = Reason(
        "Kept in float", "A layer named by --cpu stays on the CPU.", "", "Drop that --cpu.", flag="--cpu"
    )
    COMPLEX = _benign(
        "Complex arithmetic",
        "The DPU has no complex numbers, and int8 could not hold a spectrum's range.",
        "This node works on the real and imaginary parts of a complex tensor.",
        "Nothing is needed. Layers on real values, such as magnitudes, still go to the DPU.",
    )
    BESIDE_CPU = _benign(
        "Cheap work beside CPU operators",
        "Light work goes to the DPU only where it joins or continues DPU layers.",
        "This node works with operators on the CPU, so moving it would add a crossing or a rounding and save no time.",
        "Nothing is needed; it follows when those operators move.",
    )
    UNEVEN_INPUT = _benign(
        "Input features of unlike ranges",
        "An input is normalized in float where its features' spreads differ by over 16 times, or lie far from zero.",
        "With one int8 scale for the raw input, the small variations would be lost.",
        "Nothing is needed; normalize the data beforehand to drop this step.",
    )
    DECODED_OUTPUT = _benign(
        "Outputs decoded in float",
        "After the last weights, grids, large offsets and scales that differ by over 16 times are applied in float.",
        "With one int8 scale for the result, the small variations would be lost.",
        "Nothing is needed: it adds no crossing.",
    )
    BEFORE_LOGARITHM = _benign(
        "Feeds a logarithm",
        "The filters, magnitudes and mel banks before a logarithm stay in float.",
        "In int8, quiet values would round to zero, and the logarithm would magnify that error.",
        "Nothing is needed. The layers after the logarithm still go to the DPU.",
    )
    WAVEFORM = _benign(
        "Reads a waveform",
        "A transformer that makes its tokens from raw sound has its first convolution in float.",
        "In int8, quiet passages would round to zero, and a later norm would magnify that error.",
        "Nothing is needed. The convolutions after this one still go to the DPU.",
    )
    COORDINATES = _benign(
        "Sampling coordinates",
        "A grid of coordinates for warping an image is moved or transformed in float.",
        "In int8, the coordinates would lose their fractions of a pixel.",
        "Nothing is needed. The layers that predict the flow or the transform still go to the DPU.",
    )
    SCALING = _benign(
        "Scales for outliers",
        "The CPU scales and rotates what a transformer's layers read and write on the DPU.",
        "With one int8 scale for a tensor, its few large channels and tokens would leave no bits for the rest.",
        "Nothing is needed.",
    )
    SOFTMAX_TABLE = _benign(
        "Softmax as a table",
        "The DPU has no exponential, so the CPU looks it up for each int8 score.",
        "This node is part of the softmax between an attention's two products.",
        "Nothing is needed.",
    )
    ACCURACY = Reason(
        "Kept in float for accuracy",
        "--min-sqnr moves to the CPU the layers that lose the most accuracy for the time that the DPU saves on them.",
        "This node is part of such a layer.",
        "Ask for a lower --min-sqnr to let it move.",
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
    SLOWER = _benign(
        "Faster on the CPU",
        "Work goes to the DPU only where it repays its call and its conversions to and from int8.",
        "The whole run is estimated to be faster with this node on the CPU.",
        "Nothing is needed. --placement dpu puts all that it can on the DPU, outside loops.",
    )
    OVER_LIMIT = Reason(
        "Beyond the limit on DPU subgraphs",
        "Where there are more DPU subgraphs than --max-dpu-subgraphs allows, those that gain least stay on the CPU.",
        "This node is in one of them.",
        "Raise --max-dpu-subgraphs, or leave it out.",
        flag="--max-dpu-subgraphs",
    )
    BASELINE = Reason(
        "Baseline on the CPU",
        "--placement cpu keeps every node on the CPU.",
        "",
        "Leave out --placement cpu to use the DPU.",
        flag="--placement",
    )
    UNRECORDED = Reason(
        "Kept in float",
        "The DPU could run this node.",
        "It was left on the CPU when the model was partitioned.",
        "Compile from the original model, without --cpu, to move it.",
        flag="--cpu",
    )
    MOVEMENT = _benign(
        "Only moves data",
        "A call of the DPU must do some arithmetic to repay its cost.",
        "This node, and those joined to it that the DPU could run, only rearrange values.",
        "Nothing needs changing: the CPU does this without rounding.",
    )
    ELEMENTWISE = Reason(
        "Too little work for the DPU",
        "Element-wise work goes to the DPU only together with a convolution or a pool.",
        "There is none beside this node, so sending its values to the DPU would cost more than computing them.",
        "It follows its neighbours if they move to the DPU.",
    )
    OPERANDS = Reason(
        "Operands already on the CPU",
        "Values are combined where they already are, so that one tensor crosses to the DPU instead of several.",
        "The CPU makes or reads each input of this node.",
        "It follows the nodes before it if they move to the DPU.",
    )
    SCALES = _benign(
        "Keeps separate scales",
        "A Concat on the DPU gives all its inputs one int8 scale, which loses the smaller ones.",
        "The DPU does no arithmetic on this one's result, so the parts are joined in float.",
        "Nothing needs changing. To do without this step, make the parts separate outputs of the model.",
    )


_RESERVING = (
    Fallback.REQUESTED,
    Fallback.COMPLEX,
    Fallback.WAVEFORM,
    Fallback.SCALING,
    Fallback.SOFTMAX_TABLE,
    Fallback.ACCURACY,
    Fallback.SOURCE_ROUNDING,
    Fallback.SLOWER,
    Fallback.OVER_LIMIT,
    Fallback.BASELINE,
)


def set_fallback(node: ir.Node, why: Fallback | None) -> None:
    node.metadata_props.pop(_KEY, None)
    if why is not None:
        node.metadata_props[_KEY] = why.name


def fallback_of(node: ir.Node) -> Fallback | None:
    name = node.metadata_props.get(_KEY) or node.metadata_props.get(_OLDER_KEY)
    return None if name is None else Fallback[name.upper()]


def is_in_softmax_table(node: ir.Node | None) -> bool:
    return node is not None and fallback_of(node) is Fallback.SOFTMAX_TABLE


def hands_on(node: ir.Node | None) -> bool:
    """Tells whether the node passes a transformer's int8, unchanged, from one call of the DPU to the next."""
    return node is not None and node.op_type == "Identity" and fallback_of(node) is Fallback.SCALING


def is_mere_view(node: ir.Node) -> bool:
    """Tells whether the node is a view other than one that `hands_on`, which marks a position."""
    return is_op(node, *VIEWS) and not hands_on(node)


def is_reserved(node: ir.Node) -> bool:
    """Tells whether the node was put on the CPU beforehand, so that no rule may touch it."""
    return fallback_of(node) in _RESERVING
