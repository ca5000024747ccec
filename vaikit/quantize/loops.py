"""A loop's body is calibrated on the iterations that it makes when the float model runs on the user's data."""

import itertools

import numpy as np
import onnx_ir as ir

from vaikit.data.samples import Samples
from vaikit.errors import DataError
from vaikit.ir.nodes import is_on_dpu, layers_of
from vaikit.quantize.runs import Reservoir, Stream
from vaikit.reference import FloatExecutor
from vaikit.reference.executors import Feeds

_MOST_RUNS = 64
_KEPT_BYTES, _FEWEST_KEPT, _MOST_KEPT = 1 << 28, 32, 1024


def bodies_on_dpu(graph: ir.Graph) -> list[ir.Graph]:
    """Returns the bodies, at any depth, that have layers of their own on the DPU."""
    return [body for body in graph.subgraphs() if any(map(is_on_dpu, body))]


def draw_iterations(model: ir.Model, samples: Samples) -> dict[ir.Graph, list[Feeds]]:
    """Returns an even draw of each such body's feeds, from all iterations on the first samples."""
    bodies, drawn = bodies_on_dpu(model.graph), dict[ir.Graph, Reservoir]()

    def watch(body: ir.Graph, feeds: Feeds) -> None:
        if body in bodies and body not in drawn:
            # Captured values are shared by all iterations of a run, so only the carried ones fill memory.
            carried = sum(np.asarray(feeds[value.name or ""]).nbytes for value in body.inputs)
            drawn[body] = Reservoir(int(np.clip(_KEPT_BYTES // max(carried, 1), _FEWEST_KEPT, _MOST_KEPT)))
        if body in drawn:
            drawn[body].offer(feeds)

    stream = Stream(FloatExecutor(model, watch=watch))
    for feeds in itertools.islice(samples, _MOST_RUNS if bodies else 0):
        stream.run([feeds])
    for body in bodies:
        if body not in drawn:
            layer = layers_of(next(filter(is_on_dpu, body)))[0]
            raise DataError(
                f"The loop that holds {layer!r} makes no iteration on the calibration data, so that layer cannot be "
                "calibrated. Give --calib data on which it runs, or keep loops on the CPU with --placement dpu "
                "--allow-cpu-only."
            )
    return {body: drawn[body].shuffled() for body in bodies}
