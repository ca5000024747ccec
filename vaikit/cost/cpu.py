"""This module estimates what a node takes on the board's CPU, as counts of work times the host's rates."""

import math

import numpy as np
import onnx_ir as ir

from vaikit.arch import Target
from vaikit.arch.host_costs import HostCosts
from vaikit.constraints.fallbacks import is_in_softmax_table
from vaikit.constraints.standard import ACTIVATIONS, ARITHMETIC, CONVOLUTIONS, PRODUCTS, WINDOW_POOLS
from vaikit.cost.loops import iterations
from vaikit.cost.macs import macs_of, size_of, sizes_of
from vaikit.ir import ops
from vaikit.ir.matching import (
    RECURRENT,
    VIEWS,
    computed_operands,
    is_op,
    number_of,
    operand,
    readers_beyond,
    source_behind,
    transpose_order,
)
from vaikit.ir.nodes import FIX_POINT, bodies_of, constant_of, dpu_op, static_shape

# These operators take one rate for each value of their largest tensor.
_RATE_FOR_EACH_VALUE = {
    "curve_ns": ("Sigmoid", "Tanh", "Erf", "Exp", "Log"),
    "function_ns": ("Pow", "Sin", "Cos", "Tan", "Atan", "Mod", "Softplus", "Elu", "Selu", "Celu", "LRN"),
    "softmax_ns": ("ReduceLogSumExp",),
    "normalization_ns": ("LayerNormalization", "InstanceNormalization", "LpNormalization", "MeanVarianceNormalization"),
    "reduction_ns": (
        *("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2"),
        *("ReduceSumSquare", "GlobalAveragePool", "GlobalMaxPool"),
    ),
    "gather_ns": ("CumSum", "NonZero", "NonMaxSuppression"),
    "transpose_ns": ("DepthToSpace", "SpaceToDepth", "Where", "ArgMax", "ArgMin", FIX_POINT),
}
_CACHED_VALUES = 1 << 19
_VALUES_TO_START_A_ROW = 32
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_RATE_OF = {op: rate for rate, op_types in _RATE_FOR_EACH_VALUE.items() for op in op_types}
_SELECTIONS = ("Slice", "Gather", "GatherND", "GatherElements", "Split", "Concat", "Pad", "Tile", "Expand")
_SCALINGS = ("BatchNormalization", "Add", "Mul")
_FUSED_INTO_CONV = ("Relu", "Clip", "LeakyRelu", "HardSigmoid", *_SCALINGS)
_ANY_LAYOUT = (*ACTIVATIONS, *ARITHMETIC, *_RATE_FOR_EACH_VALUE["curve_ns"], "Pad", "Concat")


def node_ms(node: ir.Node, target: Target) -> float:
    """Returns the time of one run of a standard or a DPU operator on the CPU. A loop's leaves out its body's nodes."""
    rates = target.costs.host
    if is_in_softmax_table(node):  # Its passes over bytes take about as long as the library's softmax over floats.
        return (rates.node_ns + is_op(node, "Exp") * size_of(node.outputs[0]) * rates.softmax_ns) / 1e6
    if _is_fused(node) or _is_cancelled(node):
        return 0.0
    work_ns, written = _work_ns(node, rates), sum(map(size_of, node.outputs))
    if work_ns and written > _CACHED_VALUES and not bodies_of(node):
        # A selection reads no more than it writes.
        read = written if is_op(node, *_SELECTIONS) else sum(map(size_of, computed_operands(node)))
        # One side of a conversion is bytes.
        moved = 1.25 * written if is_op(node, *_CONVERSIONS) else read + written
        work_ns = max(work_ns, moved * rates.memory_ns)
    # The memory for a result of open size cannot be planned, and is found anew in each run.
    starting_ns = rates.node_ns * (2 if static_shape(node.outputs[0]) is None else 1)
    return (starting_ns + work_ns) / 1e6


