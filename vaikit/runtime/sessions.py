"""Opens onnxruntime sessions, for the runtime and for the compiler alike."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from .messages import require


@functools.cache
def _register_arena(onnxruntime: Any) -> None:
    """This happens once, since a new onnxruntime would put each further arena in the place of the last."""
    arena = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemoryInfo("Cpu", arena, 0, onnxruntime.OrtMemType.DEFAULT)
    with contextlib.suppress(RuntimeError):  # An old one refuses, if another copy of this module has made an arena.
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg(0, -1, -1, -1))


def open_session(model: bytes, *, optimize: bool = True, share_memory: bool = False, fast_gelu: bool = False) -> Any:
    """Opens a serialized ONNX model, to run on as many threads as OMP_NUM_THREADS says, or else on every core.

    Without `optimize`, it runs as written, on one thread and with no arena. With `share_memory`, it takes its scratch
    memory from one arena that lasts as long as the process, where each session would otherwise keep its own peak.
    `fast_gelu` allows GELU's form with a tanh, which is within 0.0005.
    """
    onnxruntime = require("onnxruntime", "This model's CPU subgraph", "Install it with `pip3 install onnxruntime`.")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    # Idle threads that spin would take the CPU from the other subgraphs.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Fusing those would change the results.
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        options.intra_op_num_threads = int(threads)
    if fast_gelu:
        options.add_session_config_entry("optimization.enable_gelu_approximation", "1")
    if share_memory:
        _register_arena(onnxruntime)
        options.add_session_config_entry("session.use_env_allocators", "1")
    arguments = model, options, ["CPUExecutionProvider"]
    if optimize:
        # The first skipped pass moves a Resize to channels last, where a bicubic one fails once it runs. Other passes
        # refuse some valid graphs, such as a Transpose before a linear Resize, which then run unoptimized.
        skipped = ["TransposeOptimizer_CPUExecutionProvider"]
        skipped.append("ClipQuantRewrite")  # It drops a Clip that binds, where a quantized tensor's range is tiny.
        skipped.append("SkipLayerNormFusion")  # Its kernel is several times slower than the two that it joins.
        with contextlib.suppress(Exception):
            return onnxruntime.InferenceSession(*arguments, enable_fallback=False, disabled_optimizers=skipped)
    else:
        options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(*arguments, enable_fallback=False)
