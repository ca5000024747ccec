"""These standard ONNX operators can be rewritten for the DPU, on the conditions that follow them."""

import math
from collections.abc import Iterable
from itertools import cycle

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.constraints.checks import ConstraintSet, shape_text
from vaikit.constraints.contraction import contraction_of
from vaikit.constraints.sampling import MAX_RUNS, MAX_SELECTED_CHANNELS, ascending_runs, resampling, selected_indices
from vaikit.ir.matching import VIEWS, computed_operands, is_op, operand, parameter, readers_beyond
from vaikit.ir.names import as_typed
from vaikit.ir.nodes import constant_of, is_read, known_shape, static_shape

CONVOLUTIONS = ("Conv", "ConvTranspose")
PRODUCTS = ("MatMul", "Gemm", "Einsum")
WINDOW_POOLS = ("MaxPool", "AveragePool")
REDUCTIONS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin")
ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Sum", "Mean", "Pow", "BatchNormalization")
ACTIVATIONS = ("Relu", "Clip", "Max", "Min", "LeakyRelu", "PRelu", "Abs", "HardSigmoid", "HardSwish")
MOVEMENTS = ("Concat", "Split", "Slice", "Gather", "Pad", "Tile", "Expand", "Resize", "DepthToSpace", "SpaceToDepth")
REWRITABLE = (*CONVOLUTIONS, *PRODUCTS, *WINDOW_POOLS, *REDUCTIONS, *ARITHMETIC, *ACTIVATIONS, *MOVEMENTS, *VIEWS)

# All inputs of these are data; the other operators take one tensor, then parameters.
_MANY_OPERANDS = ("Add", "Sub", "Mul", "Sum", "Mean", "Max", "Min", "Concat")
_MAX_CLIP_OFFSET = 8
_MAX_WRITTEN_OUT = 2**26

TENSORS = ConstraintSet()
FORMS = ConstraintSet()


def has_dpu_form(node: ir.Node) -> bool:
    return is_op(node, *REWRITABLE)


def can_rewrite(node: ir.Node, target: Target) -> bool:
    return has_dpu_form(node) and not TENSORS.violations(node, target) and not FORMS.violations(node, target)


def is_weight_layer(node: ir.Node) -> bool:
    return is_op(node, *CONVOLUTIONS, *PRODUCTS) and len(computed_operands(node)) == 1


def clip_bounds(node: ir.Node) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Returns the constant lower and upper bound of a Clip, Max or Min, with None for an open side."""
    if node.op_type == "Clip":
        low, high = parameter(node, 1), parameter(node, 2)
    else:
        arrays = [array for value in node.inputs if (array := constant_of(value)) is not None]
        stack = np.stack(np.broadcast_arrays(*arrays)) if arrays else None
        low = stack.max(axis=0) if stack is not None and node.op_type == "Max" else None
        high = stack.min(axis=0) if stack is not None and node.op_type == "Min" else None
    # Exporters write an open side as the largest float.
    return (None if low is None or low.max() < -1e30 else low, None if high is None or high.min() > 1e30 else high)


def _data(node: ir.Node) -> list[ir.Value]:
    inputs = node.inputs if is_op(node, *_MANY_OPERANDS, *PRODUCTS) else node.inputs[:1]
    return [*(value for value in inputs if value is not None), node.outputs[0]]


def _is_fixed(node: ir.Node) -> bool:
    """Tells whether the node's shapes and parameters are known, so that its form can be judged."""
    known = all(static_shape(value) and math.prod(known_shape(value)) for value in (operand(node), *node.outputs))
    return known and computed_operands(node) == [operand(node)]


def _shape_remedy(node: ir.Node) -> tuple[str, str]:
    return shape_remedy(node.graph.inputs if node.graph is not None else [])


def shape_remedy(inputs: Iterable[ir.Value]) -> tuple[str, str]:
    """Returns the advice for a model with these inputs, and the flag that it names."""
    options = [
        as_typed("--shape", f"{each.name}={_shape_to_fill(each)}") for each in inputs if static_shape(each) is None
    ]
    if not options:
        return "The size depends on the data, so no --shape can fix it: pad to a fixed size in the model.", ""
    return f"Pass {' '.join(options)}, with the sizes that you will run.", "--shape"


def _shape_to_fill(value: ir.Value) -> str:
    """Returns a shape with a batch of 1, and a letter for each other unknown size."""
    if value.shape is None:
        return "1,..."
    letters = cycle("NMLKJ")
    sizes = (size if isinstance(size, int) else next(letters) if axis else 1 for axis, size in enumerate(value.shape))
    return ",".join(map(str, sizes))


@TENSORS.add(cause="Unknown dimension", remedy=_shape_remedy)
def static_shapes(node: ir.Node, target: Target) -> str | None:
    """The DPU's program is built for fixed shapes."""
    unknown = [value for value in _data(node) if static_shape(value) is None]
    return f"'{unknown[0].name}' is {shape_text(unknown[0])}." if unknown else None


