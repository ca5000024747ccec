"""Sums, searches and products along axes."""

import numpy as np
import onnx_ir as ir
import tensorflow as tf

from vaikit.frontends.tensorflow.translations.site import Site, translates

_REDUCTIONS = {op: f"Reduce{op}" for op in ("Max", "Mean", "Min", "Prod", "Sum")} | {
    "All": "ReduceSum",
    "Any": "ReduceSum",
    "EuclideanNorm": "ReduceL2",
}


@translates(*_REDUCTIONS)
def reduce(site: Site) -> ir.Value:
    op, keeps = site.operation.type, int(site.attribute("keep_dims"))
    source = site.operation.inputs[1].op
    # For a tensor of unknown rank, TensorFlow writes "all axes" as a range up to that rank.
    takes_all = (
        source.type == "Range" and source.inputs[1].op.type == "Rank" and not tf.get_static_value(source.inputs[0])
    )
    axes = [] if takes_all else np.ravel(site.setting(1)).tolist()
    if not (axes or takes_all):
        return site.op("Abs", site.inputs[0]) if op == "EuclideanNorm" else site.inputs[0]
    # onnxruntime ignores negative axes of an empty tensor.
    rank = site.operation.inputs[0].shape.rank
    axes = sorted({axis % rank if rank else axis for axis in axes})
    if op == "All":
        falses = site.cast(site.op("Not", site.inputs[0]), tf.int32)
        return site.op("Equal", site.op("ReduceSum", falses, axes, keepdims=keeps), np.int32(0))
    if _REDUCTIONS[op] == "ReduceSum":
        return site.narrow(site.op("ReduceSum", site.wide(), axes, keepdims=keeps))
    return site.narrow(site.op(_REDUCTIONS[op], site.wide(), keepdims=keeps, **({"axes": axes} if axes else {})))


@translates("ArgMax", "ArgMin")
def position_of_extreme(site: Site) -> ir.Value:
    x = site.cast(site.inputs[0], tf.float64) if site.dtype() in (tf.int64, tf.uint32, tf.uint64) else site.wide()
    return site.from_int64(site.op(site.operation.type, x, axis=site.setting(1), keepdims=0))


@translates("TopKV2")
def top_k(site: Site) -> list[ir.Value]:
    count = site.op("Reshape", site.int64(1), [1]) if site.known(1) is None else [site.setting(1)]
    values, indices = site.ops(2, "TopK", site.wide(), count)
    return [site.narrow(values), site.from_int64(indices, 1)]


@translates("Cumsum")
def running_sum(site: Site) -> ir.Value:
    options = {name: int(site.attribute(name)) for name in ("exclusive", "reverse")}
    return site.narrow(site.op("CumSum", site.wide(), site.int64(1), **options))


@translates("MatMul", "BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def matmul(site: Site) -> ir.Value:
    operands = []
    for index, flags in enumerate((("transpose_a", "adj_x"), ("transpose_b", "adj_y"))):
        operand, dtype = site.wide(index), site.operation.outputs[0].dtype
        if any(map(site.attribute, flags)):
            *batch, rows, columns = range(len(site.dims(index)))
            operand = site.transposed(operand, [*batch, columns, rows])
        operands.append(operand if site.dtype(index) == dtype else site.cast(operand, dtype))
    return site.narrow(site.op("MatMul", *operands))


@translates("Einsum")
def einsum(site: Site) -> ir.Value:
    operands = [site.wide(index) for index in range(len(site.inputs))]
    given, _, wanted = site.attribute("equation").partition("->")
    if not (given.isalpha() and len(set(given)) == len(given)):
        return site.narrow(site.op("Einsum", *operands, equation=site.attribute("equation")))
    # The onnxruntime of the boards' Python fails on one operand.
    summed = [axis for axis, letter in enumerate(given) if letter not in wanted]
    x = site.op("ReduceSum", operands[0], summed, keepdims=0) if summed else operands[0]
    kept = [letter for letter in given if letter in wanted]
    return site.narrow(site.transposed(x, [kept.index(letter) for letter in wanted]))


@translates("MatrixDeterminant")
def determinant(site: Site) -> ir.Value:
    return site.op("Det", site.inputs[0])


@translates("Unique", "UniqueWithCounts")
def unique(site: Site) -> list[ir.Value]:
    values, _, places, counts = site.ops(
        4, "Unique", site.int64(0) if site.dtype().is_integer else site.inputs[0], sorted=0
    )
    results = [site.cast(values, site.dtype()), site.from_int64(places, 1), site.from_int64(counts, 1)]
    return results[: len(site.operation.outputs)]
