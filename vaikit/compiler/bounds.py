"""The calibration data shows which bounds of a model's clips are never reached, so that lowering can leave them out."""

import numpy as np
import onnx_ir as ir

from vaikit.constraints.precision import needing_float
from vaikit.constraints.standard import clip_bounds
from vaikit.data import Samples
from vaikit.ir.matching import is_op
from vaikit.ir.nodes import static_shape
from vaikit.quantize.runs import Stream
from vaikit.reference import FloatExecutor


def clip_peaks(simplified: ir.Model, samples: Samples) -> dict[str, float]:
    """Returns the largest magnitude that each clip gives, by its node's name."""
    names = {node.name for node in simplified.graph if _may_cost_precision(node)}
    if not names or not (names := names - {node.name for node in needing_float(simplified.graph)}):
        return {}
    model = simplified.clone()
    clips = {node.outputs[0]: node.name or "" for node in model.graph if node.name in names}
    model.graph.outputs.extend(value for value in clips if not value.is_graph_output())
    stream, peaks = Stream(FloatExecutor(model)), dict.fromkeys(clips.values(), 0.0)
    for feeds in samples:
        results = stream.run([feeds])
        for value, name in clips.items():
            peaks[name] = float(np.abs(results[value.name or ""][0]).max(initial=peaks[name]))
    return peaks


def _may_cost_precision(node: ir.Node) -> bool:
    """ReLU and ReLU6 are free on the DPU. Any other bound needs a shift or a scale before it."""
    # A node of open size stays on the CPU, and noise of a guessed size might not even fit it.
    if static_shape(node.outputs[0]) is None:
        return False
    if not is_op(node, "Clip", "Max", "Min") or node.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    low, high = clip_bounds(node)
    return (low is not None and bool(low.any())) or (high is not None and (low is None or bool((high != 6).any())))