@TENSORS.add(
    cause="Not float32",
    remedy="Nothing is needed for indices, masks and sizes. Cast real data to float32.",
    is_benign=True,
)
def float_tensors(node: ir.Node, target: Target) -> str | None:
    """Only float32 tensors are quantized for the DPU."""
    other = [value for value in _data(node) if value.dtype != ir.DataType.FLOAT]
    if not other:
        return None
    return f"'{other[0].name}' is {other[0].dtype.name.lower() if other[0].dtype else 'of unknown type'}."


@TENSORS.add(
    cause="Scalar or empty tensor", remedy="Nothing is needed: it costs the CPU next to nothing.", is_benign=True
)
def tensors_with_elements(node: ir.Node, target: Target) -> str | None:
    """A DPU tensor has at least one axis and one element."""
    for value in (*(value for value in _data(node) if value.const_value is None), *node.outputs[1:]):
        shape = static_shape(value)
        if shape is not None and (not shape or 0 in shape):
            return f"'{value.name}' is {shape_text(value)}."
    return None


@TENSORS.add(cause="Infinite constant", remedy="Check the weights; a mask of infinities belongs on the CPU.")
def finite_constants(node: ir.Node, target: Target) -> str | None:
    """Constants must be finite to be quantized."""
    for value in () if is_op(node, "Clip") else node.inputs:
        array = constant_of(value)
        if value is not None and array is not None and array.dtype.kind == "f" and not np.isfinite(array).all():
            return f"'{value.name}' holds an infinity or a NaN."
    return None


def _product_remedy(node: ir.Node) -> tuple[str, str]:
    def passes(each: ir.Node) -> bool:
        return is_op(each, *VIEWS, "Mul", "Div", "Add", "Where")

    beside = (*readers_beyond(node.outputs[0], passes), *node.predecessors())
    weights = (each for before in node.predecessors() if passes(before) for each in before.predecessors())
    if any(is_op(each, "Softmax") for each in (*beside, *weights)):
        return "--attention dpu moves both products of an attention of fixed sizes, outside loops.", "--attention"
    return "If one operand never changes, make it a weight.", ""


@FORMS.add(*PRODUCTS, cause="MatMul of two computed tensors", remedy=_product_remedy)
def one_constant_operand(node: ir.Node, target: Target) -> str | None:
    """The DPU multiplies only by constant weights."""
    operands = [value for value in node.inputs[:2] if value is not None and value.const_value is None]
    if len(operands) < 2:
        return None
    return f"Both operands are dynamic activations ({' and '.join(shape_text(value) for value in operands)})."


@FORMS.add("Einsum", cause="Einsum that is no matrix product", remedy="Write it as MatMul, Transpose and ReduceSum.")
def plain_einsum(node: ir.Node, target: Target) -> str | None:
    """An Einsum has two operands, takes no diagonal, and sums only over axes that both have."""
    if any(value is None or value.shape is None for value in node.inputs) or contraction_of(node) is not None:
        return None
    return f"The equation is '{node.attributes.get_string('equation', '')}'."


@FORMS.add(
    *(name for name in REWRITABLE if name not in (*_MANY_OPERANDS, "MatMul", "Einsum", "Gather", *VIEWS)),
    cause="Computed parameter",
    remedy="If the value never changes, make it a constant.",
)
def constant_parameters(node: ir.Node, target: Target) -> str | None:
    """Weights, divisors, exponents, bounds and sizes must be constants."""
    parameters = node.inputs[2:] if is_op(node, "Gemm") else node.inputs[1:]
    computed = [value for value in parameters if value is not None and value.const_value is None]
    return f"'{computed[0].name}' is computed at run time." if computed else None


@FORMS.add("Gather", cause="Look-up", remedy="Nothing is needed: an embedding only copies rows.", is_benign=True)
def constant_indices(node: ir.Node, target: Target) -> str | None:
    """The DPU reads fixed addresses, so a gather's indices must be constants."""
    indices = operand(node, 1)
    return f"'{indices.name}' is computed at run time." if indices.const_value is None else None


@FORMS.add(*CONVOLUTIONS, *PRODUCTS, cause="Too many groups", remedy="Share the weights, as a convolution does.")
def groups_written_out(node: ir.Node, target: Target) -> str | None:
    """Weights in groups, other than depthwise ones, are written out with zeros, to at most 2^26 values."""
    weights = next((value for value in node.inputs[:2] if value is not None and value.const_value is not None), None)
    groups = _groups(node)
    if weights is None or groups == 1 or (count := groups * math.prod(known_shape(weights))) <= _MAX_WRITTEN_OUT:
        return None
    return f"With {groups} groups they would be {count}."


