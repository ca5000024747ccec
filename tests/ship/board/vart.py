"""A stand-in for the board's `vart` module, backed by vaikit's simulator.

It follows VART's Python binding (runner/python/runner_py_module.cpp), and fails where that would crash or go wrong
silently. STAND_IN_FINGERPRINT is the DPU's fingerprint, STAND_IN_LOG a file that gets each call's runner, and
STAND_IN_FAULT makes the DPU flip a bit.
"""

import itertools
import os
import threading

from link import ask
from xir import Tensor

_numbers = itertools.count()


class Runner:
    def __init__(self, subgraph):
        self._subgraph = subgraph
        self._number = next(_numbers)
        self._busy = threading.Lock()
        self._jobs = itertools.count(1)

    @staticmethod
    def create_runner(subgraph, mode=""):
        assert mode == "run" and subgraph.get_attr("device") == "DPU"
        return Runner(subgraph)

    # The order is the runner's own, so callers must go by name.
    def get_input_tensors(self):
        return [Tensor(*port) for port in reversed(self._subgraph.description["inputs"])]

    def get_output_tensors(self):
        return [Tensor(*port) for port in reversed(self._subgraph.description["outputs"])]

    def execute_async(self, inputs, outputs):
        assert self._busy.acquire(blocking=False), "a runner is not re-entrant"
        built = self._subgraph.get_attr("dpu_fingerprint")
        if built != int(os.environ.get("STAND_IN_FINGERPRINT", hex(built)), 16):
            os.abort()
        given, wanted = _buffers(inputs, self.get_input_tensors()), _buffers(outputs, self.get_output_tensors())
        results = ask("run", self._subgraph.path, self._subgraph.get_name(), {k: bytes(v) for k, v in given.items()})
        for name, buffer in wanted.items():
            buffer[:] = results[name]
            buffer[0] ^= "STAND_IN_FAULT" in os.environ
        if "STAND_IN_LOG" in os.environ:
            with open(os.environ["STAND_IN_LOG"], "a") as log:
                print(self._number, file=log)
        self._busy.release()
        return next(self._jobs), 0

    def wait(self, job):
        _, status = job
        return status


def _buffers(arrays, tensors):
    """The binding takes each array's memory as it lies, by position, whatever its shape and strides."""
    assert len(arrays) == len(tensors)
    views = [memoryview(array) for array in arrays]
    assert all(view.format == "b" and view.c_contiguous and not view.readonly for view in views)
    return {tensor.name: views[index].cast("B") for index, tensor in enumerate(tensors)}