def _is_fused(node: ir.Node) -> bool:
    """onnxruntime folds scales, shifts and one cheap activation into the convolution before them."""
    inputs = computed_operands(node)
    if not is_op(node, *_FUSED_INTO_CONV) or len(inputs) != 1:
        return False

    def passes(step: ir.Node) -> bool:
        return is_op(step, "Transpose", *_SCALINGS) and computed_operands(step) == [step.inputs[0]]

    return len(inputs[0].uses()) == 1 and is_op(source_behind(inputs[0], passes).producer(), "Conv")


def _is_cancelled(node: ir.Node) -> bool:
    """onnxruntime pushes a transpose through element-wise work, and drops it if it then meets its inverse."""
    if not is_op(node, "Transpose"):
        return False

    def passes(step: ir.Node) -> bool:
        return is_op(step, *_ANY_LAYOUT)

    def undoes(other: ir.Node | None) -> bool:
        return is_op(other, "Transpose") and transpose_order(other) == tuple(np.argsort(transpose_order(node)))

    if undoes(source_behind(operand(node), passes).producer()):
        return True
    return any(map(undoes, readers_beyond(node.outputs[0], passes)))


def _work_ns(node: ir.Node, rates: HostCosts) -> float:
    read, written = [size_of(value) for value in node.inputs if value], sum(map(size_of, node.outputs))
    if bodies_of(node):  # Entering a loop is much like starting a session.
        return is_op(node, "Loop", "Scan") * rates.step_ns + (iterations(node) or 1) * rates.iteration_ns
    if is_op(node, *CONVOLUTIONS, ops.Convolution):
        return _convolution_ns(node, rates)
    if is_op(node, *PRODUCTS, ops.BatchMatMul):
        weights = sum(size_of(value) for value in node.inputs if value and value.const_value is not None)
        return max(
            macs_of(node) * rates.matmul_mac_ns, weights * rates.weight_ns, (read[0] + written) * rates.stream_ns
        )
    if is_op(node, *RECURRENT):
        steps, gates = math.prod(sizes_of(node.inputs[0])[:2]), math.prod(sizes_of(node.inputs[2])[:2])
        # The inputs' part is one large product, but the state's weights are read again at each step.
        each_step = read[1] * rates.matmul_mac_ns + read[2] * rates.weight_ns / 2 + 2 * gates * rates.curve_ns
        return steps * (each_step + rates.node_ns / 4)
    if is_op(node, "DFT", "STFT"):
        return macs_of(node) * rates.fft_mac_ns * _fft_penalty(node)
    if is_op(node, *WINDOW_POOLS, ops.Pool):
        op = dpu_op(node)
        kernel = op.kernel if isinstance(op, ops.Pool) else node.attributes.get_ints("kernel_shape", ())
        return size_of(node.outputs[0]) * math.prod(kernel) * rates.pool_tap_ns
    if is_op(node, "Resize", "GridSample"):
        is_nearest = node.op_type == "Resize" and node.attributes.get_string("mode", "nearest") == "nearest"
        return written * (2 * rates.stream_ns if is_nearest else rates.interpolation_ns)
    if is_op(node, "Transpose", ops.SwapRowsAndColumns):
        order = list(transpose_order(node)) if is_op(node, "Transpose") else [0, 2, 1, 3]
        return written * _transposing_ns(sizes_of(node.inputs[0]), order, rates)
    if is_op(node, *VIEWS, "Shape", "Size", ops.Reshape):
        return 0
    if is_op(node, *_SELECTIONS, ops.Movement):
        return written * _copying_ns(node, rates)
    if is_op(node, "Softmax", "LogSoftmax") and (sizes := sizes_of(node.inputs[0])):
        # Each row starts its own kernel, and any axis but the last is first swapped with that, and then back.
        axis, order = node.attributes.get_int("axis", -1) % len(sizes), list(range(len(sizes)))
        order[axis], order[-1] = order[-1], order[axis]
        moving_ns = 2 * _transposing_ns(sizes, order, rates)
        return written * (rates.softmax_ns * (1 + _VALUES_TO_START_A_ROW / max(sizes[axis], 1)) + moving_ns)
    if is_op(node, "TopK"):  # Most values are only compared with the least that is kept.
        return read[0] * rates.transpose_ns + written * rates.gather_ns
    if is_op(node, *_RATE_OF) and not _is_square(node):
        return max(*read, written) * getattr(rates, _RATE_OF[node.op_type])
    return (sum(read) + written) * rates.stream_ns