def _groups(node: ir.Node) -> int:
    if is_op(node, *PRODUCTS):
        contraction = contraction_of(node)
        return 1 if contraction is None else contraction.groups
    groups, shape = node.attributes.get_int("group", 1), node.outputs[0].shape
    is_depthwise = shape is not None and shape[1] == groups
    return 1 if is_depthwise else groups


@FORMS.add(
    *CONVOLUTIONS,
    *WINDOW_POOLS,
    cause="3-D window",
    remedy="Use a plain 3-D layer, or a 2-D layer on each frame and then a 1-D one over time.",
)
def two_spatial_axes(node: ir.Node, target: Target) -> str | None:
    """A window slides along one or two axes, unless it is a plain 3-D one.

    That is not transposed, has no groups if it spans both time and space, and as a pool counts its padding and has no
    ceil_mode.
    """
    shape = operand(node).shape
    # Plain 3-D layers have become 2-D ones by now, unless another constraint is in their way.
    if shape is None or len(shape) <= 4 or TENSORS.violations(node, target):
        return None
    return f"This one slides along {len(shape) - 2}."


@FORMS.add(*WINDOW_POOLS, cause="Unusual pool", remedy="Use a plain pool, and upsample in place of unpooling.")
def plain_pool(node: ir.Node, target: Target) -> str | None:
    """A pool has no dilation and gives no indices."""
    if any(dilation != 1 for dilation in node.attributes.get_ints("dilations", ())):
        return f"The dilations are {tuple(node.attributes.get_ints('dilations', ()))}."
    return "Its indices are used." if any(map(is_read, node.outputs[1:])) else None


@FORMS.add("BatchNormalization", cause="BatchNorm in training mode", remedy="Export the model in inference mode.")
def inference_statistics(node: ir.Node, target: Target) -> str | None:
    """BatchNorm uses stored statistics."""
    return "This one computes its own." if node.attributes.get_int("training_mode", 0) else None


@FORMS.add("Div", cause="Division by zero", remedy="Check the divisor.")
def nonzero_divisor(node: ir.Node, target: Target) -> str | None:
    """A division becomes a multiplication by the reciprocal."""
    divisor = parameter(node, 1)
    return "The divisor holds a zero." if divisor is not None and not divisor.all() else None


@FORMS.add("Pow", cause="Power", remedy="Write a whole power as products.")
def square(node: ir.Node, target: Target) -> str | None:
    """The only power that the DPU computes is the square."""
    exponent = parameter(node, 1)
    if exponent is None or (exponent.size == 1 and exponent.item() == 2):
        return None
    return f"The exponent is {exponent.item():g}." if exponent.size == 1 else "The exponent is a tensor."


@FORMS.add("Clip", "Max", "Min", cause="Wide clip", remedy="Remove the clip if the values never reach it.")
def bound_near_zero(node: ir.Node, target: Target) -> str | None:
    """A clip is a ReLU shifted to its bound, which must lie within 8 of zero to leave int8 its precision."""
    low, high = clip_bounds(node)
    bound = high if low is None else low
    if bound is None or np.abs(bound).max() <= _MAX_CLIP_OFFSET:
        return None
    return f"The bound is {bound.flat[np.abs(bound).argmax()]:g}."


@FORMS.add(
    "Resize",
    cause="Resize with no DPU form",
    remedy="Resize by a whole factor, nearest or bilinear, with align_corners off if the result is large.",
)
def regular_resize(node: ir.Node, target: Target) -> str | None:
    """A resize is nearest or linear, on at most two axes, by a whole factor or a fraction p/q with p at most 8.

    With aligned corners, it enlarges by a whole factor to at most 2^22 values, or from n to k(n - 1) + 1.
    """
    if not _is_fixed(node):
        return None
    axes = resampling(node)
    if len(axes) <= 2 and None not in axes.values():
        return None
    mode = node.attributes.get_string("mode", "nearest")
    corners = node.attributes.get_string("coordinate_transformation_mode", "half_pixel")
    return f"This one is {mode} ({corners}) from {shape_text(operand(node))} to {shape_text(node.outputs[0])}."


@FORMS.add("Slice", "Gather", cause="Scattered indices", remedy="Take ascending, evenly spaced ranges.")
def few_ranges(node: ir.Node, target: Target) -> str | None:
    """Indices pick among at most 2048 channels, or form at most 16 ascending ranges."""
    if not _is_fixed(node):
        return None
    shape = known_shape(node.inputs[0])
    for axis, indices in selected_indices(node).items():
        channels = axis in (1, len(shape) - 1) and max(shape[axis], len(indices)) <= MAX_SELECTED_CHANNELS
        if not channels and (count := len(ascending_runs(indices))) > MAX_RUNS:
            return f"They form {count} on axis {axis}."
    return None
