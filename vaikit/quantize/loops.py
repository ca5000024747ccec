"""A loop's body is calibrated on the iterations that it makes when the float model runs on the user's data."""

import numpy as np
import onnx_ir as ir

from vaikit.errors import DataError
from vaikit.ir.metadata import is_on_dpu, layers_of
from vaikit.quantize.runs import Reservoir
from vaikit.reference.executors import Feeds

_MOST_RUNS = 64
_KEPT_BYTES, _FEWEST_KEPT, _MOST_KEPT = 1 << 28, 32, 1024


class IterationDraw:
    """A draw watches a float executor, and keeps an even share of the feeds of each body that is on the DPU."""

    def __init__(self, graph: ir.Graph) -> None:
        self.bodies = [body for body in graph.subgraphs() if any(map(is_on_dpu, body))]
        """These bodies, at any depth, have layers of their own on the DPU."""
        self.runs_left = 0
        """Whoever runs the model counts this down, since a watcher cannot see where one sample ends."""
        self._drawn: dict[ir.Graph, Reservoir] = {}

    def start(self) -> None:
        """Forgets any earlier runs. Only the first runs are drawn from, since each keeps its captured values alive."""
        self.runs_left, self._drawn = _MOST_RUNS, {}

    def watch(self, body: ir.Graph, feeds: Feeds) -> None:
        if self.runs_left <= 0 or body not in self.bodies:
            return
        if body not in self._drawn:
            # Captured values are shared by all iterations of a run, so only the carried ones fill memory.
            carried = sum(np.asarray(feeds[value.name or ""]).nbytes for value in body.inputs)
            self._drawn[body] = Reservoir(int(np.clip(_KEPT_BYTES // max(carried, 1), _FEWEST_KEPT, _MOST_KEPT)))
        self._drawn[body].offer(feeds)

    def finish(self) -> dict[ir.Graph, list[Feeds]]:
        """Stops drawing, and hands over what was drawn."""
        drawn, self._drawn, self.runs_left = self._drawn, {}, 0
        for body in self.bodies:
            if body not in drawn:
                layer = layers_of(next(filter(is_on_dpu, body)))[0]
                raise DataError(
                    f"The loop that holds {layer!r} makes no iteration on the calibration data, so that layer cannot "
                    "be calibrated. Give --calib data on which it runs, or keep loops on the CPU with --placement dpu "
                    "--allow-cpu-only."
                )
        return {body: drawn[body].shuffled() for body in self.bodies}