def _convolution_ns(node: ir.Node, rates: HostCosts) -> float:
    macs, weights, op = macs_of(node), sizes_of(node.inputs[1]), dpu_op(node)
    if op is None:
        groups = node.attributes.get_int("group", 1)
        channels = (sizes_of(node.outputs[0]) or [1, 1])[1]
    else:
        channels = sizes_of(node.outputs[0])[3]
        groups = channels if op.is_depthwise else 1
    moved = (size_of(node.inputs[0]) + size_of(node.outputs[0])) * rates.stream_ns
    if is_op(node, "ConvTranspose") or (op is not None and op.is_transposed):
        # Each product of a tap is written out, and then added into the result on its own.
        inputs = sizes_of(node.inputs[0])[1 if op is None else 3 :][:1] or [1]
        return macs * rates.matmul_mac_ns + macs * groups / inputs[0] * 2 * rates.transpose_ns
    if groups == channels > 1:
        return max(macs * rates.depthwise_mac_ns, moved)
    unfolded = macs * groups / max(channels, 1)
    return max(macs * rates.conv_mac_ns, unfolded * rates.unfold_ns, math.prod(weights) * rates.weight_ns, moved)


def _transposing_ns(sizes: list[int], order: list[int], rates: HostCosts) -> float:
    """Returns the time for each value. Where the last axis stays last, values are copied in runs."""
    long = [axis for axis in order if sizes[axis:][:1] != [1]]
    if long == sorted(long):
        return 0
    if long[-1] == max(long):
        return 2 * rates.stream_ns
    others = ([axis for axis in order if axis != moved] for moved in order)
    return rates.transpose_ns if any(rest == sorted(rest) for rest in others) else rates.shuffle_ns


def _copying_ns(node: ir.Node, rates: HostCosts) -> float:
    """Returns the time for each value. An operator that cuts up the last axis pays for each of its short runs."""
    before, after = sizes_of(node.inputs[0]), sizes_of(node.outputs[0])
    if before[-1:] == after[-1:]:
        return 2 * rates.stream_ns
    if is_op(node, "Gather", "GatherElements") and not _is_part_of_a_split(node):
        return rates.gather_ns
    parts = len(node.inputs) if is_op(node, "Concat", ops.Concat) else len(node.outputs)
    run_length = sum(math.prod(sizes_of(value)[-1:]) for value in node.outputs) / parts
    return 2 * rates.stream_ns + 2 * rates.transpose_ns / max(run_length, 1)


def _is_part_of_a_split(node: ir.Node) -> bool:
    """onnxruntime makes one Split of the Gathers that each take one slice of a tensor, such as its real parts."""
    readers = operand(node).consumers()
    return len(readers) > 1 and all(is_op(each, "Gather") and size_of(each.inputs[1]) == 1 for each in readers)


def _fft_penalty(node: ir.Node) -> float:
    """A length that is no power of two takes Bluestein's algorithm: two transforms of at least twice the length."""
    sizes, stated = sizes_of(node.inputs[0]), constant_of(node.inputs[-1]) if len(node.inputs) > 1 else None
    if stated is not None:
        length = int(stated.item()) if stated.ndim == 0 else stated.size
    else:
        length = sizes[node.attributes.get_int("axis", 1)] if sizes else 1
    padded = 2 ** math.ceil(math.log2(max(2 * length - 1, 1)))
    return 1 if length & (length - 1) == 0 else 2.5 * padded / length


def _is_square(node: ir.Node) -> bool:
    return is_op(node, "Pow") and number_of(node.inputs[1]) in (2, 3)
